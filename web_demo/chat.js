// A chat with a bundle, which works around the faults of @litert-lm/core 0.17.1. It holds its thread, so use a worker.

import { Backend, Engine } from "@litert-lm/core";

const TOO_LONG = /Input token ids are too long|exceeds available state entries/;
const REFUSED = /Failed to invoke the compiled model/;

export class Chat {
  /** The tokens that the chat takes, of its `context`. */
  used = 0;
  #engine;
  #sampler;
  #history = [];
  #conversation;

  /** `model` is a File, a Blob or a URL. */
  static async open(model) {
    const engine = await Engine.create({ model, backend: Backend.CPU }); // the default backend refuses the bundle
    // A seed that is passed alone is ignored. A session tells the bundle's sampling, to pass with it.
    const session = await engine.createSession();
    const sampler = session.config.samplerParams;
    await session.delete();
    return new Chat(engine, sampler);
  }

  constructor(engine, sampler) {
    this.#engine = engine;
    this.#sampler = sampler;
    this.context = engine.settings.mainExecutorSettings.maxNumTokens;
  }

  /**
   * Passes each `{ text, thought }` of the reply to `onPiece`, and asks `shouldStop` after each.
   * Resolves with "done", "stopped" or "full". A message that fails is left out of the chat.
   */
  async send(text, onPiece, shouldStop = () => false) {
    const message = { role: "user", content: text };
    const isContinued = this.#conversation !== undefined;
    let reply;
    try {
      this.#conversation ??= await this.#openConversation();
      reply = await this.#stream(message, onPiece, shouldStop);
    } catch (error) {
      await this.#closeConversation();
      // To drop a thought the library goes back, which a recurrent layer or a ring may refuse. A new conversation need not.
      if (isContinued && REFUSED.test(error.message)) return this.send(text, onPiece, shouldStop);
      if (!TOO_LONG.test(error.message)) throw error;
      throw new Error(`The message does not fit in the context of ${this.context} tokens. Shorten it, or start a new chat.`);
    }
    this.#history.push(message, { role: "assistant", content: reply.text });
    this.used = await this.#conversation.getTokenCount();
    if (reply.stopped) await this.#closeConversation();
    if (this.used >= this.context) return "full"; // the library ends such a reply as if it were complete
    return reply.stopped ? "stopped" : "done";
  }

  /** Starts a new chat. */
  async clear() {
    await this.#closeConversation();
    this.#history = [];
    this.used = 0;
  }

  #openConversation() {
    const seed = Math.floor(Math.random() * 2 ** 31); // the library's is always 0, so every chat would sample alike
    return this.#engine.createConversation({
      sessionConfig: { samplerParams: { ...this.#sampler, seed } },
      preface: { messages: this.#history },
      filterChannelContentFromKvCache: true, // or earlier thoughts stay in the context
    });
  }

  /** After a cancel or an error, a conversation fails every message. `send` opens another from the history. */
  async #closeConversation() {
    await this.#conversation?.delete();
    this.#conversation = undefined;
  }

  /**
   * On a CPU, `sendMessageStreaming` gives nothing until the reply has ended, since the engine never yields.
   * So this calls the two private bindings beneath it, whose callback runs at each token.
   */
  async #stream(message, onPiece, shouldStop) {
    const reply = { text: "", stopped: false };
    let failure;
    await this.#conversation.conversation.sendMessageAsync(JSON.stringify(message), (json, _isDone, error) => {
      if (reply.stopped) return;
      failure ||= error;
      if (!json) return;
      const { content = [], channels = {} } = JSON.parse(json);
      const text = content.map((part) => part.text ?? "").join("");
      reply.text += text;
      onPiece({ text, thought: channels.thought });
      reply.stopped = shouldStop();
      if (reply.stopped) this.#conversation.cancel();
    });
    await this.#engine.engine.waitUntilDone();
    if (failure) throw new Error(failure);
    return reply;
  }
}
