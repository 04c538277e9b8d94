// Answers the page's requests. esbuild joins it with the library, whose loader cannot run in a module worker.

import { loadLiteRtLm } from "@litert-lm/core";
import { checkBundle } from "./bundle.js";
import { Chat } from "./chat.js";

const WASM = new URL("../node_modules/@litert-lm/core/wasm/", location.href).href; // seen from build/worker.js

let chat;

/**
 * Whether the page has pressed Stop. A busy worker receives no messages, but it can see that a URL was revoked.
 * A flag in a SharedArrayBuffer would do too, on a server that sends the headers for cross-origin isolation.
 */
function isRevoked(ticket) {
  const request = new XMLHttpRequest();
  request.open("GET", ticket, false);
  try {
    request.send();
    return false;
  } catch {
    return true;
  }
}

async function answer(request) {
  let ending;
  if (request.open) {
    await checkBundle(request.open);
    self.Module = { locateFile: (name) => WASM + name }; // or the library looks for its .wasm file beside the worker
    await loadLiteRtLm(WASM); // or it loads itself from a CDN
    chat = await Chat.open(request.open);
  } else if (request.clear) {
    await chat.clear();
  } else {
    ending = await chat.send(request.send, (piece) => postMessage({ piece }), () => isRevoked(request.ticket));
  }
  return { ending, used: chat.used, context: chat.context };
}

onmessage = async ({ data }) => {
  try {
    postMessage({ result: await answer(data) });
  } catch (error) {
    postMessage({ error: error.message || String(error) });
  }
};
