// The chat: its history, and what each control does.

import * as api from "./api.js";
import { kindsOf, partOf, read } from "./attachments.js";
import { byId, showAttachments, showContext, showError, showSpeed, Turn } from "./view.js";

const text = byId("text");
let model = null;
let history = [];
let attachments = [];
let running = null; // the reply's AbortController

const transcribes = () => model?.tasks.includes("transcription");

function refresh() {
  const hadFocus = [byId("send"), byId("stop")].includes(document.activeElement);
  byId("send").disabled = !model || !(attachments.length || (text.value.trim() && !transcribes()));
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  if (hadFocus) (running ? byId("stop") : text).focus();
  text.style.height = "auto";
  text.style.height = `${text.scrollHeight}px`;
}

function setAttachments(list) {
  attachments = list;
  showAttachments(list, (gone) => {
    setAttachments(attachments.filter((attachment) => attachment !== gone));
    text.focus();
  });
  refresh();
}

async function attach(files) {
  if (!model) return;
  showError();
  for (const file of files) {
    try {
      const attachment = await read(file, kindsOf(model));
      setAttachments([...attachments, attachment]);
    } catch (error) {
      showError(error.message);
    }
  }
}

function report(error) {
  if (error.code === "invalid_api_key") byId("login").showModal();
  else if (error.code === "context_length_exceeded") showError("This does not fit in the context. Shorten it, or start a new chat.");
  else showError(error instanceof api.ApiError ? error.message : "The server cannot be reached. Is it still running?");
}

async function connect(keyGiven = false) {
  try {
    model = await api.model();
  } catch (error) {
    byId("wrong-key").textContent = keyGiven ? "That is not the key." : "";
    return report(error);
  }
  showError();
  document.title = byId("model").textContent = model.id;
  byId("files").accept = kindsOf(model).map((kind) => `${kind}/*`).join();
  byId("attach").hidden = !kindsOf(model).length;
  if (transcribes()) {
    byId("greeting").textContent = "Attach a clip to get its words";
    byId("open-settings").hidden = true;
    Object.assign(text, { readOnly: true, value: "", placeholder: "Attach a clip" });
  } else if (!history.length) showContext(0, model.context_length);
  refresh();
}

function requestFor(message) {
  const number = (id) => (byId(id).value === "" ? null : Number(byId(id).value));
  const system = byId("system").value.trim() ? [{ role: "system", content: byId("system").value }] : [];
  const messages = [...system, ...history, message];
  return { model: model.id, messages, temperature: number("temperature"), max_tokens: number("limit") };
}

// Fills the turn, and returns a note on how it ended. The rate is the page's own until the server gives its figures.
async function generate(message, turn, signal) {
  let first = null;
  let note = "";
  for await (const { choices, usage, stats } of api.chat(requestFor(message), signal)) {
    const [now, count] = [performance.now() / 1000, usage.completion_tokens];
    turn.add(choices[0]?.delta.content, choices[0]?.delta.reasoning_content);
    showContext(usage.total_tokens, model.context_length);
    if (count) first ??= { now, count };
    if (stats) showSpeed(stats.decode_tok_s, stats.first_token_s);
    else if (first && now - first.now > 0.1) showSpeed((count - first.count) / (now - first.now));
    if (choices[0]?.finish_reason === "length") {
      note = usage.total_tokens < model.context_length ? "Reached the token limit." : "The context is full.";
    }
  }
  return note || (turn.text ? "" : "The model gave no answer.");
}

async function transcribe(clips, turn, signal) {
  for (const { file } of clips) {
    if (turn.text) turn.add("\n\n");
    for await (const { delta } of api.transcribe(file, signal)) turn.add(delta);
  }
  return turn.text.trim() ? "" : "No speech was heard.";
}

async function send() {
  if (running || byId("send").disabled) return;
  const [words, sent, chat] = [text.value, attachments, history];
  const parts = [...sent.map(partOf), ...(words ? [{ type: "text", text: words }] : [])];
  const message = { role: "user", content: sent.length ? parts : words };
  const [question, answer] = [new Turn("user", words, sent), new Turn("assistant")];
  const { signal } = (running = new AbortController());
  text.value = "";
  setAttachments([]);
  showError();
  showSpeed();
  let note = null;
  try {
    note = await (transcribes() ? transcribe(sent, answer, signal) : generate(message, answer, signal));
  } catch (error) {
    if (!signal.aborted) report(error);
    if (answer.text || answer.reasoning) note = signal.aborted ? "Stopped." : "Cut short.";
  }
  running = null;
  if (note !== null) {
    answer.finish(note);
    if (!transcribes()) chat.push(message, { role: "assistant", content: answer.text, reasoning: answer.reasoning || null });
  } else if (chat === history) {
    // Nothing came of the message, so it goes back to where it can be changed.
    question.remove();
    answer.remove();
    text.value = [words, text.value].filter(Boolean).join("\n");
    setAttachments([...sent, ...attachments]);
  }
  refresh();
}

function startAfresh() {
  running?.abort();
  history = [];
  byId("log").replaceChildren();
  showError();
  showSpeed();
  connect();
  text.focus();
}

function takeFiles(event, { files }) {
  if (!files.length) return;
  event.preventDefault();
  attach([...files]);
}

const on = (id, type, listener) => byId(id).addEventListener(type, listener);
on("composer", "submit", (event) => {
  event.preventDefault();
  send();
});
on("text", "input", refresh);
on("text", "keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
on("text", "paste", (event) => takeFiles(event, event.clipboardData));
on("stop", "click", () => running?.abort());
on("new", "click", startAfresh);
on("attach", "click", () => byId("files").click());
on("files", "change", ({ target }) => {
  attach([...target.files]);
  target.value = "";
});
on("open-settings", "click", () => byId("settings").showModal());
on("login", "submit", () => {
  api.setKey(byId("key").value);
  connect(true);
});
on("login", "cancel", () => showError("This server needs its key. Reload the page to give it."));
addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
addEventListener("keydown", ({ key }) => key === "Escape" && !document.querySelector("dialog[open]") && running?.abort());
connect();
