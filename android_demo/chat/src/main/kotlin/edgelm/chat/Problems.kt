package edgelm.chat

/** A failure whose message is written for the user. */
class Problem(message: String) : Exception(message)

internal const val CHAT_IS_FULL = "The chat has filled the model's context. Start a new one."

internal fun memoryWarning(name: String, context: Int, needed: Long, free: Long): String =
    "$name needs about ${megabytes(needed)} with a context of $context tokens, and this device has ${megabytes(free)} free. " +
        "Android may end the app. A shorter context or a smaller bundle needs less."

/** Runs [block], and turns a failure into a [Problem] that says [summary] and then the cause's own words. */
internal inline fun <T> explained(summary: String, block: () -> T): T = try {
    block()
} catch (cause: Exception) {
    throw cause as? Problem ?: Problem(withDetail(summary, cause))
}

internal fun readable(cause: Throwable): String = when (cause) {
    is Problem -> cause.message.orEmpty()
    is OutOfMemoryError -> "There is not enough memory. Try a smaller bundle or photo."
    is LinkageError -> withDetail("LiteRT-LM does not run on this device.", cause)
    else -> withDetail("Something went wrong.", cause)
}

internal fun replyProblem(cause: Throwable): Problem {
    val detail = cause.message.orEmpty()
    val summary = when {
        OVERFLOW.containsMatchIn(detail) -> return Problem("The message does not fit the model's context. Shorten it, or start a new chat.")
        "decode image" in detail -> "The photo could not be read."
        else -> "The model could not reply."
    }
    return Problem(withDetail(summary, cause))
}

internal fun withDetail(summary: String, cause: Throwable): String {
    val lines = cause.message.orEmpty().lines().map { it.replace(NOISE, "").trim(' ', ':') }
    val detail = lines.lastOrNull { line -> line.any(Char::isLetter) } ?: return summary
    return "$summary (${detail.take(MAX_DETAIL)})"
}

private const val MAX_DETAIL = 200

private val OVERFLOW = Regex("ids are too long|max(imum)? number of tokens|exceeds? (the )?available state", RegexOption.IGNORE_CASE)

// LiteRT-LM puts status codes and a trace of source lines before the cause.
private val NOISE = Regex("""Status Code: \d+\. Message:|\b[A-Z_]{5,}:|\[[^\]]*:\d+]|└|=== Source Location Trace: ===|\S+\.(cc|h):\d+""")
