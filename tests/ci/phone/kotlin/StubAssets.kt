package android.content.res

import java.io.File
import java.io.InputStream

class AssetManager(private val directory: File) {
    fun open(path: String): InputStream = directory.resolve(path).inputStream()
}
