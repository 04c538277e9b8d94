package edgelm.chat

import java.io.File
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertNotNull
import kotlin.test.assertNull

class ArchiveTest : ChatFixture() {
    private fun chatWith(bundle: String, text: String): State {
        succeed { add(bundle) }
        return chat.settle { say(text) }.copy(problem = null)
    }

    @Test
    fun `a chat, its settings and the draft outlast the app, and the chat goes on`() {
        succeed { add("text") }
        succeed { changeSettings(Settings(system = "Be brief.", context = 200)) }
        ask("My name is Zoë 🙂. $FRANCE")
        chat.edit("What is my name?")
        val before = chat.state
        assertEquals(before, restart())
        assertContains(succeed { send() }.turns.last().reply, "Zoë")
        assertEquals(listOf(2), restart().chats.map { it.turns.size })
    }

    @Test
    fun `an earlier chat opens with its bundle, until it is deleted`() {
        val first = chatWith("float", "First")
        val second = chatWith("limited", "🙂".repeat(41))
        assertEquals(listOf("🙂".repeat(40) + "…", "First"), second.chats.map { it.title })
        assertEquals(2, succeed { newChat() }.chats.size)
        assertEquals(first.copy(bundles = second.bundles, chats = second.chats), succeed { openChat(first.chatId!!) })
        assertEquals(emptyList(), succeed { deleteChat() }.turns)
        assertEquals(listOf(second.chatId), restart().chats.map { it.id })
    }

    @Test
    fun `a chat can be read after its bundle is deleted`() {
        val saved = chatWith("float", "First")
        succeed { deleteBundle() }
        assertEquals("The file of float is missing. Add it again.", problem { openChat(saved.chatId!!) })
        assertEquals(saved.turns, chat.state.turns)
    }

    @Test
    fun `a damaged file costs no other chat, and is left as it is with the photos`() {
        succeed { add("omni") }
        succeed { attachPicture { File(INPUTS, "house.jpg").copyTo(it, overwrite = true) } }
        val damaged = File(folder.root, "files/chats/${chat.settle { say("Look") }.chatId}.json")
        val kept = chatWith("float", "Second")
        assertEquals(kept.turns, restart { damaged.writeText(damaged.readText().take(70)) }.chats.single().turns)
        assertEquals(70 to 1, damaged.readText().length to stored("files/media").size)
        assertEquals(1, restart { File(folder.root, "files/place.json").writeText("{") }.chats.size)
    }

    @Test
    fun `a load that ended the app is not tried again unasked`() {
        val saved = chatWith("limited", "First")
        val place = File(folder.root, "files/place.json")
        var duringTheLoad = ""
        val watched = object : Runtime by runtime {
            override fun load(bundle: File, abilities: Abilities, processor: Processor, cache: File): Model {
                duringTheLoad = place.readText()
                return runtime.load(bundle, abilities, processor, cache)
            }
        }
        val state = restart {
            newChat(watched).close()
            place.writeText(duringTheLoad)
        }
        assertContains(assertNotNull(state.problem), "The app ended while limited was loading.")
        assertNull(state.abilities)
        assertEquals(saved.turns, state.turns)
        assertEquals(state.problem, restart().problem)
        assertEquals(2, succeed { say("Second") }.turns.size)
        assertNotNull(restart().abilities)
    }

    @Test
    fun `a message is the draft again if the app ends during its reply`() {
        succeed { add("limited") }
        val place = File(folder.root, "files/place.json")
        var duringTheReply = ""
        chat.onChange = { if (duringTheReply.isEmpty() && chat.state.turns.isNotEmpty()) duringTheReply = place.readText() }
        chat.settle { say("First") }
        assertEquals("First", restart { place.writeText(duringTheReply) }.draft.text)
    }

    @Test
    fun `a photo that is picked while its bundle loads is attached`() {
        chat.add("omni")
        chat.attachPicture { File(INPUTS, "house.jpg").copyTo(it, overwrite = true) }
        while (chat.state.draft.picture == null) Thread.sleep(5)
        assertNull(chat.settle().problem)
    }
}
