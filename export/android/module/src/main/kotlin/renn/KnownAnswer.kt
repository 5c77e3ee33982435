// The known-answer test: run every device file on fixed inputs, and compare the outputs with the manifest.
// renn_tf.client.known_answer is the reference implementation.

package renn

import kotlin.math.floor
import kotlin.math.sqrt

private const val SUM_COUNT = 8
private const val MODULUS = 16_777_216.0

// A network's own layers may be undefined on the test's synthetic replies.
private val OPTIONAL_OUTPUTS = setOf("difference", "state", "scores", "familiarity")

internal class KnownOutput(val sums: List<Double>, val tolerance: Double) {
    init {
        require(sums.size == SUM_COUNT && tolerance in 0.0..Double.MAX_VALUE) { "`known_answer` is invalid." }
    }

    fun matches(values: FloatArray): Boolean {
        val errors = computeSignedSums(values).zip(sums) { actual, expected -> actual - expected }
        return sqrt(errors.sumOf { it * it }) <= tolerance
    }
}

/** `run(index, inputs)` returns the outputs of one of the manifest's stages. */
internal fun checkKnownAnswer(manifest: Manifest, run: (Int, Tensors) -> Tensors) {
    val knownAnswer = manifest.knownAnswer ?: return
    val usesShares = manifest.encoding == Encoding.SHARES
    var key: FloatArray? = null
    for ((index, stage) in manifest.stages.withIndex()) {
        val outputs = run(index, makeSyntheticInputs(index, stage, usesShares, key))
        key = outputs["key"]
        val compared = if (usesShares && "features" in outputs) getComparableOutputs(outputs) else outputs
        val entries = knownAnswer[stage.path].orEmpty()
        for ((name, values) in compared) {
            val expected = entries[name]
            if (expected == null) {
                // Export writes null for a non-finite output. It used to omit the entry.
                val isUndefined = name in entries || !values.all(::isValidFloat)
                ensure(name in OPTIONAL_OUTPUTS && isUndefined, Failure.BAD_BUNDLE) {
                    "manifest.json is damaged: known_answer has no entry for the output $name of ${stage.path}."
                }
                continue
            }
            ensure(expected.matches(values), Failure.BAD_BUNDLE) {
                "This runtime computes ${stage.path} incorrectly: its $name output is not the known answer, so " +
                    "nothing may be sent. Run the files on the CPU in float32, with no delegate and no 16-bit option."
            }
        }
    }
}

private fun makeSyntheticInputs(index: Int, stage: Stage, usesShares: Boolean, key: FloatArray?): Tensors {
    val stream = 2 * index + 1
    return stage.inputs.mapValues { (name, size) ->
        when (name) {
            "image" -> FloatArray(size) { floor(256 * getUniform(stream, it)) }
            "features" -> FloatArray(size) { makeSyntheticReply(getUniform(stream, it), usesShares) }
            "entropy" -> FloatArray(size) { getUniform(stream + 1, it) }
            else -> checkNotNull(key)
        }
    }
}

private fun makeSyntheticReply(uniform: Float, usesShares: Boolean): Float {
    val value = 2 * uniform - 1
    return if (usesShares) floor(65_536 * value) else value
}

/** Splits the shares into the mask and the difference. Rounding may change the difference, but never the mask. */
private fun getComparableOutputs(outputs: Tensors): Tensors {
    val features = outputs.getValue("features")
    val size = features.size / 2
    val mask = features.copyOf(size)
    val difference = FloatArray(size) { center(features[size + it].toDouble() - mask[it]) }
    val tensors = mapOf("mask" to mask, "difference" to difference, "state" to outputs.getValue("key"))
    return tensors + outputs.filterKeys { it == "familiarity" }
}

private fun center(value: Double): Float = ((value + MODULUS / 2).mod(MODULUS) - MODULUS / 2).toFloat()

private fun computeSignedSums(values: FloatArray): List<Double> {
    val sums = DoubleArray(SUM_COUNT)
    for ((index, value) in values.withIndex()) {
        val sign = if (getUniform(0, index) < 0.5f) 1.0 else -1.0
        sums[index % SUM_COUNT] += sign * value
    }
    return sums.toList()
}

/** Returns a multiple of 2^-24 in [0, 1): MurmurHash3's finalizer applied to `stream` * 2^24 + `index`. */
private fun getUniform(stream: Int, index: Int): Float {
    var word = index + (stream shl 24)
    word = (word xor (word ushr 16)) * 0x85EBCA6B.toInt()
    word = (word xor (word ushr 13)) * 0xC2B2AE35.toInt()
    return toUnitInterval(word xor (word ushr 16))
}
