// The receipt: an integrity trailer that binds a reply to its request, its round and the server's weights.
// renn_tf.client.receipts defines the format.

package renn

import java.nio.ByteBuffer
import java.nio.ByteOrder

internal const val RECEIPT_BYTES = 28
private const val FINGERPRINT_BYTES = 8

/** The sum of the 16-bit words, and the sum of each word times its position. Both wrap around at 2^32. */
private data class Checksum(val sum: Int, val weightedSum: Int)

/** Throws unless the row `reply` is intact, responds to the row `request`, and comes from the expected weights. */
internal fun checkReceipt(server: Server, reply: ByteArray, request: ByteArray, round: Int, fingerprint: String) {
    val payloadEnd = reply.size - RECEIPT_BYTES
    val receipt = ByteBuffer.wrap(reply, payloadEnd, RECEIPT_BYTES).order(ByteOrder.LITTLE_ENDIAN)
    val servedRound = receipt.getInt()
    val servedFingerprint = ByteArray(FINGERPRINT_BYTES) { receipt.get() }
    val requestChecksum = Checksum(sum = receipt.getInt(), weightedSum = receipt.getInt())
    val replyChecksum = Checksum(sum = receipt.getInt(), weightedSum = receipt.getInt())

    val mismatch = when {
        replyChecksum != computeChecksum(reply, payloadEnd) -> "it was corrupted in transit"
        servedRound != round -> "it belongs to another round"
        requestChecksum != computeChecksum(request, request.size) -> "it is for another or a corrupted request"
        else -> null
    }
    if (mismatch != null) {
        throw TransientFailure(ServerException(Failure.MISMATCH, "The reply from $server was not used: $mismatch."))
    }
    if (toHexString(servedFingerprint) != fingerprint) {
        val remedy = "Its copy of the model is damaged, or comes from another export."
        val message = "$server computed with weights that differ from the bundle's. $remedy"
        throw ServerException(Failure.OTHER_WEIGHTS, message)
    }
}

internal fun toHexString(bytes: ByteArray): String = bytes.joinToString("") { "%02x".format(it) }

private fun computeChecksum(bytes: ByteArray, length: Int): Checksum {
    var sum = 0
    var weightedSum = 0
    for (offset in 0 until length step 2) {
        val low = bytes[offset].toInt() and 0xFF
        val high = if (offset + 1 < length) bytes[offset + 1].toInt() and 0xFF else 0
        val word = low or (high shl 8)
        sum += word
        weightedSum += word * (offset / 2 + 1)
    }
    return Checksum(sum, weightedSum)
}
