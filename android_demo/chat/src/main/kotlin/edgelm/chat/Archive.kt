package edgelm.chat

import com.google.gson.GsonBuilder
import com.google.gson.JsonDeserializer
import com.google.gson.JsonPrimitive
import com.google.gson.JsonSerializer
import java.io.File
import java.io.FileOutputStream
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE

/** A chat as it is kept. [id] is the time at which it began, in milliseconds. */
data class SavedChat(val id: Long = 0, val bundle: String = "", val turns: List<Turn> = emptyList(), val tokens: Int = 0)

/** Where the user left the app. */
internal data class Place(
    val bundle: String? = null,
    val chat: Long? = null,
    val processor: Processor = Processor.CPU,
    val settings: Settings = Settings(),
    val draft: Prompt = Prompt(),
    /** Still true at the next start if the load ended the process. */
    val isLoading: Boolean = false,
)

/** What outlasts the process, as JSON files. Each is replaced whole, and one that cannot be read is left alone. */
internal class Archive(files: File) {
    private val chats = File(files, "chats").apply { mkdirs() }
    private val media = File(files, "media").apply { mkdirs() }
    private val place = File(files, "place.json")
    private val gson = GsonBuilder()
        .registerTypeAdapter(File::class.java, JsonSerializer<File> { file, _, _ -> JsonPrimitive(file.name) })
        .registerTypeAdapter(File::class.java, JsonDeserializer { name, _, _ -> File(media, name.asString) })
        .serializeSpecialFloatingPointValues()
        .create()

    /** The newest first. */
    fun readChats(): List<SavedChat> = chatFiles().mapNotNull { read(it, SavedChat::class.java) }.sortedByDescending { it.id }

    fun write(chat: SavedChat) = write(chatFile(chat.id), chat)

    fun delete(id: Long) {
        chatFile(id).delete()
    }

    fun readPlace(): Place = read(place, Place::class.java) ?: Place()

    fun write(value: Place) = write(place, value)

    fun mediaFile(suffix: String): File = File.createTempFile("attached", suffix, media)

    /** A chat that could not be read may name any file, so nothing is deleted while there is one. */
    fun deleteUnusedMedia(known: List<SavedChat>, draft: Prompt) {
        if (chatFiles().size > known.size) return
        val prompts = known.flatMap { chat -> chat.turns.map { it.prompt } } + draft
        val used = prompts.flatMap { it.files }.toSet()
        media.listFiles().orEmpty().filter { it !in used }.forEach { it.delete() }
    }

    private fun chatFile(id: Long) = File(chats, "$id.json")

    private fun chatFiles(): List<File> = chats.listFiles().orEmpty().filter { it.extension == "json" }

    private fun <T> read(file: File, type: Class<T>): T? = runCatching { gson.fromJson(file.readText(), type) }.getOrNull()

    private fun write(file: File, value: Any) {
        val partial = File("$file.partial")
        try {
            FileOutputStream(partial).use {
                it.write(gson.toJson(value).toByteArray())
                it.fd.sync()
            }
            Files.move(partial.toPath(), file.toPath(), ATOMIC_MOVE)
        } finally {
            partial.delete()
        }
    }
}
