package renn

import kotlin.math.floor
import kotlin.math.max
import kotlin.math.min

private const val MAX_PIXELS = 120_000_000L
private const val MAX_DIMENSION = 65_535
private const val OPAQUE = 255

/**
 * How an image of any size is resized to a model's input.
 *
 * @property crop Null stretches the entire image. Otherwise take the largest centered box with the input's aspect
 *     ratio, and keep this fraction of its width and height.
 */
class ImageFit(val crop: Double? = null, val interpolation: Interpolation = Interpolation.BILINEAR) {
    init {
        require(crop == null || (crop > 0 && crop <= 1)) { "`crop` must be in (0, 1]. Received: crop=$crop" }
    }
}

/** An upright sRGB image of any size: row-major, non-premultiplied ARGB pixels, as `Bitmap.getPixels` returns. */
class Picture(val width: Int, val height: Int, private val argb: IntArray) {
    init {
        checkImageSize(width, height)
        ensure(argb.size == width * height, Failure.BAD_PICTURE) {
            "`argb` must have $width x $height elements. Received: size=${argb.size}"
        }
    }

    /**
     * Returns a model's input for `shape` (height, width, 1 or 3), preprocessed as in training: composited on white,
     * cropped and resized according to `fit`, and converted to grayscale for 1 channel. Android's own scaling gives
     * different pixels.
     */
    fun toInput(shape: List<Int>, fit: ImageFit): FloatArray {
        val (inputHeight, inputWidth, channels) = shape
        val box = computeCropBox(inputWidth, inputHeight, fit.crop)
        val pixels = resize(box.width, box.height, inputWidth, inputHeight, fit.interpolation) { x, y ->
            compositeOnWhite(argb[(box.top + y) * width + box.left + x])
        }
        if (channels == 1) return FloatArray(pixels.size) { toGrayscale(pixels[it]).toFloat() }
        return FloatArray(3 * pixels.size) { getChannel(pixels[it / 3], it % 3).toFloat() }
    }

    /** The same arithmetic, in the same order, as renn_tf.images.compute_crop_box. */
    private fun computeCropBox(inputWidth: Int, inputHeight: Int, crop: Double?): Box {
        if (crop == null) return Box(left = 0, top = 0, width, height)
        val scale = crop * min(width.toDouble() / inputWidth, height.toDouble() / inputHeight)
        val boxWidth = max(1, floor(inputWidth * scale + 0.5).toInt())
        val boxHeight = max(1, floor(inputHeight * scale + 0.5).toInt())
        return Box(left = (width - boxWidth) / 2, top = (height - boxHeight) / 2, boxWidth, boxHeight)
    }

    private class Box(val left: Int, val top: Int, val width: Int, val height: Int)
}

internal fun checkImageSize(width: Int, height: Int) {
    val areDimensionsValid = width in 1..MAX_DIMENSION && height in 1..MAX_DIMENSION
    ensure(areDimensionsValid && width.toLong() * height <= MAX_PIXELS, Failure.BAD_PICTURE) {
        "An image must have a width and height in [1, $MAX_DIMENSION], and at most $MAX_PIXELS pixels. " +
            "Received: width=$width, height=$height"
    }
}

private fun compositeOnWhite(pixel: Int): Int {
    val alpha = pixel ushr 24
    if (alpha == OPAQUE) return pixel
    return packRgb { channel -> (getChannel(pixel, channel) * alpha + 255 * (OPAQUE - alpha) + OPAQUE / 2) / OPAQUE }
}

/** 0.299 R + 0.587 G + 0.114 B, in Pillow's fixed-point arithmetic. */
private fun toGrayscale(pixel: Int): Int =
    (19_595 * getChannel(pixel, 0) + 38_470 * getChannel(pixel, 1) + 7_471 * getChannel(pixel, 2) + 32_768) shr 16
