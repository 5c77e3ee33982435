package renn.android

import android.content.res.AssetManager
import android.graphics.Bitmap
import android.graphics.ColorSpace
import android.graphics.ImageDecoder
import java.io.IOException
import kotlin.math.ceil
import kotlin.math.sqrt
import renn.BundleFiles
import renn.Client
import renn.Failure
import renn.ModelRuntime
import renn.Options
import renn.Picture
import renn.RennException
import renn.Server
import renn.checkImageSize

// A larger image is subsampled during decoding, to save memory.
private const val MAX_DECODED_PIXELS = 2048.0 * 2048

/** Returns a client for the model in this module's assets. An on-device model takes no server. */
fun openClient(
    assets: AssetManager,
    vararg servers: Server,
    options: Options = Options(),
    runtime: ModelRuntime = InterpreterRuntime(),
): Client {
    val files: BundleFiles = { path -> assets.open("renn/$path").use { it.readBytes() } }
    return Client(files, runtime, servers.toList(), options)
}

/** Decodes an image, upright and in sRGB. Throws `RennException` if it cannot be decoded or is too large. */
fun readPicture(source: ImageDecoder.Source): Picture {
    val bitmap = decodeBitmap(source)
    try {
        val argb = IntArray(bitmap.width * bitmap.height)
        bitmap.getPixels(argb, 0, bitmap.width, 0, 0, bitmap.width, bitmap.height)
        return Picture(bitmap.width, bitmap.height, argb)
    } finally {
        bitmap.recycle()
    }
}

private fun decodeBitmap(source: ImageDecoder.Source): Bitmap =
    try {
        ImageDecoder.decodeBitmap(source) { decoder, info, _ ->
            checkImageSize(info.size.width, info.size.height)
            val pixelCount = info.size.width.toDouble() * info.size.height
            decoder.setTargetSampleSize(ceil(sqrt(pixelCount / MAX_DECODED_PIXELS)).toInt())
            decoder.setAllocator(ImageDecoder.ALLOCATOR_SOFTWARE) // the pixels of a hardware bitmap cannot be read
            decoder.setTargetColorSpace(ColorSpace.get(ColorSpace.Named.SRGB))
        }
    } catch (error: IOException) {
        throw RennException(Failure.BAD_PICTURE, "The image cannot be read: ${error.message}", error)
    }
