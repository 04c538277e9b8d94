package edgelm.demo

import android.annotation.SuppressLint
import android.content.ContentResolver
import android.graphics.Bitmap
import android.graphics.ImageDecoder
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

/** LiteRT-LM reads neither HEIF nor a photo's orientation, so Android decodes it. */
fun ContentResolver.saveJpeg(uri: Uri, file: File) {
    val bitmap = ImageDecoder.decodeBitmap(ImageDecoder.createSource(this, uri)) { decoder, info, _ ->
        val (width, height) = pictureSize(info.size.width, info.size.height)
        decoder.setTargetSize(width, height)
        decoder.setAllocator(ImageDecoder.ALLOCATOR_SOFTWARE)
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
