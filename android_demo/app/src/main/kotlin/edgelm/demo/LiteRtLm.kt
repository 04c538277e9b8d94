package edgelm.demo

import com.google.ai.edge.litertlm.Backend
import com.google.ai.edge.litertlm.Content
import com.google.ai.edge.litertlm.Contents
import com.google.ai.edge.litertlm.Conversation
import com.google.ai.edge.litertlm.ConversationConfig
import com.google.ai.edge.litertlm.Engine
import com.google.ai.edge.litertlm.EngineConfig
import com.google.ai.edge.litertlm.ExperimentalApi
import com.google.ai.edge.litertlm.ExperimentalFlags
import com.google.ai.edge.litertlm.Message
import com.google.ai.edge.litertlm.MessageCallback
import com.google.ai.edge.litertlm.ModelInfo
import com.google.ai.edge.litertlm.RepetitionPenaltyConfig
import edgelm.chat.Abilities
import edgelm.chat.Dialogue
import edgelm.chat.Event
import edgelm.chat.Model
import edgelm.chat.Processor
import edgelm.chat.Prompt
import edgelm.chat.Runtime
import edgelm.chat.Speed
import java.io.File

/** LiteRT-LM's Kotlin API. The tests' `NativeRuntime` takes the same steps through the C API. */
object LiteRtLm : Runtime {
    override fun describe(bundle: File): Abilities = ModelInfo.from(bundle.absolutePath).use {
        val inputs = it.inputModalities()
        Abilities(sees = inputs.vision, hears = inputs.audio, context = it.maxContextTokens())
    }

    @OptIn(ExperimentalApi::class)
    override fun load(bundle: File, abilities: Abilities, processor: Processor, cache: File): Model {
        ExperimentalFlags.enableBenchmark = true // counts and times the tokens
        val config = EngineConfig(
            modelPath = bundle.absolutePath,
            backend = if (processor == Processor.GPU) Backend.GPU() else Backend.CPU(),
            visionBackend = if (abilities.sees) Backend.CPU() else null,
            audioBackend = if (abilities.hears) Backend.CPU() else null,
            maxNumTokens = abilities.context,
            cacheDir = cache.absolutePath,
        )
        return EngineModel(Engine(config).apply { initialize() })
    }
}

private class EngineModel(private val engine: Engine) : Model {
    override fun resume(history: List<Pair<Prompt, String>>): Dialogue {
        val messages = history.flatMap { (prompt, reply) -> listOf(message(prompt), Message.model(reply)) }
        return ConversationDialogue(engine.createConversation(ConversationConfig(initialMessages = messages)))
    }

    override fun close() = engine.close()
}

private class ConversationDialogue(private val conversation: Conversation) : Dialogue {
    override fun send(prompt: Prompt, repetitionPenalty: Float?, listener: (Event) -> Unit) {
        val callback = object : MessageCallback {
            override fun onMessage(message: Message) = listener(Event.Piece(message.toString(), message.channels.values.joinToString("")))

            override fun onDone() = listener(Event.Done)

            override fun onError(throwable: Throwable) = listener(Event.Failed(throwable))
        }
        val penalty = repetitionPenalty?.let { RepetitionPenaltyConfig(repetitionPenalty = it) }
        conversation.sendMessageAsync(message(prompt), callback, repetitionPenaltyConfig = penalty)
    }

    override fun cancel() = conversation.cancelProcess()

    override fun tokens(): Int = conversation.getTokenCount()

    @OptIn(ExperimentalApi::class)
    override fun speed(): Speed = conversation.getBenchmarkInfo().run {
        Speed(lastPrefillTokenCount, lastPrefillTokensPerSecond, lastDecodeTokenCount, lastDecodeTokensPerSecond)
    }

    override fun close() = conversation.close()
}

private fun message(prompt: Prompt): Message {
    val parts = listOfNotNull(
        prompt.picture?.let { Content.ImageFile(it.absolutePath) },
        prompt.clip?.let { Content.AudioFile(it.file.absolutePath) },
        Content.Text(prompt.text),
    )
    return Message.user(Contents.of(parts))
}
