package edgelm.demo

import android.app.ActivityManager
import android.app.Application
import android.content.Context
import android.os.Build
import edgelm.chat.Chat
import edgelm.chat.Device
import edgelm.chat.LiteRtLm

/** Holds the chat, so that it outlives a rotation, even in the middle of a reply. */
class DemoApplication : Application() {
    val chat: Chat by lazy { Chat(LiteRtLm, Phone(this), filesDir, cacheDir) }
}

private class Phone(private val context: Context) : Device {
    override val description: String
        get() = "${Build.MANUFACTURER} ${Build.MODEL} (${Build.HARDWARE}), " +
            "${memory().totalMem / 1_000_000} MB of memory, Android ${Build.VERSION.RELEASE}"

    /** Below its threshold, Android begins to end apps. */
    override fun freeMemory(): Long = memory().run { maxOf(0, availMem - threshold) }

    private fun memory() = ActivityManager.MemoryInfo().also { context.getSystemService(ActivityManager::class.java).getMemoryInfo(it) }
}
