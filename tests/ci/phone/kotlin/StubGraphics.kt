// Stubs of the android.graphics members that the adapter calls, backed by ImageIO. They ignore EXIF data.

package android.graphics

import java.awt.image.BufferedImage
import java.io.File
import java.io.IOException
import javax.imageio.ImageIO

class ColorSpace {
    enum class Named { SRGB }

    companion object {
        fun get(name: Named) = ColorSpace()
    }
}

class Bitmap(private val image: BufferedImage) {
    val width = image.width
    val height = image.height

    fun getPixels(pixels: IntArray, offset: Int, stride: Int, x: Int, y: Int, width: Int, height: Int) {
        image.getRGB(x, y, width, height, pixels, offset, stride)
    }

    fun recycle() = image.flush()
}

class ImageDecoder {
    class Source(val file: File)

    class ImageInfo(val size: Bitmap)

    fun setAllocator(allocator: Int) = require(allocator == ALLOCATOR_SOFTWARE)

    fun setTargetColorSpace(space: ColorSpace) = Unit

    fun setTargetSampleSize(sampleSize: Int) = require(sampleSize == 1)

    companion object {
        const val ALLOCATOR_SOFTWARE = 1

        fun decodeBitmap(source: Source, listener: (ImageDecoder, ImageInfo, Source) -> Unit): Bitmap {
            val bitmap = Bitmap(ImageIO.read(source.file) ?: throw IOException("The file is not an image."))
            listener(ImageDecoder(), ImageInfo(bitmap), source)
            return bitmap
        }
    }
}
