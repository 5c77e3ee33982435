package renn

import java.util.concurrent.Executors

private const val MAX_TIMEOUT_MILLIS = 86_400_000

/**
 * @property timeoutMillis The total timeout for one image, including all rounds, attempts and backoff delays.
 * @property retries The maximum number of retries after a transient error. Each retry sends the same bytes.
 */
class Options(val timeoutMillis: Int = 30_000, val retries: Int = 3, val payload: Payload = Payload.FLOAT32) {
    init {
        ensure(timeoutMillis in 1..MAX_TIMEOUT_MILLIS && retries >= 0, Failure.BAD_SETTING) {
            "`timeoutMillis` must be in [1, $MAX_TIMEOUT_MILLIS], and `retries` must not be negative. " +
                "Received: timeoutMillis=$timeoutMillis, retries=$retries"
        }
    }
}

/**
 * Classifies images with a bundle. Keys and entropy never leave this object. It is thread-safe.
 *
 * The constructor and `classify` both block, so call them off the main thread. Interrupt the thread to cancel.
 */
class Client(
    files: BundleFiles,
    runtime: ModelRuntime,
    servers: List<Server> = emptyList(),
    options: Options = Options(),
) : AutoCloseable {
    val manifest = Manifest.load(files)

    init {
        checkServers(servers, manifest.servers)
    }

    private val timeoutMillis = options.timeoutMillis
    private val wire = Wire(manifest, options.payload)
    private val executor = Executors.newCachedThreadPool { task -> Thread(task, "renn").apply { isDaemon = true } }
    private val transports = servers.map { Transport(it, manifest, options.retries, executor) }
    private val device = Device(manifest, runtime)
    internal val exchangeCache =
        ExchangeCache(leaksOnReencoding = manifest.encoding == Encoding.NUMBERS) { Exchange(device, wire, transports) }

    /**
     * Returns the prediction for an image, or throws `RennException`.
     *
     * To retry after a failure, pass the same image to the same client. It has cached the request and resends the same
     * bytes, because a new encoding would give the server a second view of the image.
     */
    fun classify(picture: Picture): Answer {
        if (executor.isShutdown) throw makeClosedClientException()
        val image = picture.toInput(manifest.imageShape, manifest.imageFit)
        val deadline = Deadline(timeoutMillis)
        return exchangeCache.use(image) { it.finish(image, deadline) }
    }

    /** Releases the device files. A call in progress either completes or throws `RennException`. */
    override fun close() {
        executor.shutdown()
        device.close()
        exchangeCache.clear()
    }
}
