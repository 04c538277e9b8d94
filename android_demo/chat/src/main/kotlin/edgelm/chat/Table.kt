package edgelm.chat

import java.nio.ByteBuffer

/** A table of a FlatBuffer, such as a bundle's header or a graph. A field is named by its number. */
internal class Table(private val buffer: ByteBuffer, private val start: Int = buffer.getInt(0)) {
    fun byte(field: Int): Int = place(field)?.let { buffer.get(it).toInt() } ?: 0

    fun int(field: Int): Int = place(field)?.let(buffer::getInt) ?: 0

    fun long(field: Int): Long = place(field)?.let(buffer::getLong) ?: 0

    fun table(field: Int) = Table(buffer, follow(checkNotNull(place(field))))

    fun string(field: Int): String = entries(field, 1).map(buffer::get).toByteArray().decodeToString()

    fun ints(field: Int): List<Int> = entries(field, Int.SIZE_BYTES).map(buffer::getInt)

    fun tables(field: Int): List<Table> = entries(field, Int.SIZE_BYTES).map { Table(buffer, follow(it)) }

    /** Where each entry of a list lies. */
    private fun entries(field: Int, size: Int): List<Int> {
        val list = follow(place(field) ?: return emptyList())
        val count = buffer.getInt(list)
        check(count.toLong() * size <= buffer.limit() - list) { "A list passes the end of its section." }
        return List(count) { list + Int.SIZE_BYTES + size * it }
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
