package edgelm.chat

import java.util.Locale

val State.status: String
    get() = when (task) {
        Task.COPYING -> "Copying the bundle…"
        Task.LOADING -> "Loading on the $processor…"
        Task.ATTACHING -> "Reading the photo…"
        Task.RECORDING -> "Recording, for up to $MAX_CLIP_SECONDS seconds…"
        Task.REPLYING -> "Replying…"
        Task.CLEARING -> "Clearing…"
        null -> abilities?.let { "$tokens of ${it.context} tokens used" } ?: "Choose a bundle to start."
    }

/** Names what is attached, and is empty if nothing is. */
val Prompt.attachments: String
    get() = listOfNotNull(picture?.let { "Photo" }, clip?.let { "Recording, ${decimal(it.seconds)} s" }).joinToString(" · ")

/** The line under a reply. */
val Turn.footnote: String
    get() = listOfNotNull(
        "Stopped".takeIf { ending == Ending.STOPPED },
        "Cut short".takeIf { ending == Ending.FULL },
        speed?.let { "Read ${it.promptTokens} tokens at ${decimal(it.prefillRate)}/s" },
        speed?.let { "Wrote ${it.replyTokens} at ${decimal(it.decodeRate)}/s" },
    ).joinToString(" · ")

private fun decimal(value: Double): String = "%.1f".format(Locale.ROOT, value)
