// One chat: its messages, and the turn that is under way. A turn goes on while the user looks at another view.
import { call, events, get } from "../lib/api.js";
import { h, notice } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { chooseModel, isInUse, refreshModel, served } from "../lib/model.js";
import { remember } from "../lib/storage.js";
import { chatsChanged } from "./list.js";
import { assistantMessage, CallCard, userMessage, versionStepper } from "./message.js";
import { LiveReply } from "./reply.js";

/**
 * @typedef {import("./message.js").Message} Message
 * @typedef {{content?: string, images?: string[], files?: Message["files"], replace_from?: number}} Turn
 */

/** Those with a turn under way. @type {Map<string, Conversation>} */
const running = new Map();

/** Sends "change" when its id, its title, its settings, its messages or `busy` has changed. */
export class Conversation extends EventTarget {
  id = "";
  title = "New chat";
  system = "";
  /** @type {import("./settings.js").Settings} */
  settings = {};
  busy = false;
  element = h("div", { class: "messages", role: "log", "aria-label": "Messages" });
  /** @type {{message: Message, element?: Element}[]} */
  #shown = [];
  /** @type {Map<string, CallCard>} */
  #calls = new Map();
  /** @type {LiveReply | null} */
  #reply = null;
  #stopWanted = false;
  #cut = h("p", { class: "cut", role: "note" });

  /** @param {string} id */
  static async open(id) {
    const known = running.get(id);
    if (known) return known;
    const { session } = await get("/api/sessions/get", { id });
    const chat = Object.assign(new Conversation(), { id, system: session.system ?? "", settings: session.settings });
    chat.#show(session);
    return chat;
  }

  /** @param {{title: string, messages: Message[]}} session */
  #show({ title, messages }) {
    this.title = title;
    this.#shown = [];
    this.element.replaceChildren();
    for (const message of messages) this.#add(message);
    this.#changed();
  }

  lastStats() {
    return this.#shown.findLast(({ message }) => message.stats)?.message.stats;
  }

  /** Keeps the system prompt and the settings. A new chat's go with its first message. */
  async saveSetup() {
    this.#changed();
    if (this.id) {
      await call("/api/sessions/configure", { body: { id: this.id, system: this.system, settings: this.settings } });
    }
  }

  /** The settings for the model in use. An adapter was made for one model, and does not follow to another. */
  #settingsInUse() {
    const { model = "", adapter } = this.settings;
    return {
      ...this.settings,
      model: served.model?.given_name,
      adapter: !model || isInUse(model) ? adapter : undefined,
    };
  }

  /** @param {string} name */
  async changeModel(name) {
    this.settings.model ??= served.model?.given_name;
    if (!await chooseModel(name)) return;
    this.settings = this.#settingsInUse();
    await this.saveSetup();
  }

  /** Marks the messages that the newest reply was not shown. */
  #markCut() {
    const leftOut = this.lastStats()?.left_out ?? 0;
    this.#shown.forEach(({ element }, i) => element?.classList.toggle("left-out", i < leftOut));
    this.#cut.textContent = `The ${
      count(leftOut, "message")
    } above no longer fit the model's context, and were left out. They stay saved.`;
    if (leftOut) this.#shown[leftOut]?.element?.before(this.#cut);
    else this.#cut.remove();
  }

  #changed() {
    this.element.classList.toggle("busy", this.busy);
    this.#markCut();
    this.dispatchEvent(new Event("change"));
  }

  /** @param {Message} message */
  #add(message) {
    /** @type {Element | undefined} */
    let element;
    const stepper = versionStepper(message, async (version) => {
      this.#show((await call("/api/sessions/version", { body: { id: this.id, message: version } })).session);
      chatsChanged();
    });
    if (message.role === "tool") {
      this.#calls.get(message.tool_call_id ?? "")?.settle(message);
    } else if (message.role === "user") {
      element = userMessage(
        message,
        stepper,
        (content) => this.send({ content, images: message.images, files: message.files, replace_from: message.id }),
      );
    } else {
      const cards = (message.tool_calls ?? []).map((toolCall) => {
        const card = new CallCard(toolCall);
        this.#calls.set(toolCall.id, card);
        return card;
      });
      element = assistantMessage(message, stepper, cards, () => this.#regenerate(message));
    }
    if (element) this.element.append(element);
    this.#shown.push({ message, element });
  }

  /** From the user's message before it, so that tools are called afresh. @param {Message} reply */
  async #regenerate(reply) {
    const messages = this.#shown.map(({ message }) => message);
    const question = messages.findLastIndex(({ id, role }) => role === "user" && id < reply.id);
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
    remember("model", this.settings.model);
    if (!this.id) remember("settings", null); // this chat now holds what browserSetup gave it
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
    if (!served.model) throw new Error(served.problem || "Choose a model first.");
    this.busy = true;
    this.#stopWanted = false;
    this.#changed();
    const settings = { enable_thinking: false, ...this.#settingsInUse() };
    const body = { id: this.id || undefined, model: served.model?.name, system: this.system, settings, ...turn };
    const stream = events("/api/sessions/send", { body });
    try {
      const { id } = (await stream.next()).value;
      this.settings = settings;
      this.#accepted(id, turn);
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
