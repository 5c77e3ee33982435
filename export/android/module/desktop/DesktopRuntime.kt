// For a 64-bit desktop JVM, with JNA and org.json. Gradle excludes this directory from the Android library.

package renn.desktop

import com.sun.jna.Memory
import com.sun.jna.NativeLibrary
import com.sun.jna.Pointer
import com.sun.jna.ptr.LongByReference
import com.sun.jna.ptr.PointerByReference
import renn.ModelFile
import renn.ModelRuntime
import renn.Tensors

// From LiteRT's C headers.
private const val STATUS_OK = 0
private const val CPU = 1
private const val HOST_MEMORY = 1
private const val READ = 0
private const val WRITE = 1
private const val SIGNATURE_INDEX = 0L

// A ranked tensor's type holds the element type, the rank in 7 bits, 8 dimensions and 8 strides.
private const val TENSOR_TYPE_BYTES = 72L
private const val RANK_OFFSET = 4L
private const val RANK_MASK = 0x7F
private const val DIMENSIONS_OFFSET = 8L

/** LiteRT 2.3's C API. `path` is `libLiteRt.so`, which the `ai-edge-litert` Python package contains. */
class DesktopRuntime(path: String) : ModelRuntime {
    private val liteRt = LiteRt(NativeLibrary.getInstance(path))

    override fun load(modelBytes: ByteArray, signature: String): ModelFile {
        val resources = Resources(liteRt)
        try {
            return CompiledFile(liteRt, resources, modelBytes, signature)
        } catch (error: RuntimeException) {
            resources.close()
            throw error
        }
    }
}

/** Calls the library's functions by their names without the prefix "LiteRt". */
private class LiteRt(private val library: NativeLibrary) {
    fun call(name: String, vararg arguments: Any?) {
        val status = library.getFunction("LiteRt$name").invokeInt(arguments)
        check(status == STATUS_OK) { "LiteRt$name failed with status $status." }
    }

    /** Calls a function, and returns the pointer that it writes to its last argument. */
    fun callForPointer(name: String, vararg arguments: Any?): Pointer {
        val result = PointerByReference()
        call(name, *arguments, result)
        return result.value
    }

    fun destroy(typeName: String, handle: Pointer) =
        library.getFunction("LiteRtDestroy$typeName").invokeVoid(arrayOf(handle))
}

/** The native objects of one model file. They are freed in reverse order of creation. */
private class Resources(private val liteRt: LiteRt) : AutoCloseable {
    private val cleanups = ArrayList<() -> Unit>()

    fun copyToNative(modelBytes: ByteArray): Memory {
        val memory = Memory(modelBytes.size.toLong())
        cleanups.add { memory.close() }
        memory.write(0, modelBytes, 0, modelBytes.size)
        return memory
    }

    fun create(typeName: String, function: String, vararg arguments: Any?): Pointer {
        val handle = liteRt.callForPointer(function, *arguments)
        cleanups.add { liteRt.destroy(typeName, handle) }
        return handle
    }

    override fun close() {
        for (cleanup in cleanups.asReversed()) cleanup()
        cleanups.clear()
    }
}

private class Tensor(val name: String, val size: Int, val buffer: Pointer)

private class CompiledFile(
    private val liteRt: LiteRt,
    private val resources: Resources,
    modelBytes: ByteArray,
    signatureKey: String,
) : ModelFile {
    private val modelMemory = resources.copyToNative(modelBytes)
    private val environment = resources.create("Environment", "CreateEnvironment", 0, null)
    private val model = resources.create("Model", "CreateModelFromBuffer", environment, modelMemory, modelMemory.size())
    private val compiledModel = compileForCpu()
    private val signature = liteRt.callForPointer("GetModelSignature", model, SIGNATURE_INDEX)
    private val inputTensors = createTensors("Input")
    private val outputTensors = createTensors("Output")

    init {
        check(liteRt.callForPointer("GetSignatureKey", signature).getString(0) == signatureKey) {
            "The model file has no signature $signatureKey."
        }
    }

    override fun run(inputs: Tensors): Tensors {
        for (tensor in inputTensors) {
            val values = inputs.getValue(tensor.name)
            require(values.size == tensor.size) {
                "${tensor.name} must have ${tensor.size} elements. Received: size=${values.size}"
            }
            withLockedBuffer(tensor, WRITE) { address -> address.write(0, values, 0, values.size) }
        }
        val inputBuffers = inputTensors.map { it.buffer }.toTypedArray()
        val outputBuffers = outputTensors.map { it.buffer }.toTypedArray()
        liteRt.call(
            "RunCompiledModel",
            compiledModel,
            SIGNATURE_INDEX,
            inputBuffers.size.toLong(),
            inputBuffers,
            outputBuffers.size.toLong(),
            outputBuffers,
        )
        return outputTensors.associate { tensor ->
            tensor.name to withLockedBuffer(tensor, READ) { address -> address.getFloatArray(0, tensor.size) }
        }
    }

    override fun close() = resources.close()

    private fun compileForCpu(): Pointer {
        val options = resources.create("Options", "CreateOptions")
        liteRt.call("SetOptionsHardwareAccelerators", options, CPU)
        return resources.create("CompiledModel", "CreateCompiledModel", environment, model, options)
    }

    /** `direction` is "Input" or "Output", as in the C function names. */
    private fun createTensors(direction: String): List<Tensor> {
        val count = LongByReference()
        liteRt.call("GetNumSignature${direction}s", signature, count)
        return (0 until count.value).map { index -> createTensor(direction, index) }
    }

    private fun createTensor(direction: String, index: Long): Tensor {
        val name = liteRt.callForPointer("GetSignature${direction}Name", signature, index).getString(0)
        val type = Memory(TENSOR_TYPE_BYTES)
        val tensorHandle = liteRt.callForPointer("GetSignature${direction}TensorByIndex", signature, index)
        liteRt.call("GetRankedTensorType", tensorHandle, type)
        val rank = type.getInt(RANK_OFFSET) and RANK_MASK
        val size = type.getIntArray(DIMENSIONS_OFFSET, rank).fold(1, Int::times)
        val byteCount = Float.SIZE_BYTES.toLong() * size
        val buffer =
            resources.create("TensorBuffer", "CreateManagedTensorBuffer", environment, HOST_MEMORY, type, byteCount)
        return Tensor(name, size, buffer)
    }

    private fun <T> withLockedBuffer(tensor: Tensor, mode: Int, action: (Pointer) -> T): T {
        val address = PointerByReference()
        liteRt.call("LockTensorBuffer", tensor.buffer, address, mode)
        try {
            return action(address.value)
        } finally {
            liteRt.call("UnlockTensorBuffer", tensor.buffer)
        }
    }
}
