package edgelm.chat

import java.io.File
import java.io.InputStream
import java.util.concurrent.Executors
import java.util.concurrent.TimeUnit
import java.util.concurrent.atomic.AtomicReference

/**
 * The app without its screen. Any thread may call it, and only [close] waits: the work goes to a thread of its own, one
 * [Task] at a time, and a request for another meanwhile is dropped. Failures end up in [State.problem].
 */
class Chat(private val runtime: Runtime, files: File, caches: File) : AutoCloseable {
    private val shelf = Bundles(File(files, "bundles"), File(caches, "bundles"))
    private val media = File(files, "media")
    private val current = AtomicReference(State(shelf.names()))
    private val worker = Executors.newSingleThreadExecutor()
    private var speaker: Speaker? = null

    @Volatile private var stopped = false

    /** Called on any thread after [state] has changed. */
    @Volatile var onChange: (() -> Unit)? = null

    val state: State get() = current.get()

    /** Copies a bundle in, and starts a new chat with it. */
    fun addBundle(fileName: String, open: () -> InputStream) = start(Task.COPYING) {
        val name = shelf.add(fileName, open) { describe(it, fileName) }
        update { copy(bundles = shelf.names(), task = Task.LOADING) }
        select(name)
        load()
    }

    /** Starts a new chat, unless [name] is the current bundle. */
    fun chooseBundle(name: String) = start(Task.LOADING) {
        if (name != state.bundle) select(name)
        if (speaker == null) load()
    }

    /** The chat goes on where it was. */
    fun chooseProcessor(processor: Processor) = start(Task.LOADING) {
        if (processor != state.processor) unload()
        update { copy(processor = processor) }
        if (speaker == null) load()
    }

    fun deleteBundle() = start(Task.CLEARING) {
        val name = state.bundle ?: return@start
        select(null)
        shelf.delete(name)
        update { copy(bundles = shelf.names()) }
    }

    fun newChat() = start(Task.CLEARING) {
        speaker?.forget()
        update { copy(turns = emptyList(), tokens = 0) }
    }

    fun edit(text: String) = update { copy(draft = draft.copy(text = text)) }

    /** [write] fills a file with a JPEG or PNG picture. */
    fun attachPicture(write: (File) -> Unit) = start(Task.ATTACHING) {
        if (state.abilities?.sees != true) throw Problem("Choose a bundle that takes photos first.")
        val file = explained("The photo could not be read.") { mediaFile(".jpg").also(write) }
        update { copy(draft = draft.copy(picture = file)) }
    }

    /** Records until [stop], and attaches the clip. */
    fun record(open: () -> Microphone) = start(Task.RECORDING) {
        if (state.abilities?.hears != true) throw Problem("Choose a bundle that takes recordings first.")
        val clip = explained("The recording failed.") { open().use { recordClip(it, mediaFile(".wav")) { stopped } } }
        update { copy(draft = draft.copy(clip = clip)) }
    }

    fun detach() = start(Task.CLEARING) { update { copy(draft = Prompt(draft.text)) } }

    /** Sends the draft. If no answer comes of it, it is the draft again. */
    fun send() = start(Task.REPLYING) {
        val speaker = speaker ?: throw Problem("Choose a bundle first.")
        val earlier = state.turns
        if (earlier.lastOrNull()?.ending == Ending.FULL) throw Problem(CHAT_IS_FULL)
        if (state.draft.isEmpty) return@start
        val prompt = current.getAndUpdate { it.copy(draft = Prompt()) }.draft.run { copy(text = text.trim()) }
        val show = { turn: Turn -> update { copy(turns = earlier + turn) } }
        var answer: Turn? = null
        try {
            show(Turn(prompt))
            val turn = speaker.reply(earlier, prompt, { stopped }, show)
            answer = turn.takeIf { it.ending == Ending.DONE || it.reply.isNotBlank() }
            if (turn.ending == Ending.FULL) throw Problem(CHAT_IS_FULL)
        } finally {
            update {
                answer?.let { copy(turns = earlier + it, tokens = speaker.tokens) }
                    ?: copy(turns = earlier, draft = prompt.copy(text = "${prompt.text}\n${draft.text}".trim()))
            }
        }
    }

    /** Ends a reply or a recording, and keeps what there is of it. */
    fun stop() {
        stopped = true
    }

    fun report(problem: String?) = update { copy(problem = problem) }

    override fun close() {
        if (worker.isShutdown) return
        stop()
        worker.execute(::unload)
        worker.shutdown()
        worker.awaitTermination(1, TimeUnit.MINUTES)
    }

    private fun update(change: State.() -> State) {
        current.updateAndGet { it.change() }
        onChange?.invoke()
    }

    @Synchronized
    private fun start(task: Task, work: () -> Unit) {
        if (!state.isIdle) return
        stopped = false
        update { copy(task = task, problem = null) }
        worker.execute {
            val failure = runCatching(work).exceptionOrNull()
            deleteUnusedMedia()
            update { copy(task = null, problem = failure?.let(::readable) ?: problem) }
        }
    }

    private fun select(name: String?) {
        unload()
        update { copy(bundle = name, turns = emptyList(), tokens = 0, draft = Prompt(draft.text)) }
    }

    private fun unload() {
        update { copy(abilities = null) }
        speaker.also { speaker = null }?.close()
    }

    private fun load() {
        val name = state.bundle ?: return
        val file = shelf.file(name)
        if (!file.isFile) {
            update { copy(bundles = shelf.names()) }
            throw Problem("The file of $name is missing. Add it again.")
        }
        val (stored, settings) = describe(file, name)
        val abilities = stored.copy(context = if (stored.context in 1..MAX_CONTEXT) stored.context else MAX_CONTEXT)
        val cannotChat = "$name is not a model that LiteRT-LM can chat with."
        if (!settings.isForLiteRtLm) throw Problem(cannotChat)
        val advice = if (state.processor == Processor.GPU) "Try the CPU." else "It may be damaged, or too large for this device."
        val model = explained("$name did not load on the ${state.processor}. $advice") {
            runtime.load(file, abilities, state.processor, shelf.cache(name))
        }
        val loaded = Speaker(model, abilities.context, settings)
        try {
            explained(cannotChat) { loaded.prepare(state.turns) }
            speaker = loaded
        } finally {
            if (speaker == null) loaded.close()
        }
        update { copy(abilities = abilities) }
    }

    private fun describe(file: File, name: String): Pair<Abilities, Settings> = try {
        runtime.describe(file) to readSettings(file)
    } catch (_: Exception) {
        throw Problem("$name is damaged or incomplete. Copy it to this device again.")
    }

    private fun mediaFile(suffix: String): File = File.createTempFile("attached", suffix, media.apply { mkdirs() })

    private fun deleteUnusedMedia() {
        val used = state.run { turns.map { it.prompt } + draft }.flatMap { it.files }
        media.listFiles().orEmpty().filter { it !in used }.forEach { it.delete() }
    }
}

/** A longer cache costs a phone memory from the first token on. */
private const val MAX_CONTEXT = 4096
