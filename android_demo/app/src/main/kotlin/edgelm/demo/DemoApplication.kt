package edgelm.demo

import android.app.Application
import edgelm.chat.Chat

/** Holds the chat, so that it outlives a rotation, even in the middle of a reply. */
class DemoApplication : Application() {
    val chat: Chat by lazy { Chat(LiteRtLm, filesDir, cacheDir) }
}
