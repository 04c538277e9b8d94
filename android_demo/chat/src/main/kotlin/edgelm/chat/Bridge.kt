package edgelm.chat

/**
 * The functions of `bridge/bridge.c`. Text is UTF-8 that ends in a zero, and engines and conversations are pointers.
 * One that fails gives null, zero, false or a negative count, and leaves its reason for [takeError].
 */
internal object Bridge {
    init {
        System.loadLibrary("edgelm_bridge")
    }

    external fun setLogLevel(level: Int)

    external fun takeError(): ByteArray?

    /** The fields of [Abilities] and then of [Sampling], in their order. */
    external fun describe(path: ByteArray): DoubleArray?

    external fun createEngine(
        path: ByteArray,
        cache: ByteArray,
        onGpu: Boolean,
        sees: Boolean,
        hears: Boolean,
        drafts: Boolean,
        context: Int,
        threads: Int,
    ): Long

    external fun deleteEngine(engine: Long)

    /** The fields of [Speed], for a continuation of the start of [text]. */
    external fun measure(engine: Long, text: ByteArray, promptTokens: Int, replyTokens: Int): DoubleArray?

    external fun createConversation(
        engine: Long,
        messages: ByteArray,
        dropsThoughts: Boolean,
        temperature: Float,
        topK: Int,
        topP: Float,
        seed: Int,
    ): Long

    external fun deleteConversation(conversation: Long)

    /** A zero leaves an option off. */
    external fun send(
        conversation: Long,
        message: ByteArray,
        repetitionPenalty: Float,
        noRepeatNgramSize: Int,
        maxTokens: Int,
        listener: ChunkListener,
    ): Boolean

    external fun cancel(conversation: Long)

    external fun countTokens(conversation: Long): Int

    external fun lastSpeed(conversation: Long): DoubleArray?
}

internal fun interface ChunkListener {
    /** [message] is a piece of the reply, as JSON. */
    fun onChunk(message: ByteArray?, error: ByteArray?, isLast: Boolean)
}
