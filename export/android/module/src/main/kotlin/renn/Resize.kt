// Pillow's antialiased resizing, bit for bit. A pixel is an Int with red, green and blue in its low three bytes.

package renn

import kotlin.math.abs
import kotlin.math.max
import kotlin.math.min

private const val WEIGHT_BITS = 22 // weights are fixed-point numbers, so that sums round as they do in training

enum class Interpolation(internal val support: Int) {
    BILINEAR(support = 1),
    BICUBIC(support = 2),
}

/** Unlike a lambda's type, this does not box its Int arguments, and it is called millions of times for an image. */
internal fun interface PixelSource {
    fun getPixel(x: Int, y: Int): Int
}

/** Returns the row-major pixels of an image of `newWidth` x `newHeight`. */
internal fun resize(
    width: Int,
    height: Int,
    newWidth: Int,
    newHeight: Int,
    filter: Interpolation,
    source: PixelSource,
): IntArray {
    val resizedRows = resizeRowsAndTranspose(width, height, newWidth, filter, source)
    return resizeRowsAndTranspose(height, newWidth, newHeight, filter) { x, y -> resizedRows[y * height + x] }
}

/** Channel 0 is red, 1 green and 2 blue. */
internal fun getChannel(pixel: Int, channel: Int): Int = (pixel shr (16 - 8 * channel)) and 255

internal inline fun packRgb(getValue: (channel: Int) -> Int): Int =
    (getValue(0) shl 16) or (getValue(1) shl 8) or getValue(2)

/** Each row becomes a column of `length` pixels, so two calls resize both axes. */
private fun resizeRowsAndTranspose(
    width: Int,
    height: Int,
    length: Int,
    filter: Interpolation,
    source: PixelSource,
): IntArray {
    val result = IntArray(length * height)
    val sums = IntArray(3)
    for (outputIndex in 0 until length) {
        val taps = computeTaps(outputIndex, width, length, filter)
        for (row in 0 until height) {
            sums.fill(1 shl (WEIGHT_BITS - 1))
            for (tap in taps.weights.indices) {
                val pixel = source.getPixel(taps.first + tap, row)
                for (channel in 0..2) sums[channel] += taps.weights[tap] * getChannel(pixel, channel)
            }
            result[outputIndex * height + row] = packRgb { channel -> (sums[channel] shr WEIGHT_BITS).coerceIn(0, 255) }
        }
    }
    return result
}

/** The index of the `first` input pixel that contributes to an output pixel, and the `weights` from there on. */
private class FilterTaps(val first: Int, val weights: IntArray)

private fun computeTaps(outputIndex: Int, inputLength: Int, outputLength: Int, filter: Interpolation): FilterTaps {
    val scale = inputLength.toDouble() / outputLength
    val filterScale = max(scale, 1.0)
    val center = (outputIndex + 0.5) * scale
    val first = max((center - filter.support * filterScale + 0.5).toInt(), 0)
    val end = min((center + filter.support * filterScale + 0.5).toInt(), inputLength)

    val coefficients =
        DoubleArray(end - first) { evaluateFilter(filter, abs(first + it + 0.5 - center) / filterScale) }
    val total = coefficients.sum()
    val weights = IntArray(coefficients.size) { roundAwayFromZero(coefficients[it] / total * (1 shl WEIGHT_BITS)) }
    return FilterTaps(first, weights)
}

private fun evaluateFilter(filter: Interpolation, distance: Double): Double =
    when {
        distance >= filter.support -> 0.0
        filter == Interpolation.BILINEAR -> 1 - distance
        // The two pieces of Keys's cubic, with a = -0.5.
        distance < 1 -> (1.5 * distance - 2.5) * distance * distance + 1
        else -> -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    }

private fun roundAwayFromZero(value: Double): Int = (if (value < 0) value - 0.5 else value + 0.5).toInt()
