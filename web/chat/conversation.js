// One chat: its messages, and the turn that is under way. A turn goes on while the user looks at another view.
import { call, events, get } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { h, notice } from "../lib/dom.js";
import { refreshModel } from "../lib/model.js";
import { chatsChanged } from "./list.js";
import { assistantMessage, CallCard, userMessage } from "./message.js";
import { LiveReply } from "./reply.js";
import { requestFields, settings } from "./settings.js";

/**
 * @typedef {import("./message.js").Message} Message
 * @typedef {{content?: string, images?: string[], replace_from?: number}} Turn
 */

/** Those with a turn under way. @type {Map<string, Conversation>} */
const running = new Map();

/** Sends "change" when its id, its title or `busy` has changed. */
export class Conversation extends EventTarget {
  id = "";
  title = "New chat";
  system = settings.system;
  busy = false;
  element = h("div", { class: "messages", role: "log", "aria-label": "Messages" });
  /** @type {{message: Message, element?: Element}[]} */
  #shown = [];
  /** @type {Map<string, CallCard>} */
  #calls = new Map();
  /** @type {LiveReply | null} */
  #reply = null;
  #stopWanted = false;

  /** @param {string} id */
  static async open(id) {
    const known = running.get(id);
    if (known) return known;
    const { session } = await get("/api/sessions/get", { id });
    const chat = Object.assign(new Conversation(), { id, title: session.title, system: session.system ?? "" });
    for (const message of session.messages) chat.#add(message);
    return chat;
  }

  #changed() {
    this.element.classList.toggle("busy", this.busy);
    this.dispatchEvent(new Event("change"));
  }

  /** @param {Message} message */
  #add(message) {
    /** @type {Element | undefined} */
    let element;
    if (message.role === "tool") {
      this.#calls.get(message.tool_call_id ?? "")?.settle(message);
    } else if (message.role === "user") {
      element = userMessage(
        message,
        (content) => this.send({ content, images: message.images, replace_from: message.id }),
      );
    } else {
      const cards = (message.tool_calls ?? []).map((toolCall) => {
        const card = new CallCard(toolCall);
        this.#calls.set(toolCall.id, card);
        return card;
      });
      element = assistantMessage(message, cards, () => this.#regenerate(message));
    }
    if (element) this.element.append(element);
    this.#shown.push({ message, element });
  }

  /** From the user's message before it, so that tools are called afresh. @param {Message} reply */
  async #regenerate(reply) {
    const messages = this.#shown.map(({ message }) => message);
    const question = messages.findLastIndex(({ id, role }) => role === "user" && id < reply.id);
    if (
      reply !== messages.at(-1) &&
      !await ask("Regenerate this reply?", "All that follows it is replaced.", "Regenerate")
    ) return;
    await this.send({ replace_from: messages[question + 1].id });
  }

  #beginReply() {
    this.#reply ??= new LiveReply();
    if (!this.#reply.element.parentNode) this.element.append(this.#reply.element);
    return this.#reply;
  }

  #endReply() {
    this.#reply?.element.remove();
    this.#reply = null;
  }

  /** The server has taken the turn. @param {string} id @param {Turn} turn */
  #accepted(id, { content, replace_from = Infinity }) {
    if (!this.id) this.title = [...content || this.title].slice(0, 80).join("");
    running.set(this.id = id, this);
    this.element.querySelector(":scope > .notice")?.remove();
    while ((this.#shown.at(-1)?.message.id ?? 0) >= replace_from) this.#shown.pop()?.element?.remove();
    this.#beginReply();
    this.#changed();
    chatsChanged();
  }

  /** @param {ReturnType<typeof events>} stream */
  async #follow(stream) {
    try {
      if (this.#stopWanted) await this.stop();
      for await (const event of stream) {
        if (event.type === "error") throw new Error(event.error);
        if (event.type === "text" || event.type === "thought") this.#beginReply().write(event.type, event.text);
        if (event.type === "draft") this.#beginReply().draw(event.draft);
        if (event.type === "approval") {
          this.#endReply();
          const body = { id: this.id, call_id: event.call.id };
          this.#calls.get(body.call_id)?.ask((answer) => call("/api/sessions/approve", { body: { ...body, answer } }));
        }
        if (event.type === "message") {
          this.#endReply();
          this.#add(event.message);
          if (event.message.role !== "assistant") this.#beginReply();
        }
      }
    } catch (error) {
      this.element.append(notice(error));
      refreshModel();
    }
    this.#endReply();
    running.delete(this.id);
    this.busy = false;
    this.#changed();
  }

  /** Resolves once the server has taken the turn. If it throws, nothing has changed. @param {Turn} turn */
  async send(turn) {
    if (this.busy) throw new Error("Wait for the reply, or stop it.");
    this.busy = true;
    this.#stopWanted = false;
    this.#changed();
    const body = { id: this.id || undefined, system: this.system, ...turn, ...requestFields() };
    const stream = events("/api/sessions/send", { body });
    try {
      this.#accepted((await stream.next()).value.id, turn);
    } catch (error) {
      this.busy = false;
      this.#changed();
      throw error;
    }
    this.#follow(stream);
  }

  async stop() {
    this.#stopWanted = true;
    if (running.has(this.id)) await call("/api/sessions/stop", { body: { id: this.id } });
  }
}
