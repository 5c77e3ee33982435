package renn

import java.net.InetAddress
import java.net.URI
import java.net.URISyntaxException
import java.security.KeyStore
import java.security.cert.CertificateException
import java.security.cert.CertificateFactory
import javax.net.ssl.SSLContext
import javax.net.ssl.SSLSocketFactory
import javax.net.ssl.TrustManagerFactory

private const val MAX_PORT = 65_535
private val LOOPBACK = Regex("""localhost|127(\.\d+){3}|0:0:0:0:0:0:0:1""")

/**
 * One model server.
 *
 * @param url `https://HOST[:PORT][/PREFIX]`. Plain `http` is for loopback only.
 * @param authorization The Authorization header, such as "Bearer TOKEN". It is sent only to this server.
 * @param ca PEM certificates. They replace the system's for this server, and apply to no other server.
 */
class Server(url: String, internal val authorization: String? = null, ca: String? = null) {
    private val uri = parseUrl(url)
    private val usesTls = uri.scheme.equals("https", ignoreCase = true)
    private val host = canonicalizeHost(uri.host)
    internal val isLoopback = LOOPBACK.matches(host)

    init {
        ensure(usesTls || isLoopback, Failure.BAD_SETTING) {
            "$this has no TLS, so others could read the request. Use https."
        }
        ensure(usesTls || ca == null, Failure.BAD_SETTING) { "`ca` is set, but $this has no TLS. Use https." }
        ensure(authorization.orEmpty().all { it in ' '..'~' }, Failure.BAD_SETTING) {
            "`authorization` must be one line of ASCII."
        }
    }

    /** Null means the system's trusted certificates. */
    internal val socketFactory: SSLSocketFactory? = ca?.let(::createSocketFactory)

    /** Must differ between two servers: the host, or on loopback, for development, the port. */
    internal val operatorId: String
        get() {
            if (!isLoopback) return host
            val defaultPort = if (usesTls) 443 else 80
            return ":${if (uri.port >= 0) uri.port else defaultPort}"
        }

    override fun toString(): String = uri.toString()
}

internal fun checkServers(servers: List<Server>, expectedCount: Int) {
    ensure(servers.size == expectedCount, Failure.BAD_SETTING) {
        if (expectedCount == 0) "This model runs on the device, so it takes no server. Received: ${servers.size}"
        else "This model needs exactly $expectedCount server(s). Received: ${servers.size}"
    }
    ensure(servers.distinctBy { it.operatorId }.size == expectedCount, Failure.BAD_SETTING) {
        "One host would receive both shares, and could reconstruct the image. Use two non-colluding servers."
    }
}

private fun parseUrl(url: String): URI {
    // Check this first, because the next message includes the URL.
    ensure('@' !in url, Failure.BAD_SETTING) {
        "`url` must not contain a user or password. Pass `authorization` instead."
    }
    val invalidUrlMessage =
        "`url` must have the form https://HOST:PORT, without the model's route. Received: url=${url.take(100)}"
    val uri = try {
        URI(url.trim().trimEnd('/'))
    } catch (error: URISyntaxException) {
        throw RennException(Failure.BAD_SETTING, invalidUrlMessage, error)
    }
    val isHttpUrl = uri.scheme?.lowercase() in setOf("http", "https") && uri.host != null && uri.port <= MAX_PORT
    val hasExtraComponents = uri.rawQuery != null || uri.rawFragment != null || "/v1/models/" in "${uri.rawPath}/"
    ensure(isHttpUrl && !hasExtraComponents, Failure.BAD_SETTING) { invalidUrlMessage }
    return uri
}

private fun canonicalizeHost(host: String): String {
    // Brackets enclose an IPv6 literal, so there is no DNS lookup.
    val literal = if (host.startsWith("[")) InetAddress.getByName(host).hostAddress else null
    return (literal ?: host).lowercase().trimEnd('.')
}

private fun createSocketFactory(pem: String): SSLSocketFactory {
    val invalidPemMessage = "`ca` must be the text of one or more PEM certificates."
    val certificates = try {
        CertificateFactory.getInstance("X.509").generateCertificates(pem.trim().byteInputStream())
    } catch (error: CertificateException) {
        throw RennException(Failure.BAD_SETTING, invalidPemMessage, error)
    }
    ensure(certificates.isNotEmpty(), Failure.BAD_SETTING) { invalidPemMessage }

    val store = KeyStore.getInstance(KeyStore.getDefaultType())
    store.load(null, null)
    for ((index, certificate) in certificates.withIndex()) store.setCertificateEntry("ca$index", certificate)
    val trustManagerFactory = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm())
    trustManagerFactory.init(store)
    val context = SSLContext.getInstance("TLS")
    context.init(null, trustManagerFactory.trustManagers, null)
    return context.socketFactory
}
