package edgelm.demo

import android.app.Activity
import android.app.AlertDialog
import android.content.ClipData
import android.content.ClipboardManager
import android.widget.EditText
import android.widget.TextView
import edgelm.chat.Chat
import edgelm.chat.Problem
import edgelm.chat.SettingsForm
import edgelm.chat.title

fun Activity.showSettings(chat: Chat): AlertDialog {
    val view = layoutInflater.inflate(R.layout.settings, null)
    val ids = listOf(R.id.system, R.id.temperature, R.id.top_k, R.id.top_p, R.id.context)
    val fields = ids.map { view.findViewById<EditText>(it) }
    val shown = chat.state.settings.form.run { listOf(system, temperature, topK, topP, context) }
    fields.zip(shown) { field, text -> field.setText(text) }
    val dialog = AlertDialog.Builder(this)
        .setTitle(R.string.settings)
        .setView(view)
        .setNegativeButton(android.R.string.cancel, null)
        .setPositiveButton(R.string.save, null)
        .show()
    // The builder's own listener would close the dialog after a mistake too.
    dialog.getButton(AlertDialog.BUTTON_POSITIVE).setOnClickListener {
        val (system, temperature, topK, topP, context) = fields.map { it.text.toString() }
        try {
            chat.changeSettings(SettingsForm(system, temperature, topK, topP, context).parse())
            dialog.dismiss()
        } catch (problem: Problem) {
            view.findViewById<TextView>(R.id.mistake).text = problem.message
        }
    }
    return dialog
}

fun Activity.showChats(chat: Chat): AlertDialog {
    val saved = chat.state.chats
    val titles = saved.map { "${it.title} (${it.bundle})" }.toTypedArray()
    return AlertDialog.Builder(this).setTitle(R.string.chats).setItems(titles) { _, index -> chat.openChat(saved[index].id) }.show()
}

fun Activity.confirm(question: String, action: () -> Unit): AlertDialog = AlertDialog.Builder(this)
    .setMessage(question)
    .setNegativeButton(android.R.string.cancel, null)
    .setPositiveButton(android.R.string.ok) { _, _ -> action() }
    .show()

fun Activity.showWarning(chat: Chat, warning: String): AlertDialog = AlertDialog.Builder(this)
    .setMessage(warning)
    .setOnCancelListener { chat.dismiss() }
    .setNegativeButton(android.R.string.cancel) { _, _ -> chat.dismiss() }
    .setPositiveButton(R.string.load_anyway) { _, _ -> chat.loadAnyway() }
    .show()

fun Activity.showReport(chat: Chat, report: String): AlertDialog = AlertDialog.Builder(this)
    .setTitle(R.string.benchmark)
    .setMessage(report)
    .setOnCancelListener { chat.dismiss() }
    .setNegativeButton(R.string.close) { _, _ -> chat.dismiss() }
    .setPositiveButton(android.R.string.copy) { _, _ ->
        getSystemService(ClipboardManager::class.java).setPrimaryClip(ClipData.newPlainText(getString(R.string.benchmark), report))
        chat.dismiss()
    }
    .show()
