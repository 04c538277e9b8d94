package edgelm.chat

import java.io.File

/** What a chat needs of LiteRT-LM. The app calls its Kotlin API, and the tests its C API. Failures are thrown. */
interface Runtime {
    fun describe(bundle: File): Abilities

    /** Runs the decoder on [processor], and the encoders that [abilities] names on the CPU. */
    fun load(bundle: File, abilities: Abilities, processor: Processor, cache: File): Model
}

interface Model : AutoCloseable {
    /** A dialogue in which [history] has been said. A model holds one dialogue at a time. */
    fun resume(history: List<Pair<Prompt, String>>): Dialogue
}

interface Dialogue : AutoCloseable {
    /** Starts a reply. [listener] is called on any thread, and last with [Event.Done] or [Event.Failed]. */
    fun send(prompt: Prompt, repetitionPenalty: Float?, listener: (Event) -> Unit)

    fun cancel()

    /** How much of the context is in use. */
    fun tokens(): Int

    /** The speed of the last reply. */
    fun speed(): Speed
}

sealed interface Event {
    data class Piece(val text: String, val thoughts: String) : Event

    data object Done : Event

    /** A reply that was cancelled also ends so. */
    data class Failed(val cause: Throwable) : Event
}

enum class Processor { CPU, GPU }

/** [context] is in tokens, and 0 if the bundle does not say. */
data class Abilities(val sees: Boolean, val hears: Boolean, val context: Int)

/** The rates are in tokens a second. */
data class Speed(val promptTokens: Int, val prefillRate: Double, val replyTokens: Int, val decodeRate: Double)
