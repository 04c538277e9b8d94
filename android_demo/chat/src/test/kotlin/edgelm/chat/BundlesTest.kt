package edgelm.chat

import java.io.File
import java.io.FileNotFoundException
import java.io.IOException
import java.io.InputStream
import java.io.SequenceInputStream
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertFalse
import kotlin.test.assertNotEquals
import kotlin.test.assertNotNull
import kotlin.test.assertNull
import kotlin.test.assertTrue

class BundlesTest : ChatFixture() {
    private val omni = File(INPUTS, "omni.litertlm").readBytes()
    private val storedOmni get() = File(folder.root, "files/bundles/omni.litertlm")

    @Test
    fun `bundles are there after a restart, until they are deleted`() {
        assertEquals("Choose a bundle first.", problem { say(FRANCE) })
        succeed { add("omni") }
        succeed { add("dynamic") }
        File(folder.root, "files/bundles/partial").writeText("of a copy that was killed")
        assertEquals(listOf("dynamic", "omni"), restart().bundles)
        assertTrue(succeed { chooseBundle("omni") }.canRecord)
        assertEquals(State(listOf("dynamic"), draft = Prompt(FRANCE)), succeed { deleteBundle() })
        assertEquals(listOf("dynamic.litertlm"), stored("files/bundles"))
        assertEquals(listOf("dynamic.litertlm"), stored("caches/bundles"))
    }

    @Test
    fun `a bad file is refused, and changes nothing`() {
        val before = succeed { add("omni") }
        val breaking = object : InputStream() {
            override fun read(): Int = throw IOException("The cable was pulled")
        }
        val sources = listOf<Pair<String, () -> InputStream>>(
            "is not a .litertlm bundle" to { File(INPUTS, "house.jpg").inputStream() },
            "is not a .litertlm bundle" to { InputStream.nullInputStream() },
            "is damaged or incomplete" to { omni.inputStream(0, 20) },
            "is damaged or incomplete" to { omni.inputStream(0, omni.size / 2) },
            "could not be copied. (No such file)" to { throw FileNotFoundException("No such file") },
            "could not be copied. (The cable was pulled)" to { SequenceInputStream(omni.inputStream(0, 999), breaking) },
        )
        for ((expected, open) in sources) {
            assertContains(problem { addBundle("omni.litertlm", open) }, "omni.litertlm $expected")
            assertEquals(before, chat.state.copy(problem = null))
            assertEquals(listOf("omni.litertlm"), stored("files/bundles"))
            assertContentEquals(omni, storedOmni.readBytes())
        }
    }

    @Test
    fun `a stored bundle that is damaged or missing is reported`() {
        succeed { add("omni") }
        succeed { add("dynamic") }
        storedOmni.writeBytes(omni.copyOf(omni.size / 2))
        assertContains(problem { chooseBundle("omni") }, "omni is damaged or incomplete")
        storedOmni.delete()
        assertEquals("The file of omni is missing. Add it again.", problem { chooseBundle("omni") })
        assertEquals(listOf("dynamic") to null, chat.state.bundles to chat.state.abilities)
        assertNotNull(succeed { add("omni") }.abilities)
    }

    @Test
    fun `a bundle that replaces another does not get its cache`() {
        succeed { add("omni") }
        val stale = File(folder.root, "caches/bundles/omni.litertlm/stale").apply { writeText("old weights") }
        val state = succeed { addBundle("../omni.litertlm") { File(INPUTS, "dynamic.litertlm").inputStream() } }
        assertEquals(listOf("omni"), state.bundles)
        assertFalse(state.canRecord || stale.exists())
    }

    @Test
    fun `a speech recogniser is refused`() {
        assertEquals("whisper is not a model that LiteRT-LM can chat with.", problem { add("whisper") })
        assertEquals(0, runtime.open)
    }

    @Test
    fun `the model's own repetition penalty is passed`() {
        assertEquals(ReplyOptions(repetitionPenalty = 9.5f), readFacts(File(INPUTS, "penalised.litertlm")).options)
        assertEquals(ReplyOptions(), readFacts(File(INPUTS, "exported.litertlm")).options)
        val (plain, penalised) = listOf("float", "penalised").map { name ->
            succeed { add(name) }
            stopWhen { state -> state.turns.any { it.reply.length > 200 } }
            chat.settle { say("Hello") }.turns.single().reply
        }
        assertEquals(plain.first(), penalised.first())
        assertNotEquals(plain, penalised)
    }

    @Test
    fun `a reply ends at the model's own limit, and the chat is then read again`() {
        assertEquals(ReplyOptions(noRepeatNgramSize = 1, maxTokens = 60), readFacts(File(INPUTS, "limited.litertlm")).options)
        succeed { add("limited") }
        val first = ask("Hello")
        assertEquals(Ending.LIMIT to 60, first.ending to first.speed!!.replyTokens)
        assertTrue(ask("Again").speed!!.promptTokens > first.speed.promptTokens + 30)
        succeed { add("float") }
        assertFalse(chat.settle { say("Hello") }.turns.single().reply.startsWith(first.reply), "without the ban, it repeats a token")
    }

    @Test
    fun `a thinking mode is found`() {
        assertEquals(listOf(true, false), listOf("thinking", "float").map { succeed { add(it) }.abilities?.thinks })
    }

    @Test
    fun `a drafter changes no reply`() {
        val abilities = LiteRtLm.describe(File(INPUTS, "drafting.litertlm"))
        assertTrue(abilities.drafts)
        val withoutDrafts = object : Runtime by runtime {
            override fun describe(bundle: File) = abilities.copy(drafts = false)
        }
        val (drafted, plain) = listOf(runtime, withoutDrafts).map { runtime ->
            newChat(runtime).use { chat ->
                chat.settle { add("drafting") }
                chat.settle { say("Hello") }.turns.single().reply.take(60)
            }
        }
        assertEquals(plain, drafted)
    }

    @Test
    fun `a bundle that the GPU refuses goes on with its chat on the CPU`() {
        succeed { add("dynamic") }
        stopWhen { state -> state.turns.any { it.reply.isNotBlank() } }
        val first = ask("Hello")
        assertContains(problem { chooseProcessor(Processor.GPU) }, "dynamic did not load on the GPU. Try the CPU.")
        assertNull(chat.state.abilities)
        assertEquals(listOf(first), succeed { chooseProcessor(Processor.CPU) }.turns)
        assertEquals(2, chat.settle { say("Again") }.turns.size)
    }

    @Test
    fun `the GPU begins its reply as the CPU does`() {
        succeed { add("float") }
        val (cpu, gpu) = Processor.entries.map { processor ->
            succeed { newChat() }
            assertEquals(processor, succeed { chooseProcessor(processor) }.processor)
            stopWhen { state -> state.turns.any { it.reply.length > 20 } }
            ask("Hello").reply
        }
        assertTrue(gpu.length > 20)
        assertEquals(cpu.take(2), gpu.take(2)) // from the third token on, LiteRT-LM's WebGPU backend has a data race
    }

    @Test
    fun `a device without LiteRT-LM's library is told so`() {
        val absent = object : Runtime by runtime {
            override fun describe(bundle: File): Abilities = throw UnsatisfiedLinkError("No litertlm_jni")
        }
        newChat(absent).use { assertEquals("LiteRT-LM does not run on this device. (No litertlm_jni)", it.settle { add("omni") }.problem) }
    }
}
