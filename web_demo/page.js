// The screen. The model runs in worker.js, because the library holds its thread until a reply has ended.

const element = (id) => document.getElementById(id);
const ENDINGS = { done: "", stopped: " Stopped.", full: " The context is full: start a new chat." };

let worker;
let ticket; // a reply goes on while this URL can be read

/** Sends the worker one request. Resolves with its result, and passes the pieces of a reply to `onPiece`. */
function ask(request, onPiece) {
  return new Promise((resolve, reject) => {
    worker.onerror = (event) => reject(new Error(event.message ?? "The worker did not load: run `npm start`."));
    worker.onmessage = ({ data }) => {
      if (data.piece) onPiece(data.piece);
      else if (data.error) reject(new Error(data.error));
      else resolve(data.result);
    };
    worker.postMessage(request);
  });
}

/** Shows a status, and enables only the controls that are named. */
function show(status, enabled, problem = "") {
  element("status").textContent = status;
  element("problem").textContent = problem;
  for (const id of ["file", "send", "stop", "clear"]) element(id).disabled = !enabled.includes(id);
}

function showReady({ used, context, ending = "done" }) {
  const enabled = ending === "full" ? ["file", "clear"] : ["file", "clear", "send"];
  show(`${used} of ${context} tokens used.${ENDINGS[ending]}`, enabled);
}

function add(parent, tag, className) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

function addTurn(role) {
  const article = add(element("log"), "article", role);
  const thought = add(article, "p", "thought");
  const text = add(article, "p", "text");
  return {
    remove: () => article.remove(),
    write(piece) {
      // `append` makes a string into a text node, so nothing that a model or a user writes is read as HTML.
      thought.append(piece.thought ?? "");
      text.append(piece.text);
      element("log").scrollTop = element("log").scrollHeight;
    },
  };
}

element("file").onchange = async () => {
  const [file] = element("file").files;
  if (!file) return;
  worker?.terminate(); // WebAssembly gives its memory back in no other way
  worker = new Worker("build/worker.js");
  element("log").replaceChildren();
  show(`Loading ${file.name}…`, []);
  try {
    showReady(await ask({ open: file }));
  } catch (error) {
    worker.terminate();
    element("file").value = "";
    show("Choose another bundle.", ["file"], error.message);
  }
};

element("form").onsubmit = async (event) => {
  event.preventDefault();
  const text = element("message").value;
  if (!text.trim()) return;
  element("message").value = "";
  const question = addTurn("user");
  const reply = addTurn("assistant");
  question.write({ text });
  ticket = URL.createObjectURL(new Blob());
  show("Writing…", ["stop"]);
  try {
    showReady(await ask({ send: text, ticket }, reply.write));
  } catch (error) {
    question.remove();
    reply.remove();
    element("message").value ||= text;
    show("The message was taken back.", ["file", "clear", "send"], error.message);
  } finally {
    URL.revokeObjectURL(ticket);
  }
};

element("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  element("send").click();
};

element("stop").onclick = () => {
  URL.revokeObjectURL(ticket);
  show("Stopping…", []);
};

element("clear").onclick = async () => {
  element("log").replaceChildren();
  show("Starting a new chat…", []);
  try {
    showReady(await ask({ clear: true }));
  } catch (error) {
    show("Choose a bundle again.", ["file"], error.message);
  }
};
