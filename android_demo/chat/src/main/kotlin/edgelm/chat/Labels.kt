package edgelm.chat

import java.util.Locale

val State.status: String
    get() = when (task) {
        Task.COPYING -> "Copying the bundle…"
        Task.LOADING -> "Loading on the $processor…"
        Task.ATTACHING -> "Reading the photo…"
        Task.RECORDING -> "Recording, for up to $MAX_CLIP_SECONDS seconds…"
        Task.REPLYING -> "Replying…"
        Task.MEASURING -> "Measuring. This can take a few minutes…"
        Task.CLEARING -> "Clearing…"
        null if bundle == null -> "Choose a bundle to start."
        null -> abilities?.let { "$tokens of ${it.context} tokens used" } ?: "$bundle is not loaded."
    }

/** Names what is attached, and is empty if nothing is. */
val Prompt.attachments: String
    get() = listOfNotNull(picture?.let { "Photo" }, clip?.let { "Recording, ${decimal(it.seconds)} s" }).joinToString(" · ")

/** The line under a reply. */
val Turn.footnote: String
    get() = listOfNotNull(
        "Stopped".takeIf { ending == Ending.STOPPED },
        "Cut short".takeIf { ending == Ending.FULL || ending == Ending.LIMIT },
        speed?.let { "Read ${it.promptTokens} tokens at ${decimal(it.prefillRate)}/s" },
        speed?.let { "Wrote ${it.replyTokens} at ${decimal(it.decodeRate)}/s" },
    ).joinToString(" · ")

/** The start of its first message. */
val SavedChat.title: String
    get() {
        val first = turns.firstOrNull()?.prompt ?: Prompt()
        val text = first.text.lineSequence().first().ifBlank { first.attachments }
        val end = text.offsetByCodePoints(0, minOf(TITLE_LENGTH, text.codePointCount(0, text.length)))
        return if (end < text.length) text.take(end) + "…" else text
    }

internal fun decimal(value: Double, places: Int = 1): String = "%.${places}f".format(Locale.ROOT, value)

internal fun megabytes(bytes: Long): String = "%,d MB".format(Locale.ROOT, (bytes + 500_000) / 1_000_000)

private const val TITLE_LENGTH = 40
