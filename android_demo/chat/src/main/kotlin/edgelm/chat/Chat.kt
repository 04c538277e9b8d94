package edgelm.chat

import java.io.File
import java.io.InputStream
import java.util.concurrent.Executors
import java.util.concurrent.TimeUnit
import java.util.concurrent.atomic.AtomicReference

/**
 * The app without its screen. Any thread may call it, and only [close] waits: the work goes to a thread of its own, one
 * [Task] at a time, and a request for another meanwhile is dropped, unless it brings a file that the user picked.
 * Failures end up in [State.problem].
 */
class Chat(private val runtime: Runtime, private val device: Device, files: File, caches: File) : AutoCloseable {
    private val shelf = Bundles(File(files, "bundles"), File(caches, "bundles"))
    private val archive = Archive(files)
    private val current = AtomicReference(State(shelf.names()))
    private val worker = Executors.newSingleThreadExecutor()
    private var speaker: Speaker? = null
    private var isLoadUnfinished = false // it is saved, so that a load which ends the app is not tried again unasked

    @Volatile private var stopped = false

    /** Called on any thread after [state] has changed. */
    @Volatile var onChange: (() -> Unit)? = null

    val state: State get() = current.get()

    init {
        start(Task.LOADING) { restore() }
    }

    /** Copies a bundle in, and starts a new chat with it. */
    fun addBundle(fileName: String, open: () -> InputStream) = startInTurn(Task.COPYING) {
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

    /** The chat goes on where it was, under the new settings. */
    fun changeSettings(chosen: Settings) = start(Task.LOADING) {
        if (chosen.context != state.settings.context) unload()
        update { copy(settings = chosen) }
        speaker?.change(chosen) ?: load()
    }

    /** Answers [State.warning]. */
    fun loadAnyway() = start(Task.LOADING) { if (speaker == null) load(despiteMemory = true) }

    /** Loads the bundle again, and puts its figures in [State.report]. */
    fun benchmark() = start(Task.MEASURING) {
        val name = state.bundle?.takeIf { speaker != null } ?: throw Problem("Load a bundle first.")
        unload()
        val started = System.nanoTime()
        load(despiteMemory = true)
        val seconds = (System.nanoTime() - started) / 1e9
        val figures = explained("The benchmark failed.") {
            benchmarkReport(checkNotNull(speaker), state, shelf.file(name), device, seconds)
        }
        update { copy(report = figures) }
    }

    /** Its chats can still be read. */
    fun deleteBundle() = start(Task.CLEARING) {
        val name = state.bundle ?: return@start
        select(null)
        shelf.delete(name)
        update { copy(bundles = shelf.names()) }
    }

    /** The current chat stays in [State.chats]. */
    fun newChat() = start(Task.CLEARING) { show(null) }

    /** Goes on with an earlier chat, and its bundle. */
    fun openChat(id: Long) = start(Task.LOADING) {
        val saved = state.chats.first { it.id == id }
        if (saved.bundle != state.bundle) select(saved.bundle)
        show(saved)
        if (speaker == null) load()
    }

    fun deleteChat() = start(Task.CLEARING) {
        val id = state.chatId ?: return@start
        archive.delete(id)
        update { copy(chats = chats.filter { it.id != id }) }
        show(null)
    }

    fun edit(text: String) = update { copy(draft = draft.copy(text = text)) }

    /** [write] fills a file with a JPEG or PNG picture. */
    fun attachPicture(write: (File) -> Unit) = startInTurn(Task.ATTACHING) {
        if (state.abilities?.sees != true) throw Problem("Choose a bundle that takes photos first.")
        val file = explained("The photo could not be read.") { archive.mediaFile(".jpg").also(write) }
        update { copy(draft = draft.copy(picture = file)) }
    }

    /** Records until [stop], and attaches the clip. */
    fun record(open: () -> Microphone) = start(Task.RECORDING) {
        if (state.abilities?.hears != true) throw Problem("Choose a bundle that takes recordings first.")
        val clip = explained("The recording failed.") { open().use { recordClip(it, archive.mediaFile(".wav")) { stopped } } }
        update { copy(draft = draft.copy(clip = clip)) }
    }

    fun detach() = start(Task.CLEARING) { update { copy(draft = Prompt(draft.text)) } }

    /** Sends the draft. If no answer comes of it, it is the draft again. */
    fun send() = start(Task.REPLYING) {
        if (state.bundle == null) throw Problem("Choose a bundle first.")
        if (speaker == null) load()
        val speaker = speaker ?: return@start // after a warning
        val earlier = state.turns
        if (state.tokens >= checkNotNull(state.abilities).context) throw Problem(CHAT_IS_FULL)
        if (state.draft.isEmpty) return@start
        runCatching { savePlace() } // if the process ends during the reply, the message is the draft again
        val prompt = current.getAndUpdate { it.copy(draft = Prompt()) }.draft.run { copy(text = text.trim()) }
        val showTurn = { turn: Turn -> update { copy(turns = earlier + turn) } }
        var answer: Turn? = null
        try {
            showTurn(Turn(prompt))
            val turn = speaker.reply(earlier, prompt, { stopped }, showTurn)
            answer = turn.takeIf { it.ending == Ending.DONE || it.reply.isNotBlank() }
            if (turn.ending == Ending.FULL) throw Problem(CHAT_IS_FULL)
        } finally {
            update {
                answer?.let { copy(turns = earlier + it, tokens = speaker.tokens) }
                    ?: copy(turns = earlier, draft = prompt.copy(text = "${prompt.text}\n${draft.text}".trim()))
            }
            if (answer != null) saveChat()
        }
    }

    /** Ends a reply or a recording, and keeps what there is of it. */
    fun stop() {
        stopped = true
    }

    fun report(problem: String?) = update { copy(problem = problem) }

    /** Clears [State.warning] and [State.report]. */
    fun dismiss() = update { copy(warning = null, report = null) }

    /** For when the process may end without notice. All else is saved as it happens. */
    fun saveDraft() = worker.execute { runCatching { savePlace() } }

    override fun close() {
        if (worker.isShutdown) return
        stop()
        saveDraft()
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
        update { copy(task = task, problem = null, warning = null) }
        worker.execute {
            val failure = runCatching(work).exceptionOrNull()
            val saving = runCatching { explained("The settings could not be saved.") { savePlace() } }.exceptionOrNull()
            archive.deleteUnusedMedia(state.chats, state.draft)
            update { copy(task = null, problem = (failure ?: saving)?.let(::readable) ?: problem) }
        }
    }

    /** While its picker is open, Android may end the app. The file then arrives while the last bundle loads again. */
    @Synchronized
    private fun startInTurn(task: Task, work: () -> Unit) {
        if (state.isIdle) start(task, work) else worker.execute { startInTurn(task, work) }
    }

    private fun restore() {
        val place = archive.readPlace()
        val saved = archive.readChats()
        val name = place.bundle?.takeIf { it in state.bundles }
        update { copy(bundle = name, processor = place.processor, settings = place.settings, chats = saved) }
        update { copy(draft = place.draft.copy(text = place.draft.text + draft.text)) }
        show(saved.firstOrNull { it.id == place.chat && it.bundle == name })
        isLoadUnfinished = place.isLoading
        if (place.isLoading) throw Problem("The app ended while $name was loading. Try the CPU, a shorter context or a smaller bundle.")
        load()
    }

    private fun savePlace() = archive.write(state.run { Place(bundle, chatId, processor, settings, draft, isLoadUnfinished) })

    private fun saveChat() {
        val newId = maxOf(System.currentTimeMillis(), (state.chats.firstOrNull()?.id ?: 0) + 1)
        val saved = state.run { SavedChat(chatId ?: newId, checkNotNull(bundle), turns, tokens) }
        update { copy(chatId = saved.id, chats = (chats.filter { it.id != saved.id } + saved).sortedByDescending { it.id }) }
        explained("The chat could not be saved.") { archive.write(saved) }
    }

    /** Null starts a new chat. */
    private fun show(saved: SavedChat?) {
        speaker?.forget()
        update { copy(chatId = saved?.id, turns = saved?.turns.orEmpty(), tokens = saved?.tokens ?: 0) }
    }

    private fun select(name: String?) {
        unload()
        show(null)
        isLoadUnfinished = false
        update { copy(bundle = name, draft = Prompt(draft.text)) }
    }

    private fun unload() {
        update { copy(abilities = null) }
        speaker.also { speaker = null }?.close()
    }

    private fun load(despiteMemory: Boolean = false) {
        val name = state.bundle ?: return
        val file = shelf.file(name)
        if (!file.isFile) {
            update { copy(bundles = shelf.names()) }
            throw Problem("The file of $name is missing. Add it again.")
        }
        val (stored, facts) = describe(file, name)
        val abilities = stored.copy(context = state.settings.context(stored.context))
        if (!facts.isForLiteRtLm) throw Problem(cannotChat(name))
        val needed = facts.memory.at(abilities.context)
        val free = device.freeMemory()
        if (needed > free && !despiteMemory) return update { copy(warning = memoryWarning(name, abilities.context, needed, free)) }

        isLoadUnfinished = true
        runCatching { savePlace() } // a full disk need not stop a chat
        try {
            speaker = openSpeaker(name, abilities, facts.options)
        } finally {
            isLoadUnfinished = false
            runCatching { savePlace() }
        }
        update { copy(abilities = abilities) }
    }

    private fun openSpeaker(name: String, abilities: Abilities, options: ReplyOptions): Speaker {
        val advice = if (state.processor == Processor.GPU) "Try the CPU." else "It may be damaged, or too large for this device."
        val model = explained("$name did not load on the ${state.processor}. $advice") {
            runtime.load(shelf.file(name), abilities, state.processor, shelf.cache(name))
        }
        val loaded = Speaker(model, abilities, options, state.settings)
        runCatching { explained(cannotChat(name)) { loaded.prepare(state.turns) } }.onFailure { loaded.close() }.getOrThrow()
        return loaded
    }

    private fun cannotChat(name: String) = "$name is not a model that LiteRT-LM can chat with."

    private fun describe(file: File, name: String): Pair<Abilities, BundleFacts> = try {
        runtime.describe(file) to readFacts(file)
    } catch (_: Exception) {
        throw Problem("$name is damaged or incomplete. Copy it to this device again.")
    }
}
