package renn.android

import java.nio.ByteBuffer
import java.nio.ByteOrder
import org.tensorflow.lite.InterpreterApi
import renn.ModelFile
import renn.ModelRuntime
import renn.Tensors

/** LiteRT's `InterpreterApi`, from the app's own copy or from Google Play services, according to `options`. */
class InterpreterRuntime(private val options: InterpreterApi.Options = InterpreterApi.Options()) : ModelRuntime {
    override fun load(modelBytes: ByteArray, signature: String): ModelFile {
        val model = allocateDirectBuffer(modelBytes.size)
        model.put(modelBytes)
        model.rewind()
        return InterpretedFile(InterpreterApi.create(model, options), signature)
    }
}

private class InterpretedFile(private val interpreter: InterpreterApi, private val signature: String) : ModelFile {
    override fun run(inputs: Tensors): Tensors {
        val inputBuffers = inputs.mapValues { (_, values) -> toBuffer(values) }
        val outputs = interpreter.getSignatureOutputs(signature).associateWith { name ->
            allocateDirectBuffer(interpreter.getOutputTensorFromSignature(name, signature).numBytes())
        }
        interpreter.runSignature(inputBuffers, outputs, signature)
        return outputs.mapValues { (_, buffer) -> toFloats(buffer) }
    }

    override fun close() = interpreter.close()
}

/** LiteRT accepts only direct buffers in native byte order. */
private fun allocateDirectBuffer(byteCount: Int): ByteBuffer =
    ByteBuffer.allocateDirect(byteCount).order(ByteOrder.nativeOrder())

private fun toBuffer(values: FloatArray): ByteBuffer {
    val buffer = allocateDirectBuffer(Float.SIZE_BYTES * values.size)
    buffer.asFloatBuffer().put(values)
    return buffer
}

private fun toFloats(buffer: ByteBuffer): FloatArray {
    buffer.rewind() // LiteRT leaves the position after what it wrote
    val values = FloatArray(buffer.capacity() / Float.SIZE_BYTES)
    buffer.asFloatBuffer().get(values)
    return values
}
