// The server's routes. The key lasts as long as the tab.

// Several people may use the page with one key. The salt keeps what the server caches of their chats apart.
const cacheSalt = crypto.getRandomValues(new Uint32Array(8)).join("-");

export class ApiError extends Error {
  constructor(message, code) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.code = code;
  }
}

export function setKey(key) {
  sessionStorage.setItem("key", key);
}

async function call(route, { headers = {}, ...options } = {}) {
  const key = sessionStorage.getItem("key");
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(`v1/${route}`, { headers, ...options });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.message ?? `the server answered with status ${response.status}`, error?.code);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (rest + read.value).split("\n\n");
    rest = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new ApiError(event.error.message, event.error.code);
      yield event;
    }
  }
}

export async function model() {
  return (await (await call("models")).json()).data[0];
}

export async function* chat(fields, signal) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ ...fields, cache_salt: cacheSalt, stream: true, stream_options: options });
  const headers = { "Content-Type": "application/json" };
  yield* events(await call("chat/completions", { method: "POST", headers, body, signal }));
}

export async function* transcribe(file, signal) {
  const body = new FormData();
  body.set("file", file);
  body.set("stream", "true");
  yield* events(await call("audio/transcriptions", { method: "POST", body, signal }));
}
