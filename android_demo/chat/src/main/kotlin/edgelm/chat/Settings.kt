package edgelm.chat

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder.LITTLE_ENDIAN
import java.nio.channels.FileChannel
import java.nio.channels.FileChannel.MapMode.READ_ONLY

/** What edge-lm stores in a bundle and LiteRT-LM does not read. `edge inspect` prints the same. */
data class Settings(val isForLiteRtLm: Boolean = true, val repetitionPenalty: Float? = null)

/** Another converter's bundle has the defaults. */
internal fun readSettings(bundle: File): Settings {
    val json = dataSections(bundle).firstOrNull { "\"format_version\": " in it } ?: return Settings()
    val penalty = Regex("\"repetition_penalty\": ([0-9.]+)").find(json)?.groupValues?.get(1)?.toFloat()
    return Settings("\"litert_lm_problem\": \"" !in json, penalty?.takeIf { it > 1 }) // LiteRT-LM takes none below 1
}

private fun dataSections(bundle: File): List<String> = FileChannel.open(bundle.toPath()).use { file ->
    fun bytes(begin: Long, end: Long) = file.map(READ_ONLY, begin, end - begin).order(LITTLE_ENDIAN)
    val header = bytes(HEADER_AT, bytes(0, HEADER_AT).getLong(HEADER_END_AT))
    val sections = Table(header, header.getInt(0)).table(SECTION_METADATA).tables(SECTIONS)
    sections.filter { it.byte(TYPE) == DATA }.map { Charsets.UTF_8.decode(bytes(it.long(BEGIN), it.long(END))).toString() }
}

/** A table of the header, which is a FlatBuffer. A field is named by its number. */
private class Table(private val buffer: ByteBuffer, private val start: Int) {
    fun byte(field: Int): Int = place(field)?.let { buffer.get(it).toInt() } ?: 0

    fun long(field: Int): Long = place(field)?.let(buffer::getLong) ?: 0

    fun table(field: Int) = Table(buffer, follow(checkNotNull(place(field))))

    fun tables(field: Int): List<Table> {
        val list = follow(checkNotNull(place(field)))
        return (1..buffer.getInt(list)).map { Table(buffer, follow(list + Int.SIZE_BYTES * it)) }
    }

    private fun follow(reference: Int) = reference + buffer.getInt(reference)

    /** Null if the field has its default value. */
    private fun place(field: Int): Int? {
        val layout = start - buffer.getInt(start)
        val entry = Short.SIZE_BYTES * (2 + field)
        val offset = if (entry < buffer.getShort(layout)) buffer.getShort(layout + entry).toInt() else 0
        return if (offset == 0) null else start + offset
    }
}

private const val HEADER_END_AT = 24
private const val HEADER_AT = 32L
private const val SECTION_METADATA = 1
private const val SECTIONS = 0
private const val BEGIN = 1
private const val END = 2
private const val TYPE = 3
private const val DATA = 1
