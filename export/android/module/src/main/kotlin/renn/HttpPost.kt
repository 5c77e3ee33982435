package renn

import java.io.ByteArrayOutputStream
import java.io.IOException
import java.io.InputStream
import java.io.InterruptedIOException
import java.net.HttpURLConnection
import java.net.Proxy
import java.net.SocketTimeoutException
import java.net.URL
import java.security.cert.CertificateException
import javax.net.ssl.HttpsURLConnection
import javax.net.ssl.SSLPeerUnverifiedException

private const val NOT_FOUND_DELAY_MILLIS = 1000L // a server also returns 404 while a version is loading
private const val MAX_QUOTE_LENGTH = 300
private val TRANSIENT_STATUSES = setOf(408, 429, 502, 503, 504)

/** One attempt at TF Serving's REST predict call. It follows no redirects. */
internal class HttpPost(private val server: Server, private val url: URL, private val deadline: Deadline) {
    private val connection = openConnection()

    /**
     * Returns the body of a 200 response. Otherwise throws `ServerException`, or a `TransientFailure` that wraps one.
     */
    fun send(body: ByteArray, maxReplyBytes: Int): ByteArray {
        try {
            // Without streaming mode, the connection may silently resend the body, outside the retry count.
            connection.setFixedLengthStreamingMode(body.size)
            connection.connect()
            checkNotCanceled() // connecting can be slow, and nothing may be sent after cancellation
            connection.outputStream.use { it.write(body) }
            val status = connection.responseCode
            if (status < 0) throw IOException("The reply is not HTTP.")
            if (status != HttpURLConnection.HTTP_OK) throwForStatus(status)
            return readReply(maxReplyBytes)
        } catch (error: IOException) {
            disconnect()
            throw translateException(error)
        }
    }

    fun disconnect() = connection.disconnect()

    private fun openConnection(): HttpURLConnection {
        val newConnection = if (server.isLoopback) url.openConnection(Proxy.NO_PROXY) else url.openConnection()
        val timeoutMillis = deadline.remainingMillis.coerceAtLeast(1).toInt() // 0 would mean no timeout
        return (newConnection as HttpURLConnection).apply {
            instanceFollowRedirects = false
            useCaches = false
            connectTimeout = timeoutMillis
            readTimeout = timeoutMillis
            doOutput = true
            setRequestProperty("Content-Type", "application/json")
            if (server.authorization != null) setRequestProperty("Authorization", server.authorization)
            if (this is HttpsURLConnection && server.socketFactory != null) sslSocketFactory = server.socketFactory
        }
    }

    private fun readReply(maxBytes: Int): ByteArray {
        // Reading a response to the end returns its connection to the pool for the next round.
        val body = connection.inputStream.use { readLimited(it, maxBytes) }
        if (body.size > maxBytes) {
            throw ServerException(Failure.BAD_REPLY, "The reply from $server exceeds $maxBytes bytes.")
        }
        if (body.size < connection.contentLength) throw IOException("The reply is truncated.")
        return body
    }

    /** Reads the stream to its end, or until more than `maxBytes` have been read. */
    private fun readLimited(stream: InputStream, maxBytes: Int): ByteArray {
        val body = ByteArrayOutputStream()
        val buffer = ByteArray(65_536)
        while (body.size() <= maxBytes) {
            val count = stream.read(buffer)
            if (count < 0) break
            body.write(buffer, 0, count)
            checkNotCanceled()
        }
        return body.toByteArray()
    }

    private fun checkNotCanceled() {
        if (Thread.currentThread().isInterrupted) throw InterruptedIOException()
        if (deadline.remainingMillis <= 0) throw SocketTimeoutException()
    }

    private fun throwForStatus(status: Int): Nothing {
        val retryAfterSeconds = connection.getHeaderField("Retry-After")?.toIntOrNull() ?: 0
        val text = readErrorText()
        if (status == HttpURLConnection.HTTP_NOT_FOUND) {
            val message = "$server does not serve ${url.path}, the only version that works with these files."
            throw TransientFailure(VersionException(message), NOT_FOUND_DELAY_MILLIS)
        }
        val reason = if (status in 300..399) ", a redirect, which is never followed." else ": $text"
        val exception = ServerException(Failure.REFUSED, "$server returned $status$reason")
        throw if (status in TRANSIENT_STATUSES) TransientFailure(exception, 1000L * retryAfterSeconds) else exception
    }

    /** Returns the start of an error's body, as one line. */
    private fun readErrorText(): String {
        val stream = connection.errorStream
        if (stream == null) {
            disconnect()
            return ""
        }
        val text = stream.use { readLimited(it, MAX_QUOTE_LENGTH) }.decodeToString().take(MAX_QUOTE_LENGTH)
        return text.map { if (it.isISOControl()) ' ' else it }.joinToString("")
    }

    private fun translateException(error: IOException): Exception {
        if (error is SocketTimeoutException) return deadline.makeTimeoutException(server)
        if (error is SSLPeerUnverifiedException || error.cause is CertificateException) {
            val remedy = "If its certificate is from a private CA, pass `ca` to the Server."
            return ServerException(Failure.UNREACHABLE, "$server has no trusted certificate. $remedy", error)
        }
        return TransientFailure(ServerException(Failure.UNREACHABLE, "No response from $server ($error).", error))
    }
}
