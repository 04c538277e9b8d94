package edgelm.chat

import org.junit.Before
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertNotNull
import kotlin.test.assertNull
import kotlin.test.assertTrue

/** On SmolLM2-135M-Instruct, with a context of 256 tokens. */
class RepliesTest : ChatFixture() {
    @Before
    fun load() {
        assertEquals(Abilities(sees = false, hears = false, context = 256), succeed { add("text") }.abilities)
    }

    @Test
    fun `a reply streams, and comes with its speed`() {
        val seen = mutableSetOf<String>()
        chat.onChange = { synchronized(seen) { chat.state.turns.forEach { seen += it.reply } } }
        val turn = ask(FRANCE)
        assertEquals("The capital of France is Paris." to Ending.DONE, turn.reply to turn.ending)
        synchronized(seen) { assertContains(seen, "The capital of") }
        val speed = assertNotNull(turn.speed)
        assertTrue(speed.prefillRate > 0 && speed.decodeRate > 0)
        assertEquals("${speed.promptTokens + speed.replyTokens} of 256 tokens used", chat.state.status)
        assertEquals(Prompt(), chat.state.draft)
    }

    @Test
    fun `a second turn builds on the first, and a new chat does not`() {
        val first = ask(FRANCE)
        val second = ask("And of Italy?")
        assertContains(second.reply, "capital of Italy is Rome")
        assertTrue(second.speed!!.promptTokens < first.speed!!.promptTokens, "only the new message is read")
        assertEquals(emptyList(), succeed { newChat() }.turns)
        assertEquals(first.speed.promptTokens, ask(FRANCE).speed!!.promptTokens)
    }

    @Test
    fun `a message after a cancel is answered from the whole chat`() {
        ask(FRANCE)
        stopWhen { "upon a time" in it.turns.last().reply }
        val stopped = ask(STORY)
        assertEquals("Once upon a time" to Ending.STOPPED, stopped.reply to stopped.ending)
        assertTrue(chat.state.tokens < 200, "the model did not write on unseen")
        val used = chat.state.tokens
        val next = ask("Which city is the capital of the country that I asked about?")
        assertContains(next.reply, "Paris")
        assertTrue(next.speed!!.promptTokens > used, "the history is read again")
    }

    @Test
    fun `a message that is stopped before its first word is the draft again`() {
        stopWhen { it.turns.isNotEmpty() }
        val state = succeed { say(FRANCE) }
        assertEquals(emptyList<Turn>() to Prompt(FRANCE), state.turns to state.draft)
        assertContains(succeed { send() }.turns.single().reply, "Paris")
    }

    @Test
    fun `a message that does not fit is the draft again, and the chat goes on`() {
        ask(FRANCE)
        for (words in listOf(400, 220)) { // more than the whole context, and more than is left of it
            val long = "word ".repeat(words).trim()
            assertContains(problem { say(long) }, "does not fit")
            assertEquals(1 to long, chat.state.turns.size to chat.state.draft.text)
        }
        assertContains(ask("And of Italy?").reply, "capital of Italy is Rome")
    }

    @Test
    fun `a full chat says so until a new one starts`() {
        ask(FRANCE)
        assertEquals(CHAT_IS_FULL, problem { say(STORY) })
        assertEquals(Ending.FULL to 256, chat.state.turns.last().ending to chat.state.tokens)
        assertEquals(CHAT_IS_FULL, problem { say(FRANCE) })
        succeed { newChat() }
        assertContains(succeed { send() }.turns.single().reply, "Paris")
    }

    @Test
    fun `a full chat goes on in a longer context`() {
        succeed { changeSettings(Settings(context = 128)) }
        assertEquals(CHAT_IS_FULL, problem { say(STORY) })
        succeed { changeSettings(Settings()) }
        assertEquals(2, chat.settle { say(FRANCE) }.turns.size)
    }

    @Test
    fun `a screen that is replaced during a reply finds all of it, and the draft`() {
        var seen: State? = null
        chat.onChange = {
            if (chat.state.turns.any { it.reply.isNotEmpty() }) {
                chat.onChange = { synchronized(this) { seen = chat.state } }
                chat.edit("And of Italy?")
            }
        }
        ask(FRANCE)
        val state = synchronized(this) { assertNotNull(seen) }
        assertEquals("The capital of France is Paris." to "And of Italy?", state.turns.single().reply to state.draft.text)
    }

    @Test
    fun `nothing else starts during a reply, and closing ends it`() {
        chat.say(STORY)
        while (chat.state.turns.none { it.reply.isNotEmpty() }) Thread.sleep(5)
        assertTrue(chat.state.canStop)
        chat.deleteBundle()
        chat.say(FRANCE)
        assertFalse(chat.state.canSend)
        chat.close()
        assertEquals(Ending.STOPPED, chat.state.turns.single().ending)
        assertEquals(listOf("text.litertlm"), stored("files/bundles"))
    }

    @Test
    fun `blank text is not sent, and media are refused`() {
        assertEquals(emptyList(), succeed { say(" \n") }.turns)
        assertFalse(chat.state.run { canSend || canAttachPicture || canRecord })
        assertContains(problem { attachPicture { error("not called") } }, "takes photos")
        assertContains(problem { record { error("not called") } }, "takes recordings")
        chat.report(null)
        assertNull(chat.state.problem)
    }
}
