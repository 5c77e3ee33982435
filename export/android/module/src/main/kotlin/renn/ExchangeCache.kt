package renn

import java.security.MessageDigest

/**
 * The exchanges without a prediction: those in progress, and those that failed.
 *
 * Above `maxIdleBytes`, the oldest failed exchanges are evicted. If `leaksOnReencoding`, retrying an evicted image is
 * an error, because a new encoding would give the server a second view of it.
 */
internal class ExchangeCache(private val leaksOnReencoding: Boolean, private val createExchange: () -> Exchange) {
    private class Entry(val exchange: Exchange) {
        var referenceCount = 0
    }

    var maxIdleBytes = 32L shl 20

    private val entries = LinkedHashMap<String, Entry>() // by image identifier, the most recently used last
    private val evictedIds = HashSet<String>()

    /** Calls `finish` on the exchange for `image`, and caches it if that throws. Calls with equal images share it. */
    fun use(image: FloatArray, finish: (Exchange) -> Answer): Answer {
        val imageId = computeImageId(image)
        val entry = acquireEntry(imageId)
        var succeeded = false
        try {
            val answer = finish(entry.exchange)
            succeeded = true
            return answer
        } finally {
            releaseEntry(imageId, entry, succeeded)
        }
    }

    @Synchronized
    fun clear() {
        entries.clear()
        evictedIds.clear()
    }

    @Synchronized
    private fun acquireEntry(imageId: String): Entry {
        ensure(imageId !in evictedIds, Failure.BAD_PICTURE) {
            "The pending request for this image was evicted from the cache of $maxIdleBytes bytes, and a new " +
                "encoding would give the server a second view of it. To accept that, create a new Client."
        }
        val entry = entries.remove(imageId) ?: Entry(createExchange())
        entry.referenceCount += 1
        entries[imageId] = entry
        return entry
    }

    @Synchronized
    private fun releaseEntry(imageId: String, entry: Entry, succeeded: Boolean) {
        entry.referenceCount -= 1
        val hasNoRequest = entry.referenceCount == 0 && entry.exchange.cachedBytes == 0L
        if (succeeded || hasNoRequest) entries.remove(imageId, entry)

        val idleEntries = entries.filterValues { it.referenceCount == 0 }
        var idleBytes = idleEntries.values.sumOf { it.exchange.cachedBytes }
        // The newest entry is never evicted, whatever its size.
        for ((idleId, idleEntry) in idleEntries.toList().dropLast(1)) {
            if (idleBytes <= maxIdleBytes) break
            idleBytes -= idleEntry.exchange.cachedBytes
            entries.remove(idleId)
            if (leaksOnReencoding) evictedIds += idleId
        }
    }
}

/** Returns the SHA-256 of the model's input, whose values are integers in 0..255. It never leaves the device. */
private fun computeImageId(image: FloatArray): String {
    val pixels = ByteArray(image.size) { image[it].toInt().toByte() }
    return toHexString(MessageDigest.getInstance("SHA-256").digest(pixels))
}
