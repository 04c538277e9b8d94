package edgelm.chat

import java.io.File

/** The phone that the app runs on. */
interface Device {
    /** Its maker, model, processor and system, in one line. */
    val description: String

    /** How many bytes a bundle could take now. */
    fun freeMemory(): Long
}

/** Measures a model that has just been loaded. The report is Markdown, to paste into an issue. */
internal fun benchmarkReport(speaker: Speaker, state: State, bundle: File, device: Device, loadSeconds: Double): String {
    val context = checkNotNull(state.abilities).context
    val replyTokens = minOf(REPLY_TOKENS, context / 4)
    val lengths = PROMPT_LENGTHS.filter { it + 2 * replyTokens <= context }.ifEmpty { listOf(context / 2) }
    speaker.measure(minOf(WARM_UP_TOKENS, lengths.first()), 2) // the first call also reads the weights
    val rows = lengths.map { speaker.measure(it, replyTokens) }.map {
        "| ${it.promptTokens} | ${decimal(it.prefillRate)} | ${it.replyTokens} | ${decimal(it.decodeRate)} |"
    }
    val facts = listOf(
        "- Device: ${device.description}",
        "- Bundle: ${state.bundle}, ${megabytes(bundle.length())}",
        "- Backend: ${state.processor}, with $THREADS CPU threads and a context of $context tokens",
        "- Load, with a warm weight cache: ${decimal(loadSeconds, places = 2)} s",
        "- The app's resident memory after the run: ${megabytes(residentMemory())}",
    )
    val heading = listOf("", "| Tokens read | Prefill, tokens/s | Tokens written | Decode, tokens/s |", "|--:|--:|--:|--:|")
    return (facts + heading + rows).joinToString("\n")
}

/** In bytes. It counts the mapped weights, but not what a GPU's driver holds. */
private fun residentMemory(): Long {
    val line = File("/proc/self/status").readLines().first { it.startsWith("VmRSS:") }
    return 1024 * line.filter(Char::isDigit).toLong()
}

private val PROMPT_LENGTHS = listOf(256, 1024)
private const val REPLY_TOKENS = 64
private const val WARM_UP_TOKENS = 128
