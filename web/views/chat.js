// The Chat view: #/chat for a new chat, and #/chat/ID for a saved one.
import { composer } from "../chat/composer.js";
import { Conversation } from "../chat/conversation.js";
import { chatsChanged } from "../chat/list.js";
import { browserSetup } from "../chat/settings.js";
import { starters } from "../chat/starters.js";
import { call, get } from "../lib/api.js";
import { ask, askForText } from "../lib/dialog.js";
import { button, fill, h, iconButton, loading } from "../lib/dom.js";
import { saveFile } from "../lib/files.js";
import { lastModel, served, wantModel, watchModel } from "../lib/model.js";

const OPENERS = ["Tell me a story.", "Why is the sky blue?", "Write a C function that adds two numbers."];
const NEAR_THE_END_PX = 60;

/** What the next new chat starts with. @type {import("../chat/settings.js").Settings} */
let preset = {};

/** @param {import("../chat/settings.js").Settings} settings */
export function beginChat(settings) {
  preset = settings;
  location.hash = "#/chat";
}

/** @param {Conversation} chat */
function welcome(chat) {
  const { model, problem } = served;
  if (problem) return loading(problem);
  if (!model) {
    return [
      h("h2", {}, "No model yet"),
      h("p", {}, "Download the DiffusionGemma that suits this machine, or pick another model."),
      ...starters(),
      h("a", { class: "button primary", href: "#/models" }, "Choose a model"),
    ];
  }
  return [
    h("h2", {}, "A blank canvas"),
    h(
      "p",
      {},
      model.diffusion
        ? "This model writes a block at a time. Watch it resolve out of noise."
        : "Ask anything. Your chats are kept on this server.",
    ),
    h("div", { class: "row" }, OPENERS.map((content) => button(content, () => chat.send({ content })))),
  ];
}

/** @param {Conversation} chat @param {() => void} renamed */
function actions(chat, renamed) {
  async function rename() {
    const title = await askForText("Rename this chat", "Title", { value: chat.title, maxlength: 80, required: true });
    if (!title) return;
    await call("/api/sessions/rename", { body: { id: chat.id, title } });
    chat.title = title;
    renamed();
    chatsChanged();
  }
  async function exportChat() {
    const { id } = chat, name = `chat-${id.slice(0, 8)}`, path = "/api/sessions/export";
    const asJson = async () =>
      saveFile(`${name}.json`, JSON.stringify({ ...await get(path, { id }), ok: undefined }, null, 2));
    const asMarkdown = async () => saveFile(`${name}.md`, (await get(path, { id, format: "markdown" })).markdown);
    await ask("Export this chat", [
      h("p", {}, "Both hold every version of its messages. The JSON file can be imported again."),
      h("div", { class: "row" }, button("JSON", asJson), button("Markdown", asMarkdown)),
    ]);
  }
  async function remove() {
    if (!await ask("Delete this chat?", "This cannot be undone.", "Delete")) return;
    await chat.stop();
    await call("/api/sessions/delete", { body: { id: chat.id } });
    location.hash = "#/chat";
    chatsChanged();
  }
  return h(
    "div",
    { class: "row" },
    iconButton("edit", "Rename", rename),
    iconButton("download", "Export", exportChat),
    iconButton("trash", "Delete", remove),
  );
}

/** Follows the end of the messages, unless the user has scrolled up from it.
 * @param {HTMLElement} pane @param {HTMLElement} content @param {AbortSignal} signal */
function followEnd(pane, content, signal) {
  let following = true, lastTop = 0, lastHeight = 0;
  pane.onscroll = () => {
    if (pane.scrollHeight - pane.scrollTop - pane.clientHeight < NEAR_THE_END_PX) following = true;
    // A canvas that gives way to its text moves the pane up too, but then the height has changed.
    else if (pane.scrollTop < lastTop && pane.scrollHeight === lastHeight) following = false;
    lastTop = pane.scrollTop;
  };
  const observer = new ResizeObserver(() => {
    lastHeight = pane.scrollHeight;
    if (following) pane.scrollTo(0, lastHeight);
  });
  observer.observe(content);
  observer.observe(pane);
  signal.addEventListener("abort", () => observer.disconnect());
  return () => {
    following = true;
    lastTop = 0; // a reply that makes way for its next version moves the pane up
  };
}

/** @type {import("../app.js").View} */
export async function showChat(root, id, signal) {
  fill(root, loading());
  const chat = id ? await Conversation.open(id) : Object.assign(new Conversation(), browserSetup());
  if (!id) Object.assign(chat.settings, preset);
  preset = {};
  if (signal.aborted) return;
  wantModel(chat.settings.model || lastModel());
  const title = h("h1", { dir: "auto" }), greeting = h("div", { class: "welcome" }), tools = actions(chat, update);
  const pane = h("div", { class: "pane" }, greeting, chat.element);
  const box = composer(chat, root, signal);
  const followAgain = followEnd(pane, chat.element, signal);

  function update() {
    title.textContent = chat.title;
    document.title = `${chat.title} · gesso`;
    title.hidden = tools.hidden = !chat.id;
    greeting.hidden = Boolean(chat.id);
    if (chat.id) history.replaceState(null, "", `#/chat/${chat.id}`);
    if (chat.busy) followAgain();
  }
  chat.addEventListener("change", update, { signal });
  watchModel(() => fill(greeting, welcome(chat)), signal);
  update();
  fill(root, h("header", { class: "row spread" }, title, tools), pane, box.parts);
  if (matchMedia("(pointer: fine)").matches) box.focus();
}
