package edgelm.chat

/** What the user has chosen. Where one is blank or null, the bundle's own applies. */
data class Settings(
    val system: String = "",
    val temperature: Float? = null,
    val topK: Int? = null,
    val topP: Float? = null,
    val context: Int? = null,
) {
    val form: SettingsForm
        get() = SettingsForm(system, text(temperature), text(topK), text(topP), text(context))

    /** A choice of the user's makes a greedy bundle sample. */
    internal fun sampling(bundle: Sampling): Sampling {
        if (temperature == 0f) return Sampling.GREEDY
        val wantsToSample = temperature != null || topP != null
        val defaultK = if (bundle.topK == 1 && wantsToSample) WIDE_K else bundle.topK
        return Sampling(temperature ?: bundle.temperature, topK ?: defaultK, topP ?: bundle.topP)
    }

    /** [most] is 0 if the bundle does not say. */
    internal fun context(most: Int): Int = minOf(context ?: DEFAULT_CONTEXT, if (most > 0) most else Int.MAX_VALUE)
}

/** The settings as they were typed. */
data class SettingsForm(
    val system: String = "",
    val temperature: String = "",
    val topK: String = "",
    val topP: String = "",
    val context: String = "",
) {
    /** Throws a [Problem] that names the field. */
    fun parse() = Settings(
        system.trim(),
        number(temperature, "Temperature must be a number from 0 to 5.") { decimal(it)?.takeIf { value -> value in 0f..5f } },
        number(topK, "Top-k must be a whole number from 1 to $WIDE_K.") { it.toIntOrNull()?.takeIf { value -> value in 1..WIDE_K } },
        number(topP, "Top-p must be a number above 0, and at most 1.") { decimal(it)?.takeIf { value -> value > 0 && value <= 1 } },
        number(context, "Context must be a whole number of tokens, $LEAST_CONTEXT or more.") {
            it.toIntOrNull()?.takeIf { value -> value >= LEAST_CONTEXT }
        },
    )
}

private fun <T> number(text: String, rule: String, read: (String) -> T?): T? =
    if (text.isBlank()) null else read(text.trim()) ?: throw Problem(rule)

/** Many keyboards have a comma for the decimal point. */
private fun decimal(text: String): Float? = text.replace(',', '.').toFloatOrNull()

private fun text(value: Number?): String = value?.toString().orEmpty()

/** LiteRT-LM cannot switch top-k off, and on a GPU a higher one is slow. */
private const val WIDE_K = 256

/** A longer cache costs a phone memory from the first token on. */
private const val DEFAULT_CONTEXT = 4096
private const val LEAST_CONTEXT = 128
