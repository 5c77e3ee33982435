package renn

import java.io.IOException
import java.security.MessageDigest
import org.json.JSONException
import org.json.JSONObject

private const val FORMAT_VERSION = 3
private const val MAX_PIXELS = 4096L * 4096
private const val MAX_TENSOR_SIZE = 1L shl 27
private const val MAX_VERSION = (1L shl 53) - 1
private const val REMEDY = "Copy the manifest and device/ again, from one export."
private val NAME = Regex("[A-Za-z0-9][A-Za-z0-9_-]{0,62}")
private val FINGERPRINT = Regex("[0-9a-f]{16}")

/** Returns the bytes of `manifest.json`, or of a path that it lists. */
typealias BundleFiles = (path: String) -> ByteArray

/** The element count of each tensor of one round. */
class RoundSizes(val entropy: Int, val features: Int, val key: Int, val processed: Int)

/** One device file, and the element count of each of its inputs and outputs. */
class Stage(val path: String, val signature: String, val inputs: Map<String, Int>, val outputs: Map<String, Int>)

/** An image is in-distribution if the `familiarity` output of the device file `file` is at least `limit`. */
class Familiarity(val file: String, val limit: Float)

enum class OutputKind { PROBABILITIES, LOGITS, VALUES }

/** How features are sent: as real values, or as secret shares modulo 2^24, which must arrive exactly. */
enum class Encoding { NUMBERS, SHARES }

/** A bundle's `manifest.json`. */
class Manifest private constructor(json: JSONObject, private val files: BundleFiles) {
    val name: String = json.getRequired("name")
    val version: Long = json.getInteger("version")
    val servers: Int = json.getRequired("servers")
    val encoding: Encoding = json.getEnum("encoding")
    val classNames: List<String> = json.getList("class_names")
    val multiLabel: Boolean = json.getOptional("multi_label") ?: false
    val outputKind: OutputKind = json.getEnum("output_kind")

    /** A short description of the model's privacy protection. */
    val protection: String = json.getOptional("protection") ?: ""

    private val shapes: JSONObject = json.getRequired("shapes")

    /** Height, width and channels. */
    val imageShape: List<Int> = shapes.getList<Int>("image").drop(1)
    val imageFit: ImageFit = readImageFit(json.getRequired("image_fit"))

    /** Null if the model has no OOD detector. */
    val familiarity: Familiarity? = json.getOptional<JSONObject>("familiarity")?.let(::readFamiliarity)

    /** Empty if the entire model runs on the device. */
    val rounds: List<RoundSizes> = json.getList<JSONObject>("round_shapes").map(::readRound)

    /** One before each round, and one after the last. */
    val stages: List<Stage> = List(rounds.size + 1, ::createStage)

    internal val fingerprints: List<String>? = if (json.isNull("fingerprints")) null else json.getList("fingerprints")
    internal val knownAnswer: Map<String, Map<String, KnownOutput?>>? =
        json.getOptional<JSONObject>("known_answer")?.mapObjects(::readKnownOutputs)
    private val hashes: JSONObject = json.getRequired("files")

    init {
        require(NAME.matches(name) && version in 1..MAX_VERSION) { "`name` or `version` is invalid." }
        require(imageShape.size == 3 && imageShape[2] in setOf(1, 3)) { "The image must have 1 or 3 channels." }
        require(imageShape[0].toLong() * imageShape[1] <= MAX_PIXELS) { "The image shape is too large." }
        require(classNames.size == shapes.getTensorSize("scores")) { "`class_names` must name each score." }
        require(familiarity == null || stages.any { it.path == familiarity.file }) {
            "`familiarity.file` is not a device file."
        }
        checkRounds(json)
        ensure(json.getOptional<String>("counterparts") != "images", Failure.BAD_BUNDLE) {
            "This client sends one image at a time, which shows the server more than this model allows. Build it " +
                "with counterparts=generated, or send packs from Python. Received: counterparts=images"
        }
    }

    /** Returns a listed file, after verifying its SHA-256. */
    fun read(path: String): ByteArray {
        val fileBytes = readFile(files, path)
        val digest = toHexString(MessageDigest.getInstance("SHA-256").digest(fileBytes))
        ensure(digest == hashes.optString(path), Failure.BAD_BUNDLE) {
            "$path is damaged or comes from another export: its SHA-256 differs from the manifest's. $REMEDY"
        }
        return fileBytes
    }

