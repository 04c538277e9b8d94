package edgelm.chat

import java.io.File
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertNotNull
import kotlin.test.assertNull
import kotlin.test.assertTrue

class SettingsTest : ChatFixture() {
    /** How many different first replies three new chats give. */
    private fun differentReplies(): Int = List(3) {
        succeed { newChat() }
        chat.settle { say("Hello") }.turns.single().reply
    }.toSet().size

    @Test
    fun `each new chat samples anew, as the bundle or the user says`() {
        assertEquals(Sampling(1.5f, 40, 0.75f), succeed { add("sampling") }.abilities?.sampling)
        assertEquals(3, differentReplies())
        succeed { changeSettings(Settings(temperature = 0f)) }
        assertEquals(1, differentReplies())
        succeed { changeSettings(Settings(topK = 1)) }
        assertEquals(1, differentReplies())
        succeed { changeSettings(Settings()) }
        assertEquals(Sampling.GREEDY, succeed { add("float") }.abilities?.sampling)
        assertEquals(1, differentReplies())
        succeed { changeSettings(Settings(temperature = 1.5f)) }
        assertEquals(3, differentReplies())
    }

    @Test
    fun `a system message reaches the model, also in a chat that has begun`() {
        succeed { add("text") }
        ask(FRANCE)
        succeed { changeSettings(Settings(system = "You are an assistant. Your name is Renée.")) }
        assertContains(ask("What is your name?").reply, "Renée")
    }

    @Test
    fun `the context is the user's, up to the bundle's`() {
        succeed { add("float") }
        assertEquals(128, succeed { changeSettings(Settings(context = 128)) }.abilities?.context)
        assertEquals(128, chat.settle { say("Hello") }.tokens)
        assertEquals(256, succeed { changeSettings(Settings(context = 9999)) }.abilities?.context)
        assertEquals(4096 to 4096, Settings().context(most = 0) to Settings().context(most = 32768))
        assertEquals(8192, Settings(context = 8192).context(most = 32768))
    }

    @Test
    fun `a form is read as people type it, or names its mistake`() {
        val settings = SettingsForm(" Be brief.\n", "0,7", " 40", ".9", "2048").parse()
        assertEquals(Settings("Be brief.", 0.7f, 40, 0.9f, 2048), settings)
        assertEquals(settings to Settings(), settings.form.parse() to Settings().form.parse())
        val mistakes = mapOf(
            SettingsForm(temperature = "-1") to "Temperature",
            SettingsForm(temperature = "NaN") to "Temperature",
            SettingsForm(topK = "0") to "Top-k",
            SettingsForm(topP = "90") to "Top-p",
            SettingsForm(context = "99999999999") to "Context",
        )
        for ((form, field) in mistakes) assertContains(assertFailsWith<Problem> { form.parse() }.message!!, field)
    }

    @Test
    fun `a bundle that is too large is loaded only when the user says so, or shortens the context`() {
        val memory = readFacts(File(INPUTS, "text.litertlm")).memory
        assertEquals(30L * 2 * 3 * 64 * Float.SIZE_BYTES, memory.perToken) // layers, keys and values, heads, head size
        freeMemory = memory.at(200)
        val warned = succeed { add("text") }
        assertContains(assertNotNull(warned.warning), Regex("text needs about 55\\d MB with a context of 256 tokens"))
        assertEquals(0, runtime.open)
        assertEquals(Prompt(FRANCE), succeed { say(FRANCE) }.draft)
        assertNull(succeed { changeSettings(Settings(context = 200)) }.warning)
        assertNotNull(succeed { changeSettings(Settings()) }.warning)
        assertNull(succeed { loadAnyway() }.warning)
        assertContains(succeed { send() }.turns.single().reply, "Paris")
    }

    @Test
    fun `the memory of another converter's bundle is estimated too`() {
        val (ours, theirs) = listOf("float", "exported").map { readFacts(File(INPUTS, "$it.litertlm")).memory.perToken }
        assertTrue(ours > 0)
        assertEquals(ours, theirs)
    }

    @Test
    fun `a benchmark gives a report, and the chat goes on after it`() {
        assertEquals("Load a bundle first.", problem { benchmark() })
        succeed { add("text") }
        ask(FRANCE)
        val report = assertNotNull(succeed { benchmark() }.report)
        val lines = listOf(
            "- Device: A desktop",
            "- Bundle: text, 1\\d\\d MB",
            "- Backend: CPU, with \\d CPU threads and a context of 256 tokens",
            "- Load, with a warm weight cache: \\d+\\.\\d\\d s",
            "- The app's resident memory after the run: [\\d,]{3,} MB",
            "\\| 128 \\| [1-9][\\d.]+ \\| 64 \\| [1-9][\\d.]+ \\|",
        )
        for (line in lines) assertContains(report, Regex(line))
        assertContains(ask("And of Italy?").reply, "Rome")
        assertNull(succeed { dismiss() }.report)
    }
}
