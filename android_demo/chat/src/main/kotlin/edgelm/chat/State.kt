package edgelm.chat

import java.io.File

data class Clip(val file: File, val seconds: Double)

/** A user's message. The model gets the picture, the clip and the text in that order. */
data class Prompt(val text: String = "", val picture: File? = null, val clip: Clip? = null) {
    val files: List<File> get() = listOfNotNull(picture, clip?.file)
    val isEmpty: Boolean get() = text.isBlank() && files.isEmpty()
}

/** [LIMIT] is the bundle's own limit on a reply, and [FULL] the end of the context. */
enum class Ending { DONE, STOPPED, LIMIT, FULL }

/** [ending] is null while the reply streams. */
data class Turn(
    val prompt: Prompt,
    val reply: String = "",
    val thoughts: String = "",
    val ending: Ending? = null,
    val speed: Speed? = null,
)

enum class Task { COPYING, LOADING, ATTACHING, RECORDING, REPLYING, MEASURING, CLEARING }

/** All that the screen shows. */
data class State(
    val bundles: List<String> = emptyList(),
    val bundle: String? = null,
    val processor: Processor = Processor.CPU,
    val settings: Settings = Settings(),
    /** Null unless [bundle] is loaded. */
    val abilities: Abilities? = null,
    /** The newest first. The current one is among them once it has a turn. */
    val chats: List<SavedChat> = emptyList(),
    val chatId: Long? = null,
    val turns: List<Turn> = emptyList(),
    val tokens: Int = 0,
    val draft: Prompt = Prompt(),
    val task: Task? = null,
    val problem: String? = null,
    /** Why [bundle] was not loaded, until the user has answered with [Chat.loadAnyway] or [Chat.dismiss]. */
    val warning: String? = null,
    /** A benchmark's figures, until [Chat.dismiss]. */
    val report: String? = null,
) {
    val isIdle: Boolean get() = task == null
    val canSend: Boolean get() = isIdle && bundle != null && !draft.isEmpty
    val canMeasure: Boolean get() = isIdle && abilities != null
    val canStop: Boolean get() = task == Task.REPLYING || task == Task.RECORDING
    val canAttachPicture: Boolean get() = isIdle && abilities?.sees == true
    val canRecord: Boolean get() = isIdle && abilities?.hears == true
}
