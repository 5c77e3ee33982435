package renn

import java.net.URI
import java.util.concurrent.ExecutionException
import java.util.concurrent.ExecutorService
import java.util.concurrent.FutureTask
import java.util.concurrent.RejectedExecutionException
import java.util.concurrent.TimeUnit
import java.util.concurrent.TimeoutException
import kotlin.concurrent.thread
import kotlin.math.max
import kotlin.math.min
import kotlin.random.Random

private const val INITIAL_BACKOFF_MILLIS = 100L
private const val MAX_BACKOFF_MILLIS = 5000L
private const val MAX_DOUBLINGS = 10

/** Sends requests to one version of one model on one server. It never fails over to another server. */
internal class Transport(
    private val server: Server,
    manifest: Manifest,
    private val retries: Int,
    private val executor: ExecutorService,
) {
    private val url = URI("$server/v1/models/${manifest.name}/versions/${manifest.version}:predict").toURL()

    fun start(request: Request, deadline: Deadline): Call {
        val call = Call(request, deadline)
        try {
            executor.execute(call.task)
        } catch (error: RejectedExecutionException) {
            throw makeClosedClientException()
        }
        return call
    }

    /**
     * One request and its retries, on a worker thread.
     *
     * Socket timeouts cover neither DNS lookups nor writes, and restart with every byte received. So the waiting caller
     * enforces the deadline.
     */
    inner class Call(private val request: Request, private val deadline: Deadline) {
        val task = FutureTask(::sendWithRetries)

        @Volatile private var currentPost: HttpPost? = null

        /** Returns the reply's values after validating them. */
        fun await(): FloatArray {
            try {
                return task.get(deadline.remainingMillis, TimeUnit.MILLISECONDS)
            } catch (error: TimeoutException) {
                throw deadline.makeTimeoutException(server)
            } catch (error: ExecutionException) {
                throw error.cause ?: error
            }
        }

        /** Cancels the call if it is still in progress. */
        fun stop() {
            if (!task.cancel(true)) return
            // Closing a connection can block on the thread that reads from it.
            thread(name = "renn", isDaemon = true) { currentPost?.disconnect() }
        }

        private fun sendWithRetries(): FloatArray {
            var attemptCount = 0
            while (true) {
                attemptCount += 1
                val post = HttpPost(server, url, deadline)
                currentPost = post
                try {
                    return request.readReply(server, post.send(request.body, request.maxReplyBytes))
                } catch (failure: TransientFailure) {
                    val delayMillis = computeBackoffMillis(attemptCount, failure)
                    if (attemptCount > retries || delayMillis >= deadline.remainingMillis) throw failure.exception
                    Thread.sleep(delayMillis)
                }
            }
        }
    }
}

/** Exponential backoff. The jitter keeps many clients from retrying at the same time. */
private fun computeBackoffMillis(attemptCount: Int, failure: TransientFailure): Long {
    val backoff =
        Random.nextLong(INITIAL_BACKOFF_MILLIS / 2, INITIAL_BACKOFF_MILLIS) shl min(attemptCount - 1, MAX_DOUBLINGS)
    return min(max(backoff, failure.delayMillis), MAX_BACKOFF_MILLIS)
}
