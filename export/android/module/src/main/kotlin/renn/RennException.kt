package renn

/** The failure reasons. All clients use the same names. */
enum class Failure {
    /** The manifest or a device file is damaged, or the runtime fails the known-answer test. */
    BAD_BUNDLE,

    /** An address or an option is unsafe or invalid, or the client is closed. */
    BAD_SETTING,

    /** The image cannot be read, or is too large. */
    BAD_PICTURE,

    /** The connection failed or was lost, or the server's certificate is not trusted. */
    UNREACHABLE,

    /** The call took longer than `Options.timeoutMillis`. */
    TIMEOUT,

    /** A server returned an error. */
    REFUSED,

    /** A server does not have this version of the model. */
    OTHER_VERSION,

    /** A reply does not follow the wire format. */
    BAD_REPLY,

    /** A reply was corrupted in transit, or belongs to another request or round. */
    MISMATCH,

    /** A server computed with weights that differ from the bundle's. */
    OTHER_WEIGHTS,

    /** A device file returned NaN or infinity. With shares, this includes a failed check of the servers' arithmetic. */
    NO_ANSWER,
}

/** A failure with a message for the app's developer. It never contains a key, entropy or image data. */
open class RennException(val failure: Failure, message: String, cause: Throwable? = null) : Exception(message, cause)

/**
 * A server gave no usable response, and may or may not have received the request. To retry, classify the same image.
 */
open class ServerException(failure: Failure, message: String, cause: Throwable? = null) :
    RennException(failure, message, cause)

/** A server does not have this model's version. If this persists, the version is retired: update the app. */
class VersionException(message: String) : ServerException(Failure.OTHER_VERSION, message)

/** Wraps a retryable failure. `delayMillis` is the minimum delay before the next attempt. */
internal class TransientFailure(val exception: ServerException, val delayMillis: Long = 0) : Exception()

internal inline fun ensure(condition: Boolean, failure: Failure, message: () -> String) {
    if (!condition) throw RennException(failure, message())
}

internal fun makeClosedClientException() =
    RennException(Failure.BAD_SETTING, "This client is closed. Create a new one.")
