// Serializes requests and parses replies. renn_tf.client.wire defines the format.

package renn

import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.util.Base64
import kotlin.math.abs
import kotlin.math.max
import kotlin.math.round
import org.json.JSONException
import org.json.JSONObject

private const val HEADER_BYTES = 16
private const val MAGIC: Short = 0x3152 // "R1"
private const val STATUS_OK: Byte = 0
private const val INT8_MAX = 127 // a row's largest magnitude is scaled to this
private const val MIN_SCALE = 1e-30f // for a row of zeros
private val STATUS_MESSAGES = mapOf(1 to "the request is malformed", 3 to "it found NaN or infinity")

/** The data type sent to a single server. `INT8` takes a quarter of the bytes, and changes the scores slightly. */
enum class Payload { FLOAT32, INT8 }

/** The serialization of one value in a row, and its payload code in the header. */
internal enum class ValueFormat(val code: Byte, val bytes: Int) {
    FLOAT32(code = 0, bytes = 4),
    INT8(code = 2, bytes = 1),
    SHARE(code = 3, bytes = 3),
}

internal class Wire(private val manifest: Manifest, payload: Payload) {
    private val format = when {
        manifest.encoding == Encoding.SHARES -> ValueFormat.SHARE
        payload == Payload.INT8 -> ValueFormat.INT8
        else -> ValueFormat.FLOAT32
    }

    init {
        if (payload != Payload.FLOAT32) {
            ensure(manifest.rounds.isNotEmpty(), Failure.BAD_SETTING) { "Nothing is sent, so omit `payload`." }
            ensure(format != ValueFormat.SHARE, Failure.BAD_SETTING) { "Shares must be exact, so omit `payload`." }
        }
    }

    /** Returns one request per server: all the features for a single server, or else only that server's share. */
    fun createRequests(round: Int, features: FloatArray): List<Request> {
        val size = features.size / manifest.servers
        return List(manifest.servers) { server ->
            Request(manifest, format, round, features.copyOfRange(server * size, (server + 1) * size))
        }
    }
}

/** The request to one server in one round. It is serialized once, so every attempt sends the same `body`. */
internal class Request(
    private val manifest: Manifest,
    private val format: ValueFormat,
    private val round: Int,
    values: FloatArray,
) {
    private val row = pack(values)
    private val replySize = manifest.rounds[round].processed / manifest.servers

    val body: ByteArray = run {
        val signature = if (round == 0) "bytes" else "bytes_$round"
        val base64Row = Base64.getEncoder().encodeToString(row)
        """{"signature_name":"$signature","instances":[{"b64":"$base64Row"}]}""".encodeToByteArray()
    }

    /** Enough for the values as float32 in base64, plus any envelope. */
    val maxReplyBytes = 6 * replySize + 65_536

    /** Validates a response body, and returns its values. */
    fun readReply(server: Server, responseBody: ByteArray): FloatArray {
        fun throwBadReply(reason: String): Nothing =
            throw ServerException(Failure.BAD_REPLY, "The reply from $server is malformed: $reason.")

        val bytes = parseReplyRow(responseBody) ?: throwBadReply("it is not JSON with one base64 prediction")
        val reply = ByteBuffer.wrap(bytes).order(ByteOrder.LITTLE_ENDIAN)
        if (bytes.size < HEADER_BYTES || reply.getShort() != MAGIC) throwBadReply("it has no valid header")
        val code = reply.get()
        val status = reply.get()
        val scale = reply.getFloat()
        val version = reply.getLong()

        if (version != manifest.version) {
            throw VersionException("This model is version ${manifest.version}, and $server returned version $version.")
        }
        if (status != STATUS_OK) {
            val reason = STATUS_MESSAGES[status.toInt()] ?: "its status is $status"
            throw ServerException(Failure.REFUSED, "$server rejected the request: $reason.")
        }
        // The server of a bundle from before format 3 sends no receipt.
        val fingerprint = manifest.fingerprints?.get(round)
        val receiptBytes = if (fingerprint == null) 0 else RECEIPT_BYTES
        if (code != format.code || reply.remaining() != format.bytes * replySize + receiptBytes) {
            throwBadReply("it has the wrong size")
        }
        if (fingerprint != null) checkReceipt(server, bytes, row, round, fingerprint)

        if (format != ValueFormat.INT8 && scale != 1f) throwBadReply("it has the wrong scale")
        val values = FloatArray(replySize) { scale * readValue(reply) }
        if (!values.all { it.isFinite() }) throwBadReply("it contains NaN or infinity")
        return values
    }

    private fun pack(values: FloatArray): ByteArray {
        val scale = if (format == ValueFormat.INT8) computeInt8Scale(values) else 1f
        val packed = ByteBuffer.allocate(HEADER_BYTES + format.bytes * values.size).order(ByteOrder.LITTLE_ENDIAN)
        packed.putShort(MAGIC).put(format.code).put(STATUS_OK).putFloat(scale).putLong(manifest.version)
        for (value in values) writeValue(packed, value / scale)
        return packed.array()
    }

    private fun writeValue(buffer: ByteBuffer, value: Float) {
        when (format) {
            ValueFormat.FLOAT32 -> buffer.putFloat(value)
            ValueFormat.INT8 -> buffer.put(round(value).toInt().toByte())
            ValueFormat.SHARE -> {
                val integer = value.toInt()
                buffer.putShort(integer.toShort())
                buffer.put((integer shr 16).toByte())
            }
        }
    }

    private fun readValue(buffer: ByteBuffer): Float =
        when (format) {
            ValueFormat.FLOAT32 -> buffer.getFloat()
            ValueFormat.INT8 -> buffer.get().toFloat()
            ValueFormat.SHARE -> {
                val low = buffer.getShort().toInt() and 0xFFFF
                val signedHigh = buffer.get().toInt()
                (low or (signedHigh shl 16)).toFloat()
            }
        }
}

private fun computeInt8Scale(values: FloatArray): Float = max(values.maxOf { abs(it) } / INT8_MAX, MIN_SCALE)

/** Returns a reply's single row, or null if the body is anything else. */
private fun parseReplyRow(responseBody: ByteArray): ByteArray? =
    try {
        val rows: List<JSONObject> = parseObject(responseBody).getList("predictions")
        val base64Row: String = rows.single().getRequired("b64")
        if (base64Row.length % 4 == 0) Base64.getDecoder().decode(base64Row) else null
    } catch (error: JSONException) {
        null
    } catch (error: IllegalArgumentException) { // several rows, or invalid base64
        null
    } catch (error: NoSuchElementException) { // no row
        null
    }
