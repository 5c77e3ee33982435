package renn

import kotlin.math.exp

/** The label of an out-of-distribution image. */
const val NONE_OF_THESE = "none of these"

private const val MULTI_LABEL_THRESHOLD = 0.5f

/** A class and its probability, or one output of a regression and its value. */
data class Label(val name: String, val value: Float)

/** The prediction for one image. `scores` is the model's output in class order, whatever the value of `known`. */
class Answer internal constructor(manifest: Manifest, val scores: FloatArray, familiarity: Float?) {
    /** False for an out-of-distribution image. Null if the model has no familiarity (OOD) score. */
    val known: Boolean? = manifest.familiarity?.let { familiarity != null && familiarity >= it.limit }

    private val sortedLabels: List<Label> = when (manifest.outputKind) {
        OutputKind.VALUES -> emptyList()
        else -> manifest.classNames.zip(toProbabilities(manifest, scores), ::Label).sortedByDescending { it.value }
    }

    /**
     * The class with the highest score. Null if `known` is false, for a regression, and for a multi-label model with
     * no label over 50%.
     */
    val label: String? = sortedLabels.firstOrNull()
        ?.takeIf { known != false && (!manifest.multiLabel || it.value > MULTI_LABEL_THRESHOLD) }
        ?.name

    /** The class with the highest score, even if `known` is false. It is for diagnostics. Null for a regression. */
    val nearestLabel: String? = sortedLabels.firstOrNull()?.name

    /**
     * Every class with its probability, in descending order, or a regression's values in output order.
     *
     * If `known` is false, this is the only label `NONE_OF_THESE` with the value 1, and a regression's values are NaN.
     */
    val labels: List<Label> = when {
        manifest.outputKind == OutputKind.VALUES ->
            manifest.classNames.zip(scores.map { if (known == false) Float.NaN else it }, ::Label)
        known == false -> listOf(Label(NONE_OF_THESE, 1f))
        else -> sortedLabels
    }
}

private fun toProbabilities(manifest: Manifest, scores: FloatArray): List<Float> {
    if (manifest.outputKind == OutputKind.PROBABILITIES) return scores.toList()
    if (manifest.multiLabel) return scores.map { 1 / (1 + exp(-it)) }
    val maxScore = scores.maxOf { it }
    val exponentials = scores.map { exp(it - maxScore) }
    val total = exponentials.sum()
    return exponentials.map { it / total }
}
