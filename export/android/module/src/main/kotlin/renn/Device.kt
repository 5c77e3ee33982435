package renn

import java.nio.ByteBuffer
import java.security.SecureRandom
import kotlin.math.abs

/** A bundle's device files, verified by their hashes and the known-answer test. It is thread-safe. */
class Device(val manifest: Manifest, runtime: ModelRuntime) : AutoCloseable {
    private val random = SecureRandom()
    private val files = ArrayList<ModelFile>()

    init {
        try {
            for (stage in manifest.stages) {
                val modelBytes = manifest.read(stage.path)
                files += wrapRuntimeErrors(stage) { runtime.load(modelBytes, stage.signature) }
            }
            checkKnownAnswer(manifest, ::runFile)
        } catch (error: Throwable) {
            close()
            throw error
        }
    }

    /**
     * Returns the outputs of one of `manifest.stages`. Send only `features`, and never log or store the `key`.
     *
     * A stage that makes a request gets fresh entropy. Put `entropy` in the inputs only to check the test vector.
     */
    fun runStage(index: Int, inputs: Tensors): Tensors {
        val stage = manifest.stages[index]
        val entropySize = stage.inputs["entropy"] ?: return runFile(index, inputs)
        val entropy = inputs["entropy"] ?: drawEntropy(entropySize)
        val outputs = runFile(index, inputs + ("entropy" to entropy))
        ensure(outputs.getValue("features").all(::isValidFloat), Failure.NO_ANSWER) {
            "${stage.path} returned NaN or infinity, so nothing was sent. This happens if the entropy is not " +
                "uniform in [0, 1), under 16-bit arithmetic, or if pixel values are far outside [0, 255]."
        }
        return outputs
    }

    @Synchronized
    override fun close() {
        files.forEach { it.close() }
        files.clear()
    }

    @Synchronized
    private fun runFile(index: Int, inputs: Tensors): Tensors {
        if (files.isEmpty()) throw makeClosedClientException()
        val stage = manifest.stages[index]
        ensure(getSizes(inputs) == stage.inputs, Failure.BAD_PICTURE) {
            "${stage.path} requires input sizes ${stage.inputs}. Received: sizes=${getSizes(inputs)}"
        }
        val outputs = wrapRuntimeErrors(stage) { files[index].run(inputs) }
        ensure(getSizes(outputs) == stage.outputs, Failure.BAD_BUNDLE) {
            "${stage.path} does not match the manifest, which lists output sizes ${stage.outputs}. " +
                "Received: sizes=${getSizes(outputs)}"
        }
        return outputs
    }

    /** Returns uniform values in [0, 1) with 24 random bits each. */
    private fun drawEntropy(size: Int): FloatArray {
        val bytes = ByteArray(Int.SIZE_BYTES * size)
        random.nextBytes(bytes)
        val words = ByteBuffer.wrap(bytes)
        return FloatArray(size) { toUnitInterval(words.getInt()) }
    }
}

/** False for NaN, infinity and the maximum float, which TensorFlow Lite 2.14 on ARM returns instead of NaN. */
internal fun isValidFloat(value: Float): Boolean = abs(value) < Float.MAX_VALUE

/** Converts the upper 24 bits of a word to a value in [0, 1). */
internal fun toUnitInterval(word: Int): Float = (word ushr 8) / 16_777_216f

private fun getSizes(tensors: Tensors): Map<String, Int> = tensors.mapValues { (_, values) -> values.size }

/** LiteRT throws unchecked exceptions, which an app that catches `RennException` would miss. */
private inline fun <T> wrapRuntimeErrors(stage: Stage, action: () -> T): T =
    try {
        action()
    } catch (error: RuntimeException) {
        throw RennException(Failure.BAD_BUNDLE, "This runtime cannot run ${stage.path}: ${error.message}", error)
    }
