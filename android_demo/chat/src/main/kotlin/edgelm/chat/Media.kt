package edgelm.chat

import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import kotlin.math.roundToInt

const val SAMPLE_RATE = 16_000

/** As much as Gemma 4's encoder takes at once. */
internal const val MAX_CLIP_SECONDS = 30

private const val MAX_PICTURE_SIDE = 2048

/** Mono sound at [SAMPLE_RATE]. */
interface Microphone : AutoCloseable {
    /** Waits for samples. Returns how many it put in [buffer], or a negative error code. */
    fun read(buffer: ShortArray): Int
}

/** The width and height to shrink a photo to, which is about as many pixels as any encoder takes. */
fun pictureSize(width: Int, height: Int): Pair<Int, Int> {
    val scale = minOf(1.0, MAX_PICTURE_SIDE.toDouble() / maxOf(width, height))
    return maxOf(1, (width * scale).roundToInt()) to maxOf(1, (height * scale).roundToInt())
}

/** Writes a WAV file of what [microphone] hears, until [isStopped] or the longest clip. */
internal fun recordClip(microphone: Microphone, file: File, isStopped: () -> Boolean): Clip {
    val samples = ShortArray(MAX_CLIP_SECONDS * SAMPLE_RATE)
    val tenth = ShortArray(SAMPLE_RATE / 10)
    var count = 0
    while (count < samples.size && !isStopped()) {
        val read = microphone.read(tenth)
        if (read < 0) throw Problem("The microphone stopped working (error $read).")
        val kept = minOf(read, samples.size - count)
        tenth.copyInto(samples, count, 0, kept)
        count += kept
    }
    if (count < tenth.size) throw Problem("The recording is too short.")
    file.writeBytes(wav(samples.copyOf(count)))
    return Clip(file, count.toDouble() / SAMPLE_RATE)
}

private fun wav(samples: ShortArray): ByteArray {
    val size = 2 * samples.size
    return ByteBuffer.allocate(44 + size).order(ByteOrder.LITTLE_ENDIAN).apply {
        put("RIFF".toByteArray()).putInt(36 + size).put("WAVE".toByteArray())
        put("fmt ".toByteArray()).putInt(16)
        putShort(1).putShort(1) // PCM, in one channel
        putInt(SAMPLE_RATE).putInt(2 * SAMPLE_RATE) // frames and bytes a second
        putShort(2).putShort(16) // bytes a frame, and bits a sample
        put("data".toByteArray()).putInt(size).asShortBuffer().put(samples)
    }.array()
}
