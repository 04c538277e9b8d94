// Which chats there are, and which of them is shown. The address names that one after its #.
//
// Whatever changes a chat calls `changed`. That saves it, and each part of the page then shows the new state.

import { Chat } from "./chat.js";
import * as database from "./database.js";
import { showError } from "./notices.js";
import { ofBrowser } from "./preferences.js";
import { erase, onSaved, recover, reportStorage, save, saveSoon, unsaved } from "./saving.js";

const SHOW_INTERVAL_MS = 40; // while a reply is written

const otherTabs = openChannel();
const views = [];
const answering = new Set(); // a reply goes on while another chat is shown
const deleted = new WeakSet();
let summaries = [];
let showTimer = null;
let opening = {}; // stands for the chat that is being read from the database, if any
let knownHash = location.hash; // the address as the page last read or wrote it

export let current = new Chat(ofBrowser.get("settings"));

function openChannel() {
  try {
    return new BroadcastChannel("edge-lm");
  } catch {
    return null; // a browser that refuses storage may refuse this too
  }
}

export function onChange(view) {
  views.push(view);
}

// The browser changes the address some time before it says so with `hashchange`. What the user chose must stay till then.
function nameInAddress() {
  if (opening || location.hash !== knownHash) return;
  knownHash = current.isEmpty ? "" : `#${current.id}`;
  if (location.hash !== knownHash) history.replaceState(null, "", knownHash || location.pathname);
}

export function show() {
  nameInAddress();
  for (const view of views) view(current);
}

export function changed(chat) {
  if (deleted.has(chat)) return;
  if (chat.running) answering.add(chat);
  else answering.delete(chat);
  save(chat);
  show();
}

// As `changed`, for each of a reply's many pieces.
export function progressed(chat) {
  if (deleted.has(chat)) return;
  saveSoon(chat);
  showTimer ??= setTimeout(() => {
    showTimer = null;
    show();
  }, SHOW_INTERVAL_MS);
}

// A new chat begins with the settings that were chosen last.
export function changeSettings(changes) {
  Object.assign(current.settings, changes);
  ofBrowser.set("settings", current.settings);
  changed(current);
}

const inMemory = () => [current, ...answering, ...unsaved];

// Each chat's id and title, newest first.
export function list() {
  const listed = new Map(summaries.map((summary) => [summary.id, summary]));
  for (const chat of inMemory()) {
    if (chat.isEmpty) listed.delete(chat.id);
    else listed.set(chat.id, chat);
  }
  return [...listed.values()].sort((first, second) => second.updated - first.updated);
}

export function startNew() {
  if (!current.isEmpty) history.pushState(null, "", location.pathname);
  knownHash = location.hash;
  opening = null;
  current = new Chat(ofBrowser.get("settings"));
  showError();
  show();
}

export async function remove(id) {
  for (const chat of inMemory().filter((chat) => chat.id === id)) {
    deleted.add(chat);
    answering.delete(chat);
    chat.running?.abort();
  }
  if (current.id === id) current = new Chat(ofBrowser.get("settings"));
  await erase(id);
  otherTabs?.postMessage(null);
  await refreshList();
}

async function refreshList() {
  try {
    summaries = await database.list();
  } catch (error) {
    reportStorage(error);
  }
  show();
}

async function load(id) {
  const { record, files } = await database.read(id).catch(() => ({}));
  if (!record) return null;
  const chat = new Chat();
  chat.restore(record, files);
  return chat;
}

async function openFromAddress() {
  knownHash = location.hash;
  const id = knownHash.slice(1);
  const ticket = (opening = {});
  const chat = id && (inMemory().find((chat) => chat.id === id) ?? (await load(id)));
  if (opening !== ticket) return; // another has been chosen since
  opening = null;
  current = chat || new Chat(ofBrowser.get("settings"));
  if (id && !chat) showError("That chat is not in this browser. It may have been deleted.");
  show();
}

// Takes on what another tab has saved. A chat with changes of its own is left alone, and is saved as a copy.
async function catchUp() {
  const [chat, revision] = [current, current.revision];
  const saved = await database.read(chat.id, chat.files).catch(() => null);
  const isUntouched = chat === current && chat.revision === revision && !chat.running && !unsaved.has(chat);
  if (saved && isUntouched && (saved.record?.revision ?? null) !== revision) {
    if (saved.record) chat.restore(saved.record, saved.files);
    else current = new Chat(chat.settings);
    if (!saved.record && chat.messages.length) showError("The chat was deleted in another tab.");
  }
  await refreshList();
}

export async function start() {
  await recover();
  addEventListener("hashchange", () => {
    showError();
    openFromAddress();
  });
  await openFromAddress();
  await refreshList();
  otherTabs?.addEventListener("message", catchUp);
  document.addEventListener("visibilitychange", () => document.hidden || catchUp()); // a tab in the back may sleep
}

onSaved((chat) => {
  // The chat may have left memory just now, and must not drop from the list until that has been read again.
  summaries = summaries.filter(({ id }) => id !== chat.id);
  if (!chat.isEmpty && !deleted.has(chat)) summaries.push({ id: chat.id, title: chat.title, updated: chat.updated });
  otherTabs?.postMessage(null);
  refreshList();
});
