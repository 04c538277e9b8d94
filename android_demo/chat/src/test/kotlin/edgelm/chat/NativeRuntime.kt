package edgelm.chat

import com.google.gson.Gson
import com.google.gson.JsonParser
import com.sun.jna.Callback
import com.sun.jna.Library
import com.sun.jna.NativeLibrary
import com.sun.jna.Pointer
import java.io.File

/** What `android_demo/check` prepares: the bundles, a photo, and LiteRT-LM's library. */
val INPUTS = File(System.getProperty("inputs") ?: error("Run these tests with make test-android."))

/** The real LiteRT-LM. Its desktop library has no JNI entries, so this calls its C API as the app calls the Kotlin one. */
class NativeRuntime : Runtime {
    /** How many models and dialogues are open. */
    var open = 0
        private set

    override fun describe(bundle: File): Abilities = using("loaded_file", create("loaded_file_create", bundle.path)) {
        val (sees, hears) = listOf(VISION, AUDIO).map { kind -> call<Byte>("loaded_file_supports_input_modality", it, kind) > 0 }
        Abilities(sees, hears, call("loaded_file_max_context_tokens", it))
    }

    override fun load(bundle: File, abilities: Abilities, processor: Processor, cache: File): Model {
        val encoders = listOf(abilities.sees, abilities.hears).map { if (it) "cpu" else null }
        val settings = create("engine_settings_create", bundle.path, processor.name.lowercase(), encoders[0], encoders[1])
        return using("engine_settings", settings) {
            perform("engine_settings_enable_benchmark", it)
            perform("engine_settings_set_max_num_tokens", it, abilities.context)
            perform("engine_settings_set_cache_dir", it, cache.path)
            perform("engine_settings_set_num_threads", it, 2)
            NativeModel(create("engine_create", it))
        }
    }

    private abstract inner class Handle(private val kind: String, val handle: Pointer) : AutoCloseable {
        init {
            open++
        }

        override fun close() {
            perform("${kind}_delete", handle)
            open--
        }
    }

    private inner class NativeModel(engine: Pointer) :
        Handle("engine", engine),
        Model {
        override fun resume(history: List<Pair<Prompt, String>>): Dialogue =
            using("conversation_config", create("conversation_config_create")) {
                val messages = history.flatMap { (prompt, reply) -> listOf(message("user", prompt), message("assistant", Prompt(reply))) }
                perform("conversation_config_set_messages", it, Gson().toJson(messages))
                NativeDialogue(create("conversation_create", handle, it))
            }
    }

    private inner class NativeDialogue(conversation: Pointer) :
        Handle("conversation", conversation),
        Dialogue {
        // JNA frees a callback that nothing refers to.
        private val callbacks = mutableListOf<ChunkCallback>()

        override fun send(prompt: Prompt, repetitionPenalty: Float?, listener: (Event) -> Unit) {
            val callback = ChunkCallback { _, chunk -> events(chunk).forEach(listener) }.also(callbacks::add)
            val json = Gson().toJson(message("user", prompt))
            using("conversation_optional_args", create("conversation_optional_args_create")) { options ->
                repetitionPenalty?.let { setPenalty(options, it) }
                if (call<Int>("conversation_send_message_stream", handle, json, "{}", options, callback, null) != 0) fail()
            }
        }

        private fun setPenalty(options: Pointer, penalty: Float) =
            using("repetition_penalty_config", create("repetition_penalty_config_create")) {
                perform("repetition_penalty_config_set_repetition_penalty", it, penalty)
                perform("conversation_optional_args_set_repetition_penalty_config", options, it)
            }

        override fun cancel() = perform("conversation_cancel_process", handle)

        override fun tokens(): Int = call<Int>("conversation_get_token_count", handle).also { if (it < 0) fail() }

        override fun speed(): Speed = using("benchmark_info", create("conversation_get_benchmark_info", handle)) {
            val (prefill, decode) = listOf("prefill", "decode").map { phase ->
                val last = call<Int>("benchmark_info_get_num_${phase}_turns", it) - 1
                val count = call<Int>("benchmark_info_get_${phase}_token_count_at", it, last)
                count to call<Double>("benchmark_info_get_${phase}_tokens_per_sec_at", it, last)
            }
            Speed(prefill.first, prefill.second, decode.first, decode.second)
        }
    }
}

fun interface ChunkCallback : Callback {
    fun invoke(data: Pointer?, chunk: Pointer)
}

private const val VISION = 1
private const val AUDIO = 2
private const val SILENT = 1000

private val library = NativeLibrary.getInstance(File(INPUTS, "liblitert-lm.so").path, mapOf(Library.OPTION_STRING_ENCODING to "UTF-8"))
    .apply { getFunction("litert_lm_set_min_log_level").invokeVoid(arrayOf(SILENT)) }

private inline fun <reified T> call(name: String, vararg arguments: Any?): T =
    library.getFunction("litert_lm_$name").invoke(T::class.java, arguments) as T

private fun perform(name: String, vararg arguments: Any?) = library.getFunction("litert_lm_$name").invokeVoid(arguments)

private fun fail(): Nothing = throw RuntimeException(call<String?>("get_last_error_message"))

private fun create(name: String, vararg arguments: Any?): Pointer {
    perform("clear_last_error")
    return call<Pointer?>(name, *arguments) ?: fail()
}

private fun <T> using(kind: String, handle: Pointer, block: (Pointer) -> T): T = try {
    block(handle)
} finally {
    perform("${kind}_delete", handle)
}

private fun message(role: String, prompt: Prompt): Map<String, Any> {
    val parts = listOfNotNull(
        prompt.picture?.let { mapOf("type" to "image", "path" to it.path) },
        prompt.clip?.let { mapOf("type" to "audio", "path" to it.file.path) },
        mapOf("type" to "text", "text" to prompt.text),
    )
    return mapOf("role" to role, "content" to parts)
}

private fun events(chunk: Pointer): List<Event> {
    call<String?>("stream_chunk_get_error", chunk)?.let { return listOf(Event.Failed(RuntimeException(it))) }
    val piece = call<String?>("stream_chunk_get_text", chunk)?.ifEmpty { null }?.let { json ->
        val message = JsonParser.parseString(json).asJsonObject
        val text = message.getAsJsonArray("content")?.joinToString("") { it.asJsonObject["text"].asString }
        val thoughts = message.getAsJsonObject("channels")?.entrySet()?.joinToString("") { it.value.asString }
        Event.Piece(text.orEmpty(), thoughts.orEmpty())
    }
    return listOfNotNull(piece, Event.Done.takeIf { call<Byte>("stream_chunk_is_final", chunk) > 0 })
}
