package renn

/** Flat float32 tensors by name. */
typealias Tensors = Map<String, FloatArray>

/** Loads LiteRT files: `InterpreterRuntime` on Android, or `DesktopRuntime`. */
fun interface ModelRuntime {
    fun load(modelBytes: ByteArray, signature: String): ModelFile
}

/** One signature of one file. Calls are never concurrent, and each must return newly allocated arrays. */
interface ModelFile : AutoCloseable {
    fun run(inputs: Tensors): Tensors
}
