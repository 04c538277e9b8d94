package edgelm.chat

import java.util.concurrent.LinkedBlockingQueue
import java.util.concurrent.TimeUnit.MILLISECONDS

/** A loaded model and its place in the chat. One thread makes every call, so a cancel cannot race a close. */
internal class Speaker(private val model: Model, private val context: Int, private val settings: Settings) : AutoCloseable {
    private var dialogue: Dialogue? = null

    /** How much of the context the last reply left in use. */
    var tokens = 0
        private set

    /** The dialogue that has heard [turns]: the current one, or else one that is told them again. */
    fun prepare(turns: List<Turn>): Dialogue = dialogue ?: model.resume(turns.map { it.prompt to it.reply.trim() }).also { dialogue = it }

    /** Answers [prompt], which follows [turns], and passes the growing turn to [show]. */
    fun reply(turns: List<Turn>, prompt: Prompt, isStopped: () -> Boolean, show: (Turn) -> Unit): Turn {
        var ending: Ending? = null
        try {
            val dialogue = prepare(turns)
            val before = dialogue.tokens()
            val turn = stream(dialogue, prompt, isStopped, show)
            tokens = dialogue.tokens()
            // With no room left, LiteRT-LM reports success and reads nothing.
            ending = turn.ending ?: if (tokens >= context || tokens == before) Ending.FULL else Ending.DONE
            return turn.copy(ending = ending, speed = if (ending == Ending.STOPPED) null else dialogue.speed())
        } catch (cause: Exception) {
            ending = null
            throw replyProblem(cause)
        } finally {
            // After a cancel or an error, LiteRT-LM fails every later message of that dialogue.
            if (ending != Ending.DONE) forget()
        }
    }

    fun forget() {
        dialogue.also { dialogue = null }?.close()
    }

    override fun close() = model.use { forget() }

    private fun stream(dialogue: Dialogue, prompt: Prompt, isStopped: () -> Boolean, show: (Turn) -> Unit): Turn {
        val events = LinkedBlockingQueue<Event>()
        var turn = Turn(prompt)
        dialogue.send(prompt, settings.repetitionPenalty, events::put)
        while (true) {
            if (isStopped()) {
                turn = turn.copy(ending = Ending.STOPPED)
                dialogue.cancel() // until the reply ends, since a cancel reaches only work that has been queued
            }
            when (val event = events.poll(STOP_CHECK_MILLISECONDS, MILLISECONDS) ?: continue) {
                is Event.Piece -> if (turn.ending == null) {
                    turn = turn.copy(reply = turn.reply + event.text, thoughts = turn.thoughts + event.thoughts).also(show)
                }

                is Event.Failed -> return if (turn.ending == null) throw event.cause else turn

                Event.Done -> return turn
            }
        }
    }
}

private const val STOP_CHECK_MILLISECONDS = 50L
