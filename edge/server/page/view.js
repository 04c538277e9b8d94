// What the page shows. Words reach the document only as text nodes, so they are never markup.

export const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Follows the end of the chat, unless the reader has scrolled away from it.
const scroller = byId("scroller");
let following = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  following = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
const follower = new ResizeObserver(() => {
  if (following) scroller.scrollTop = scroller.scrollHeight;
});
follower.observe(byId("log"));
follower.observe(scroller);

function player({ kind, file, url }) {
  if (kind === "image") return element("img", { src: url, alt: file.name });
  return element("audio", { src: url, controls: true, ariaLabel: file.name });
}

export class Turn {
  text = "";
  reasoning = "";
  #article = byId("turn").content.firstElementChild.cloneNode(true);

  constructor(role, text = "", attachments = []) {
    this.#article.className = role;
    this.#article.ariaBusy = String(role === "assistant");
    this.#part("h2").textContent = role === "user" ? "You" : "The model";
    this.#part(".media").append(...attachments.map(player));
    this.#part(".text").textContent = text;
    byId("log").append(this.#article);
    following = true;
  }

  add(text = "", reasoning = "") {
    const thought = this.#part("details");
    if (reasoning && !this.reasoning) Object.assign(thought, { hidden: false, open: true });
    const begun = /\S/.test(this.text);
    if (text && !begun) thought.open = false;
    if (reasoning) this.#part(".reasoning").append(reasoning);
    if (text) this.#part(".text").append(begun ? text : text.trimStart()); // some models open with a space
    this.text += text;
    this.reasoning += reasoning;
  }

  finish(note = "") {
    this.#part(".note").textContent = note;
    this.#article.normalize();
    this.#article.ariaBusy = "false";
  }

  remove() {
    this.#article.remove();
  }

  #part(selector) {
    return this.#article.querySelector(selector);
  }
}

export function showAttachments(attachments, remove) {
  const chip = (attachment) => {
    const { kind, file, url } = attachment;
    const button = element("button", { type: "button", className: "icon", ariaLabel: `Remove ${file.name}` }, "×");
    button.addEventListener("click", () => remove(attachment));
    const thumbnail = kind === "image" ? element("img", { src: url, alt: "" }) : "♪";
    return element("li", {}, thumbnail, element("span", {}, file.name), button);
  };
  byId("attachments").replaceChildren(...attachments.map(chip));
}

export function showContext(used, limit) {
  byId("context").hidden = false;
  Object.assign(byId("meter"), { max: limit, high: 0.9 * limit, optimum: 0, value: used });
  byId("used").textContent = `${used.toLocaleString("en")} / ${limit.toLocaleString("en")} tokens`;
}

export function showSpeed(rate, wait) {
  const parts = [rate > 0 && `${rate.toFixed(1)} tokens/s`, wait > 0 && `first in ${wait.toFixed(2)} s`];
  byId("speed").textContent = parts.filter(Boolean).join(" · ");
}

export function showError(message = "") {
  byId("error").textContent = message;
}
