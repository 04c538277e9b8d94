package edgelm.demo

import android.Manifest
import android.app.Activity
import android.app.AlertDialog
import android.content.ActivityNotFoundException
import android.content.Intent
import android.content.pm.PackageManager.PERMISSION_GRANTED
import android.os.Bundle
import android.text.Editable
import android.text.TextWatcher
import android.view.View
import android.widget.EditText
import android.widget.PopupMenu
import edgelm.chat.Chat
import edgelm.chat.Processor
import edgelm.chat.Task

/** Passes what the user does to the [Chat], and draws the chat's state. */
class ChatActivity : Activity() {
    private val chat: Chat get() = (application as DemoApplication).chat
    private val redraw: () -> Unit = { runOnUiThread { draw() } }
    private var isDrawing = false
    private var dialog: AlertDialog? = null

    /** The warning or report that [dialog] was opened for. */
    private var notice: String? = null

    override fun onCreate(savedInstanceState: Bundle?) {
        super.onCreate(savedInstanceState)
        setContentView(R.layout.chat)
        onClick(R.id.bundle) { showBundles() }
        onClick(R.id.cpu) { chat.chooseProcessor(Processor.CPU) }
        onClick(R.id.gpu) { chat.chooseProcessor(Processor.GPU) }
        onClick(R.id.new_chat) { chat.newChat() }
        onClick(R.id.benchmark) { chat.benchmark() }
        onClick(R.id.settings) { dialog = showSettings(chat) }
        onClick(R.id.more) { showChatMenu() }
        onClick(R.id.photo) { pick("image/*", PICK_PHOTO) }
        onClick(R.id.record) { record() }
        onClick(R.id.detach) { chat.detach() }
        onClick(R.id.send) { chat.send() }
        onClick(R.id.stop) { chat.stop() }
        onClick(R.id.problem) { chat.report(null) }
        findViewById<EditText>(R.id.draft).addTextChangedListener(
            object : TextWatcher {
                override fun beforeTextChanged(text: CharSequence?, start: Int, count: Int, after: Int) = Unit

                override fun onTextChanged(text: CharSequence?, start: Int, before: Int, count: Int) = Unit

                override fun afterTextChanged(text: Editable) {
                    // Passing back what was just drawn could overwrite a newer draft.
                    if (!isDrawing) chat.edit(text.toString())
                }
            },
        )
    }

    override fun onStart() {
        super.onStart()
        chat.onChange = redraw
        redraw()
    }

    override fun onStop() {
        if (chat.onChange === redraw) chat.onChange = null
        // In the background, Android gives an app only silence.
        if (chat.state.task == Task.RECORDING && !isChangingConfigurations) chat.stop()
        chat.saveDraft()
        super.onStop()
    }

    override fun onDestroy() {
        dialog?.dismiss()
        super.onDestroy()
    }

    override fun onActivityResult(requestCode: Int, resultCode: Int, data: Intent?) {
        val uri = data?.data?.takeIf { resultCode == RESULT_OK } ?: return
        val resolver = applicationContext.contentResolver
        when (requestCode) {
            PICK_BUNDLE -> chat.addBundle(resolver.displayName(uri)) { checkNotNull(resolver.openInputStream(uri)) }
            PICK_PHOTO -> chat.attachPicture { resolver.saveJpeg(uri, it) }
        }
    }

    override fun onRequestPermissionsResult(requestCode: Int, permissions: Array<out String>, grantResults: IntArray) {
        if (PERMISSION_GRANTED in grantResults) record() else chat.report(getString(R.string.no_microphone))
    }

    private fun draw() {
        if (isDestroyed) return
        val state = chat.state
        isDrawing = true
        findViewById<View>(R.id.screen).showChat(state)
        isDrawing = false
        val current = (state.warning ?: state.report).takeIf { state.isIdle }
        if (current != null && current != notice) {
            dialog?.dismiss()
            dialog = if (state.warning != null) showWarning(chat, current) else showReport(chat, current)
        }
        notice = current
    }

    private fun onClick(id: Int, action: () -> Unit) = findViewById<View>(id).setOnClickListener { action() }

    private fun showBundles() = showMenu(R.id.bundle) {
        for (name in chat.state.bundles) item(name) { chat.chooseBundle(name) }
        item(getString(R.string.add_bundle)) { pick("*/*", PICK_BUNDLE) }
        chat.state.bundle?.let { deleteItem(getString(R.string.delete_bundle, it), chat::deleteBundle) }
    }

    private fun showChatMenu() = showMenu(R.id.more) {
        item(getString(R.string.chats)) { dialog = showChats(chat) }
        if (chat.state.chatId != null) deleteItem(getString(R.string.delete_chat), chat::deleteChat)
    }

    private fun showMenu(anchor: Int, fill: PopupMenu.() -> Unit) = PopupMenu(this, findViewById(anchor)).apply(fill).show()

    private fun PopupMenu.item(title: String, action: () -> Unit) = menu.add(title).setOnMenuItemClickListener {
        action()
        true
    }

    private fun PopupMenu.deleteItem(title: String, action: () -> Unit) =
        item(title) { dialog = confirm(getString(R.string.confirm, title), action) }

    private fun pick(type: String, request: Int) {
        try {
            startActivityForResult(Intent(Intent.ACTION_OPEN_DOCUMENT).addCategory(Intent.CATEGORY_OPENABLE).setType(type), request)
        } catch (_: ActivityNotFoundException) {
            chat.report(getString(R.string.no_picker))
        }
    }

    private fun record() {
        if (checkSelfPermission(Manifest.permission.RECORD_AUDIO) == PERMISSION_GRANTED) {
            chat.record(::PhoneMicrophone)
        } else {
            requestPermissions(arrayOf(Manifest.permission.RECORD_AUDIO), ALLOW_MICROPHONE)
        }
    }
}

private const val PICK_BUNDLE = 1
private const val PICK_PHOTO = 2
private const val ALLOW_MICROPHONE = 3