    private fun checkRounds(json: JSONObject) {
        val componentCount: Int = json.getRequired("d")
        val isServerCountValid = when {
            rounds.isEmpty() -> servers == 0
            // A server that received both shares could reconstruct the image.
            encoding == Encoding.SHARES -> servers == 2 && componentCount == 2
            else -> servers in 1..2 && componentCount % servers == 0
        }
        require(isServerCountValid && rounds.size == json.getRequired<Int>("rounds")) {
            "`rounds`, `servers` and `encoding` are inconsistent."
        }
        for (round in json.getList<JSONObject>("round_shapes")) {
            val areShapesValid =
                listOf("features", "processed").all { round.getList<Int>(it).getOrNull(1) == componentCount }
            require(areShapesValid) { "`d` and `round_shapes` are inconsistent." }
        }
        // Only an explicit null means that replies have no receipt. A missing field must not disable the check.
        require(json.has("fingerprints")) { "The field fingerprints is missing." }
        if (fingerprints != null) {
            require(fingerprints.size == rounds.size && fingerprints.all(FINGERPRINT::matches)) {
                "`fingerprints` must have a valid entry for each round."
            }
        }
    }

    private fun createStage(index: Int): Stage {
        val previousRound = rounds.getOrNull(index - 1)
        val nextRound = rounds.getOrNull(index)
        val (path, signature) = when {
            rounds.isEmpty() -> "device/model.tflite" to "classify"
            previousRound == null -> "device/encoder.tflite" to "encode"
            nextRound == null -> "device/decoder.tflite" to "decode"
            else -> "device/step_$index.tflite" to "step"
        }
        val inputs = buildMap {
            if (previousRound == null) {
                put("image", shapes.getTensorSize("image"))
            } else {
                put("features", previousRound.processed)
                put("key", previousRound.key)
            }
            if (nextRound != null) put("entropy", nextRound.entropy)
        }
        val outputs = buildMap {
            if (nextRound == null) {
                put("scores", shapes.getTensorSize("scores"))
            } else {
                put("features", nextRound.features)
                put("key", nextRound.key)
            }
            if (path == familiarity?.file) put("familiarity", 1)
        }
        return Stage(path, signature, inputs, outputs)
    }

    companion object {
        fun load(files: BundleFiles): Manifest {
            try {
                val json = parseObject(readFile(files, "manifest.json"))
                val format = json.getInteger("format_version")
                ensure(format in 1..FORMAT_VERSION, Failure.BAD_BUNDLE) {
                    "The manifest has format_version $format, and this client reads 1 to $FORMAT_VERSION."
                }
                if (format < FORMAT_VERSION) migrate(json) else checkRequiredFields(json)
                return Manifest(json, files)
            } catch (error: JSONException) {
                throw makeCorruptManifestException(error)
            } catch (error: IllegalArgumentException) {
                throw makeCorruptManifestException(error)
            }
        }
    }
}

/** A default for one of these fields would change the predictions, or disable a check. */
private fun checkRequiredFields(json: JSONObject) {
    require(!json.isNull("known_answer")) { "The field known_answer is missing or null." }
    for (name in listOf("familiarity", "multi_label")) require(json.has(name)) { "The field $name is missing." }
}

private fun makeCorruptManifestException(cause: Exception): RennException {
    // The parser's message quotes the entire JSON, so truncate it.
    val reason = cause.message.orEmpty().take(100)
    return RennException(Failure.BAD_BUNDLE, "manifest.json is damaged. $reason $REMEDY", cause)
}

private fun readFile(files: BundleFiles, path: String): ByteArray =
    try {
        files(path)
    } catch (error: IOException) {
        throw RennException(Failure.BAD_BUNDLE, "$path cannot be read. $REMEDY", error)
    }

private fun readRound(shapes: JSONObject) =
    RoundSizes(
        entropy = shapes.getTensorSize("entropy"),
        features = shapes.getTensorSize("features"),
        key = shapes.getTensorSize("key"),
        processed = shapes.getTensorSize("processed"),
    )

private fun readImageFit(json: JSONObject) =
    ImageFit(crop = json.getOptional<Number>("crop")?.toDouble(), interpolation = json.getEnum("interpolation"))

private fun readFamiliarity(json: JSONObject) =
    Familiarity(file = json.getRequired("file"), limit = json.getRequired<Number>("limit").toFloat())

private fun readKnownOutputs(json: JSONObject): Map<String, KnownOutput?> =
    json.keys().asSequence().associateWith { name -> json.getOptional<JSONObject>(name)?.let(::readKnownOutput) }

private fun readKnownOutput(json: JSONObject) =
    KnownOutput(
        sums = json.getList<Number>("sums").map { it.toDouble() },
        tolerance = json.getRequired<Number>("tolerance").toDouble(),
    )

/** Reads the constant whose name, in lower case, is the field's value. */
private inline fun <reified T : Enum<T>> JSONObject.getEnum(name: String): T {
    val value: String = getRequired(name)
    return requireNotNull(enumValues<T>().find { it.name.lowercase() == value }) { "`$name` is unknown." }
}

/** Returns a tensor's element count, from its shape. */
private fun JSONObject.getTensorSize(tensor: String): Int {
    var elementCount = 1L
    for (dimension in getList<Int>(tensor)) {
        elementCount *= dimension
        require(elementCount in 1..MAX_TENSOR_SIZE) { "The tensor $tensor is empty or too large." }
    }
    return elementCount.toInt()
}
