package edgelm.chat

import org.junit.After
import org.junit.Rule
import org.junit.rules.TemporaryFolder
import org.junit.rules.Timeout
import java.io.File
import kotlin.math.sin
import kotlin.test.assertEquals
import kotlin.test.assertNotNull
import kotlin.test.assertNull

/** What `android_demo/tools/check` prepares: the bundles, a photo, and the native libraries. */
val INPUTS = File(System.getProperty("inputs") ?: error("Run these tests with make test-android."))

const val FRANCE = "What is the capital of France?"
const val STORY = "Write a very long story about a dragon."

/** A chat on the real LiteRT-LM, in an empty folder, and a user who waits for it. */
abstract class ChatFixture {
    @get:Rule val folder = TemporaryFolder()

    @get:Rule val hang: Timeout = Timeout.seconds(180)

    val runtime = CountingRuntime()
    var freeMemory = Long.MAX_VALUE
    private val device = object : Device {
        override val description = "A desktop"

        override fun freeMemory() = freeMemory
    }
    private var running: Chat? = null
    val chat: Chat get() = running ?: newChat(runtime).also { running = it }

    /** Ends the app, and starts it again on the same files. */
    fun restart(meanwhile: () -> Unit = {}): State {
        running?.close()
        running = null
        meanwhile()
        return chat.state
    }

    @After
    fun closeEverything() {
        chat.close()
        assertEquals(0, runtime.open)
    }

    fun newChat(runtime: Runtime) = Chat(runtime, device, File(folder.root, "files"), File(folder.root, "caches")).apply { settle() }

    fun stored(path: String): List<String> = File(folder.root, path).list().orEmpty().sorted()

    fun Chat.settle(action: Chat.() -> Unit = {}): State {
        action()
        while (!state.isIdle) Thread.sleep(5)
        return state
    }

    fun succeed(action: Chat.() -> Unit): State = chat.settle(action).also { assertNull(it.problem) }

    fun problem(action: Chat.() -> Unit): String = assertNotNull(chat.settle(action).problem)

    fun Chat.add(name: String) = addBundle("$name.litertlm") { File(INPUTS, "$name.litertlm").inputStream() }

    fun Chat.say(text: String) {
        edit(text)
        send()
    }

    fun ask(text: String): Turn = succeed { say(text) }.turns.last()

    /** Presses Stop as soon as the state is as [condition] wants it. */
    fun stopWhen(condition: (State) -> Boolean) {
        chat.onChange = {
            if (condition(chat.state)) {
                chat.onChange = null
                chat.stop()
            }
        }
    }
}

/** The app's own adapter, with a count of the models and dialogues that are open. */
class CountingRuntime : Runtime by LiteRtLm {
    var open = 0
        private set

    init {
        Bridge.setLogLevel(SILENT)
    }

    override fun load(bundle: File, abilities: Abilities, processor: Processor, cache: File): Model {
        val model = LiteRtLm.load(bundle, abilities, processor, cache).also { open++ }
        return object : Model by model {
            override fun resume(system: String, history: List<Pair<Prompt, String>>, sampling: Sampling, seed: Int): Dialogue {
                val dialogue = model.resume(system, history, sampling, seed).also { open++ }
                return object : Dialogue by dialogue {
                    override fun close() = dialogue.close().also { open-- }
                }
            }

            override fun close() = model.close().also { open-- }
        }
    }
}

private const val SILENT = 1000

fun tone(index: Int): Short = (8000 * sin(index / 5.0)).toInt().toShort()

/** Gives a tone in pieces of an odd size, and calls [atEnd] once it has given [samples]. */
class Tone(private val samples: Int, private val atEnd: () -> Unit) : Microphone {
    private var given = 0
    var isClosed = false
        private set

    override fun read(buffer: ShortArray): Int {
        val count = minOf(777, samples - given)
        repeat(count) { buffer[it] = tone(given++) }
        if (given == samples) atEnd()
        return count
    }

    override fun close() {
        isClosed = true
    }
}
