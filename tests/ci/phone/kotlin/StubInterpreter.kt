// Stubs of the LiteRT Java API members that the adapter calls, backed by the desktop library.

package org.tensorflow.lite

import java.nio.ByteBuffer
import java.nio.ByteOrder

class Tensor(private val size: Int) {
    fun numBytes(): Int = 4 * size
}

class InterpreterApi private constructor(private val file: renn.ModelFile, private val sizes: Map<String, Int>) {
    class Options

    fun getSignatureOutputs(signatureKey: String): Array<String> = sizes.keys.toTypedArray()

    fun getOutputTensorFromSignature(outputName: String, signatureKey: String) = Tensor(sizes.getValue(outputName))

    fun runSignature(inputs: Map<String, Any>, outputs: Map<String, Any>, signatureKey: String) {
        val inputArrays = inputs.mapValues { (_, buffer) ->
            requireDirectBuffer(buffer).asFloatBuffer().let { floats ->
                FloatArray(floats.remaining()).also { floats.get(it) }
            }
        }
        for ((name, values) in file.run(inputArrays)) {
            val buffer = requireDirectBuffer(outputs.getValue(name))
            values.forEach { buffer.putFloat(it) }
        }
    }

    fun close() = file.close()

    companion object {
        /** The metadata that the real class reads from each file, in load order. */
        lateinit var stages: Iterator<renn.Stage>

        fun create(model: ByteBuffer, options: Options): InterpreterApi {
            val stage = stages.next()
            val modelBytes = ByteArray(model.capacity()).also { requireDirectBuffer(model).get(it) }
            return InterpreterApi(driver.desktop.load(modelBytes, stage.signature), stage.outputs)
        }

        private fun requireDirectBuffer(buffer: Any) = (buffer as ByteBuffer).also {
            require(it.isDirect && it.order() == ByteOrder.nativeOrder() && it.position() == 0)
        }
    }
}
