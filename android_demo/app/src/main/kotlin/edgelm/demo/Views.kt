package edgelm.demo

import android.net.Uri
import android.view.LayoutInflater
import android.view.View
import android.view.ViewGroup
import android.widget.EditText
import android.widget.ImageView
import android.widget.RadioGroup
import android.widget.ScrollView
import android.widget.TextView
import edgelm.chat.Processor
import edgelm.chat.State
import edgelm.chat.Turn
import edgelm.chat.attachments
import edgelm.chat.footnote
import edgelm.chat.status

/** Fills `R.layout.chat`. */
fun View.showChat(state: State) {
    keepScreenOn = !state.isIdle
    label(R.id.bundle, state.bundle ?: context.getString(R.string.choose_bundle))
    label(R.id.status, state.status)
    label(R.id.problem, state.problem.orEmpty())
    label(R.id.attachments, state.draft.attachments)
    findViewById<RadioGroup>(R.id.processor).check(if (state.processor == Processor.GPU) R.id.gpu else R.id.cpu)
    for (id in listOf(R.id.bundle, R.id.cpu, R.id.gpu, R.id.new_chat, R.id.settings, R.id.detach)) enable(id, state.isIdle)
    enable(R.id.more, state.isIdle && state.chats.isNotEmpty())
    enable(R.id.benchmark, state.canMeasure)
    enable(R.id.photo, state.canAttachPicture)
    enable(R.id.record, state.canRecord)
    enable(R.id.send, state.canSend)
    reveal(R.id.send, !state.canStop)
    reveal(R.id.stop, state.canStop)
    reveal(R.id.detach, state.draft.files.isNotEmpty())
    showTurns(state.turns)
    val draft = findViewById<EditText>(R.id.draft)
    if (draft.text.toString() != state.draft.text) {
        draft.setText(state.draft.text)
        draft.setSelection(draft.length())
    }
}

private fun View.showTurns(turns: List<Turn>) {
    val scroll = findViewById<ScrollView>(R.id.scroll)
    val list = findViewById<ViewGroup>(R.id.turns)
    val follows = !scroll.canScrollVertically(1) || list.childCount < turns.size
    while (list.childCount > turns.size) list.removeViewAt(list.childCount - 1)
    while (list.childCount < turns.size) LayoutInflater.from(context).inflate(R.layout.turn, list)
    turns.forEachIndexed { index, turn -> list.getChildAt(index).showTurn(turn) }
    if (follows) scroll.post { scroll.scrollTo(0, list.height) }
}

private fun View.showTurn(turn: Turn) {
    val picture = findViewById<ImageView>(R.id.picture)
    if (picture.tag != turn.prompt.picture) picture.setImageURI(turn.prompt.picture?.let { Uri.fromFile(it) })
    picture.tag = turn.prompt.picture
    reveal(R.id.picture, turn.prompt.picture != null)
    label(R.id.attached, turn.prompt.attachments)
    label(R.id.prompt, turn.prompt.text)
    label(R.id.thoughts, turn.thoughts.trim())
    label(R.id.reply, turn.reply.trim())
    label(R.id.footnote, turn.footnote)
}

private fun View.label(id: Int, text: String) {
    val view = findViewById<TextView>(id)
    if (view.text.toString() != text) view.text = text
    reveal(id, text.isNotEmpty())
}

private fun View.enable(id: Int, enabled: Boolean) {
    findViewById<View>(id).isEnabled = enabled
}

private fun View.reveal(id: Int, shown: Boolean) {
    findViewById<View>(id).visibility = if (shown) View.VISIBLE else View.GONE
}
