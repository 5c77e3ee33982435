package renn

import java.util.concurrent.TimeUnit
import java.util.concurrent.locks.ReentrantLock

/**
 * The state of one image's inference across the device stages and the server rounds.
 *
 * After a failure it resumes at the failed round, with the same bytes. Calls for the same image are serialized.
 */
internal class Exchange(
    private val device: Device,
    private val wire: Wire,
    private val transports: List<Transport>,
) {
    private class Round(val index: Int, val key: FloatArray, val requests: List<Request>) {
        val replies = arrayOfNulls<FloatArray>(requests.size)
    }

    private val manifest = device.manifest

    // Only the thread that holds `lock` writes the fields below.
    private val lock = ReentrantLock()
    @Volatile private var pendingRound: Round? = null
    private var familiarity: Float? = null

    /** The approximate size of the state for a retry: each request's row and body, and the key. */
    val cachedBytes: Long
        get() {
            val round = pendingRound ?: return 0
            return round.requests.sumOf { 2L * it.body.size } + Float.SIZE_BYTES * round.key.size
        }

    fun finish(image: FloatArray, deadline: Deadline): Answer {
        if (!lock.tryLock(deadline.remainingMillis, TimeUnit.MILLISECONDS)) {
            throw deadline.makeTimeoutException("another call with the same image")
        }
        try {
            val scores = runAllStages(image, deadline).getValue("scores")
            if (!scores.all(::isValidFloat)) throwForNonFiniteScores()
            return Answer(manifest, scores, familiarity)
        } finally {
            lock.unlock()
        }
    }

    private fun runAllStages(image: FloatArray, deadline: Deadline): Tensors {
        val input = mapOf("image" to image)
        if (manifest.rounds.isEmpty()) return runStage(0, input)
        var round = pendingRound ?: startRound(0, runStage(0, input))
        while (true) {
            val replies = fetchReplies(round, deadline)
            val outputs = runStage(round.index + 1, mapOf("features" to replies, "key" to round.key))
            if (round.index == manifest.rounds.lastIndex) return outputs
            round = startRound(round.index + 1, outputs)
        }
    }

    private fun runStage(index: Int, inputs: Tensors): Tensors {
        val outputs = device.runStage(index, inputs)
        // The score only goes into the prediction. A server would notice a request that was skipped because of it.
        outputs["familiarity"]?.let { familiarity = it.single() }
        return outputs
    }

    private fun startRound(index: Int, outputs: Tensors): Round {
        val round = Round(index, outputs.getValue("key"), wire.createRequests(index, outputs.getValue("features")))
        pendingRound = round
        return round
    }

    /** Sends request j to server j only, all concurrently. A server that has already replied is skipped. */
    private fun fetchReplies(round: Round, deadline: Deadline): FloatArray {
        val calls = LinkedHashMap<Int, Transport.Call>()
        val failures = ArrayList<ServerException>()
        try {
            for ((serverIndex, transport) in transports.withIndex()) {
                if (round.replies[serverIndex] == null) {
                    calls[serverIndex] = transport.start(round.requests[serverIndex], deadline)
                }
            }
            for ((serverIndex, call) in calls) {
                try {
                    round.replies[serverIndex] = call.await()
                } catch (failure: ServerException) {
                    failures += failure
                }
            }
        } finally {
            calls.values.forEach { it.stop() }
        }
        if (failures.isNotEmpty()) throw failures.first()
        return round.replies.requireNoNulls().reduce { joined, reply -> joined + reply }
    }

    private fun throwForNonFiniteScores(): Nothing {
        if (manifest.rounds.isEmpty()) {
            throw RennException(Failure.NO_ANSWER, "The model's scores for this image are NaN or infinite.")
        }
        if (manifest.encoding == Encoding.SHARES) {
            // The check may have failed in any round, and new masks reveal nothing.
            pendingRound = null
            throw ServerException(
                Failure.NO_ANSWER,
                "The replies failed the device's arithmetic check, or the model returns NaN for this image.",
            )
        }
        // Keep the request, because a new encoding would give the server a second view of the image.
        pendingRound?.replies?.fill(null)
        throw ServerException(Failure.NO_ANSWER, "The reply decodes to NaN or infinity: its values are out of range.")
    }
}
