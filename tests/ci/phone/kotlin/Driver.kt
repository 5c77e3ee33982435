// Exposes the client to the Python tests: reads one JSON command per line, and writes one JSON result per line.

package driver

import android.content.res.AssetManager
import android.graphics.ImageDecoder
import java.io.File
import java.util.Collections
import java.util.concurrent.Callable
import java.util.concurrent.Executors
import kotlin.concurrent.thread
import org.json.JSONObject
import org.tensorflow.lite.InterpreterApi
import renn.*
import renn.android.InterpreterRuntime
import renn.android.openClient
import renn.android.readPicture
import renn.desktop.DesktopRuntime

private typealias Outcome = Map<String, Any?>

val desktop = DesktopRuntime(System.getProperty("litert"))
private lateinit var client: Client
private val drawnEntropy = Collections.synchronizedList(ArrayList<FloatArray>())

fun main() {
    for (line in generateSequence(::readLine)) {
        val command = JSONObject(line)
        val outcome = captureOutcome {
            when (command.getString("action")) {
                "open" -> open(command)
                "classify" -> classify(command)
                "classify_concurrently" -> classifyConcurrently(command)
                "stage" -> runStage(command)
                "resize" -> resize(command)
                else -> error("Unknown command: $line")
            }
        }
        println(JSONObject(outcome))
    }
}

private fun captureOutcome(action: () -> Outcome): Outcome =
    try {
        action()
    } catch (error: RennException) {
        mapOf("failure" to error.failure.name.lowercase(), "error" to "${error.javaClass.simpleName}: ${error.message}")
    } catch (error: InterruptedException) {
        mapOf("error" to "canceled")
    }

private fun open(command: JSONObject): Outcome {
    if (::client.isInitialized) client.close()
    val servers = command.getItems("servers").mapIndexed { index, url ->
        Server(url as String, command.getServerString(index, "authorizations"), command.getServerString(index, "cas"))
    }
    val defaults = Options()
    val options = Options(
        timeoutMillis = command.optInt("timeout", defaults.timeoutMillis),
        retries = command.optInt("retries", defaults.retries),
        payload = Payload.valueOf(command.optString("payload", defaults.payload.name)),
    )
    client = if (command.has("assets")) {
        openAndroidClient(File(command.getString("assets")), servers, options)
    } else {
        val runtime = instrumentRuntime(desktop, corruptedSignature = command.optString("corrupt_signature"))
        Client(getBundleFiles(command), runtime, servers, options)
    }
    if (command.has("cache_bytes")) client.exchangeCache.maxIdleBytes = command.getLong("cache_bytes")
    return emptyMap()
}

private fun openAndroidClient(assets: File, servers: List<Server>, options: Options): Client {
    InterpreterApi.stages = Manifest.load { assets.resolve("renn/$it").readBytes() }.stages.iterator()
    val runtime = instrumentRuntime(InterpreterRuntime(), corruptedSignature = "")
    return openClient(AssetManager(assets), *servers.toTypedArray(), options = options, runtime = runtime)
}

private fun classify(command: JSONObject): Outcome {
    drawnEntropy.clear()
    val image = loadImage(command.getString("image"))
    if (command.has("cancel_when")) {
        val caller = Thread.currentThread()
        runWhenFileExists(command.getString("cancel_when")) { caller.interrupt() }
    }
    return toOutcome(client.classify(image)) + ("entropy" to drawnEntropy)
}

/** Classifies each image on a separate thread. */
private fun classifyConcurrently(command: JSONObject): Outcome {
    drawnEntropy.clear()
    if (command.has("close_when")) {
        val signalPath = command.getString("close_when")
        runWhenFileExists(signalPath) {
            client.close()
            File("$signalPath.closed").createNewFile()
        }
    }
    val images = command.getItems("images").map { loadImage(it as String) }
    val tasks = images.map { image -> Callable { captureOutcome { toOutcome(client.classify(image)) } } }
    val executor = Executors.newCachedThreadPool()
    val outcomes = executor.invokeAll(tasks).map { it.get() }
    executor.shutdown()
    return mapOf("outcomes" to outcomes, "entropy" to drawnEntropy)
}

private fun toOutcome(answer: Answer): Outcome {
    val labels = answer.labels.map { listOf(it.name, it.value.takeUnless(Float::isNaN)) }
    return mapOf(
        "scores" to answer.scores,
        "known" to answer.known,
        "label" to answer.label,
        "nearest_label" to answer.nearestLabel,
        "labels" to labels,
    )
}

/** Runs one device file on the given tensors. */
private fun runStage(command: JSONObject): Outcome {
    val tensors = command.getJSONObject("inputs")
    val inputs = tensors.keys().asSequence().associateWith { name ->
        tensors.getItems(name).map { (it as Number).toFloat() }.toFloatArray()
    }
    val manifest = Manifest.load(getBundleFiles(command))
    val index = manifest.stages.indexOfFirst { it.path == command.getString("path") }
    return Device(manifest, desktop).use { it.runStage(index, inputs) }
}

private fun resize(command: JSONObject): Outcome {
    val crop = if (command.isNull("crop")) null else command.getDouble("crop")
    val fit = ImageFit(crop, Interpolation.valueOf(command.getString("interpolation").uppercase()))
    val shape = command.getItems("shape").map { it as Int }
    return mapOf("pixels" to loadImage(command.getString("image")).toInput(shape, fit))
}

/** Records the entropy that the client draws. Reverses the outputs of `corruptedSignature`. */
private fun instrumentRuntime(
    runtime: ModelRuntime,
    corruptedSignature: String,
) = ModelRuntime { modelBytes, signature ->
    val file = runtime.load(modelBytes, signature)
    object : ModelFile by file {
        override fun run(inputs: Tensors): Tensors {
            inputs["entropy"]?.let { drawnEntropy.add(it) }
            val outputs = file.run(inputs)
            if (signature == corruptedSignature) outputs.values.forEach { it.reverse() }
            return outputs
        }
    }
}

/** Runs `action` in the background once the test has created the file at `path`. */
private fun runWhenFileExists(path: String, action: () -> Unit) = thread(isDaemon = true) {
    while (!File(path).exists()) Thread.sleep(10)
    action()
}

private fun getBundleFiles(command: JSONObject): BundleFiles = { File(command.getString("bundle"), it).readBytes() }

private fun loadImage(path: String) = readPicture(ImageDecoder.Source(File(path)))

private fun JSONObject.getItems(name: String): List<Any> {
    val array = getJSONArray(name)
    return List(array.length()) { array.get(it) }
}

/** Returns one server's entry in a list that may be absent, or contain nulls. */
private fun JSONObject.getServerString(server: Int, name: String): String? = optJSONArray(name)?.opt(server) as? String
