package edgelm.chat

import com.google.gson.JsonObject
import com.google.gson.JsonParser
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder.LITTLE_ENDIAN
import java.nio.channels.FileChannel
import java.nio.channels.FileChannel.MapMode.READ_ONLY

/** What a bundle holds and LiteRT-LM does not tell. Another converter's bundle has no [options]. */
internal data class BundleFacts(val isForLiteRtLm: Boolean, val options: ReplyOptions, val memory: Footprint)

/** In bytes. A ring is part of [fixed], and a cache that grows with the chat is counted at its fullest. */
internal data class Footprint(val fixed: Long, val perToken: Long) {
    fun at(context: Int): Long = fixed + perToken * context
}

private class Section(val type: Int, val graph: String?, val size: Long, val bytes: ByteBuffer)

internal fun readFacts(bundle: File): BundleFacts {
    val sections = readSections(bundle)
    val texts = sections.filter { it.type == DATA }.map { Charsets.UTF_8.decode(it.bytes).toString() }
    val own = texts.firstOrNull { "\"format_version\": " in it }?.let { JsonParser.parseString(it).asJsonObject } ?: JsonObject()
    val sampling = own.getAsJsonObject("sampling") ?: JsonObject()
    fun number(name: String): Number? = sampling[name]?.takeUnless { it.isJsonNull }?.asNumber
    val options = ReplyOptions(
        repetitionPenalty = number("repetition_penalty")?.toFloat()?.takeIf { it > 1 }, // LiteRT-LM takes none below 1
        noRepeatNgramSize = number("no_repeat_ngram_size")?.toInt()?.takeIf { it > 0 },
        maxTokens = number("max_tokens")?.toInt()?.takeIf { it > 0 },
    )
    return BundleFacts(own["litert_lm_problem"]?.isJsonNull != false, options, footprint(sections))
}

private fun readSections(bundle: File): List<Section> = FileChannel.open(bundle.toPath()).use { file ->
    // A graph's description is at its front, so a section need not be mapped whole.
    fun bytes(begin: Long, end: Long) = file.map(READ_ONLY, begin, minOf(end - begin, Int.MAX_VALUE.toLong())).order(LITTLE_ENDIAN)
    val header = Table(bytes(HEADER_AT, bytes(0, HEADER_AT).getLong(HEADER_END_AT)))
    header.table(SECTION_METADATA).tables(SECTIONS).map { section ->
        val graph = section.tables(ITEMS).firstOrNull { it.string(KEY) == "model_type" }?.table(VALUE)?.string(0)
        val begin = section.long(BEGIN)
        val end = section.long(END)
        Section(section.byte(TYPE), graph?.lowercase(), end - begin, bytes(begin, end))
    }
}

/** The engine, the weights and the cache. Of an embedder's table, only the rows in use are read. */
private fun footprint(sections: List<Section>): Footprint {
    val weights = sections.filter { it.graph?.endsWith("embedder") == false }.sumOf { it.size }
    val decoder = sections.firstOrNull { it.type == GRAPH && it.graph == "tf_lite_prefill_decode" }
    val inputs = decoder?.let { decodeInputs(Table(it.bytes)) }.orEmpty()
    val context = (inputs["mask"] ?: inputs["attn_mask"])?.ints(SHAPE)?.lastOrNull() ?: 0
    val caches = inputs.filterKeys { "cache" in it }.values
    val (growing, fixed) = caches.partition { context in it.ints(SHAPE) }
    return Footprint(ENGINE_BYTES + weights + fixed.sumOf(::tensorBytes), growing.sumOf { tensorBytes(it) / context })
}

private fun decodeInputs(model: Table): Map<String, Table> {
    val decode = model.tables(SIGNATURES).firstOrNull { it.string(SIGNATURE_KEY) == "decode" } ?: return emptyMap()
    val tensors = model.tables(SUBGRAPHS)[decode.int(SUBGRAPH_INDEX)].tables(TENSORS)
    return decode.tables(SIGNATURE_INPUTS).associate { it.string(INPUT_NAME) to tensors[it.int(TENSOR_INDEX)] }
}

private fun tensorBytes(tensor: Table): Long = tensor.ints(SHAPE).fold(ITEM_BYTES[tensor.byte(TENSOR_TYPE)] ?: 4L, Long::times)

/** The most that LiteRT-LM took beside the weights and the cache on x86-64 Linux. A small model needs less. */
private const val ENGINE_BYTES = 400_000_000L

// The bundle's header: places in the file, the numbers of fields, and types of section.
private const val HEADER_END_AT = 24
private const val HEADER_AT = 32L
private const val SECTION_METADATA = 1
private const val SECTIONS = 0
private const val ITEMS = 0
private const val BEGIN = 1
private const val END = 2
private const val TYPE = 3
private const val KEY = 0
private const val VALUE = 2
private const val DATA = 1
private const val GRAPH = 3

// A TFLite model: the numbers of fields, and the size of each type that is not of four bytes.
private const val SUBGRAPHS = 2
private const val SIGNATURES = 7
private const val SIGNATURE_INPUTS = 0
private const val SIGNATURE_KEY = 2
private const val SUBGRAPH_INDEX = 4
private const val INPUT_NAME = 0
private const val TENSOR_INDEX = 1
private const val TENSORS = 0
private const val SHAPE = 0
private const val TENSOR_TYPE = 1
private val ITEM_BYTES = mapOf(1 to 2L, 7 to 2L, 9 to 1L)
