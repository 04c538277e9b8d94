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

const val FRANCE = "What is the capital of France?"
const val STORY = "Write a very long story about a dragon."

/** A chat on the real LiteRT-LM, in an empty folder, and a user who waits for it. */
abstract class ChatFixture {
    @get:Rule val folder = TemporaryFolder()

    @get:Rule val hang: Timeout = Timeout.seconds(180)

    val runtime = NativeRuntime()
    val chat by lazy { newChat(runtime) }

    @After
    fun closeEverything() {
        chat.close()
        assertEquals(0, runtime.open)
    }

    fun newChat(runtime: Runtime) = Chat(runtime, File(folder.root, "files"), File(folder.root, "caches"))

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
