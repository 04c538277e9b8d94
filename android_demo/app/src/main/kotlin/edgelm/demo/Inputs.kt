package edgelm.demo

import android.annotation.SuppressLint
import android.content.ContentResolver
import android.graphics.Bitmap
import android.graphics.Canvas
import android.graphics.Color
import android.graphics.ImageDecoder
import android.graphics.Rect
import android.media.AudioFormat.CHANNEL_IN_MONO
import android.media.AudioFormat.ENCODING_PCM_16BIT
import android.media.AudioRecord
import android.media.MediaRecorder.AudioSource.VOICE_RECOGNITION
import android.net.Uri
import android.provider.OpenableColumns
import edgelm.chat.Microphone
import edgelm.chat.SAMPLE_RATE
import edgelm.chat.pictureSize
import java.io.File

fun ContentResolver.displayName(uri: Uri): String {
    val name = runCatching {
        query(uri, arrayOf(OpenableColumns.DISPLAY_NAME), null, null, null)?.use { if (it.moveToFirst()) it.getString(0) else null }
    }
    return name.getOrNull() ?: "model.litertlm"
}

/** LiteRT-LM reads neither HEIF nor WebP, nor a photo's orientation or transparency, so Android decodes it. */
fun ContentResolver.saveJpeg(uri: Uri, file: File) {
    val decoded = ImageDecoder.decodeBitmap(ImageDecoder.createSource(this, uri)) { decoder, info, _ ->
        val (width, height) = pictureSize(info.size.width, info.size.height)
        decoder.setTargetSize(width, height)
        decoder.setAllocator(ImageDecoder.ALLOCATOR_SOFTWARE)
    }
    val bitmap = Bitmap.createBitmap(decoded.width, decoded.height, Bitmap.Config.ARGB_8888)
    Canvas(bitmap).apply {
        drawColor(Color.WHITE) // as in edge-lm; a JPEG would make what is transparent black
        drawBitmap(decoded, null, Rect(0, 0, width, height), null)
    }
    file.outputStream().use { check(bitmap.compress(Bitmap.CompressFormat.JPEG, 95, it)) { "It could not be saved." } }
}

@SuppressLint("MissingPermission") // ChatActivity asks first
class PhoneMicrophone : Microphone {
    private val recorder = AudioRecord(VOICE_RECOGNITION, SAMPLE_RATE, CHANNEL_IN_MONO, ENCODING_PCM_16BIT, 2 * SAMPLE_RATE)

    override fun read(buffer: ShortArray): Int {
        if (recorder.recordingState != AudioRecord.RECORDSTATE_RECORDING) recorder.startRecording()
        check(recorder.recordingState == AudioRecord.RECORDSTATE_RECORDING) { "The microphone is in use." }
        return recorder.read(buffer, 0, buffer.size)
    }

    override fun close() = recorder.release()
}
