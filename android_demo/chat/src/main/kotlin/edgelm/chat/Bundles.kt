package edgelm.chat

import java.io.File
import java.io.InputStream
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE

/** The app's copies of bundles, since LiteRT-LM needs a path and a file picker gives a stream. */
internal class Bundles(private val folder: File, private val caches: File) {
    private val partial = File(folder, "partial")

    init {
        folder.mkdirs()
        partial.delete()
    }

    fun names(): List<String> = folder.list().orEmpty().filter { it.endsWith(SUFFIX) }.map { it.removeSuffix(SUFFIX) }.sorted()

    fun file(name: String): File = File(folder, name + SUFFIX)

    /** Where LiteRT-LM keeps a bundle's packed weights and compiled GPU programs. */
    fun cache(name: String): File = File(caches, name + SUFFIX).apply { mkdirs() }

    /** Replaces a bundle of the same name, but only once the copy is whole and has passed [check]. Returns the name. */
    fun add(fileName: String, open: () -> InputStream, check: (File) -> Unit): String {
        val name = fileName.substringAfterLast('/').removeSuffix(SUFFIX).ifBlank { "model" }
        try {
            explained("$fileName could not be copied.") { open().use { copy(fileName, it) } }
            check(partial)
            cache(name).deleteRecursively()
            Files.move(partial.toPath(), file(name).toPath(), ATOMIC_MOVE)
        } finally {
            partial.delete()
        }
        return name
    }

    fun delete(name: String) {
        file(name).delete()
        cache(name).deleteRecursively()
    }

    private fun copy(fileName: String, source: InputStream) {
        if (!MAGIC.all { source.read() == it.toInt() }) {
            throw Problem("$fileName is not a $SUFFIX bundle. Make one with edge convert.")
        }
        partial.outputStream().use {
            it.write(MAGIC)
            source.copyTo(it, bufferSize = 1 shl 20)
        }
    }
}

private const val SUFFIX = ".litertlm"
private val MAGIC = "LITERTLM".toByteArray()
