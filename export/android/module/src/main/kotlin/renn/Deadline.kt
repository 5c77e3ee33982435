package renn

import java.util.concurrent.TimeUnit

/** The time by which one call must end. */
internal class Deadline(private val timeoutMillis: Int) {
    private val endNanos = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(timeoutMillis.toLong())

    /** 0 or negative once the deadline has passed. */
    val remainingMillis: Long
        get() = TimeUnit.NANOSECONDS.toMillis(endNanos - System.nanoTime())

    /** `source` is the server or call that did not respond. */
    fun makeTimeoutException(source: Any) =
        ServerException(Failure.TIMEOUT, "No response from $source within $timeoutMillis ms.")
}
