// The message box, with its attachments, its buttons, and how full the context is.
import { button, fill, form, h, icon, iconButton } from "../lib/dom.js";
import { pickFiles } from "../lib/files.js";
import { number, shortName } from "../lib/format.js";
import { isInUse, served, watchModel } from "../lib/model.js";
import { Attachments } from "./attachments.js";
import { modelPicker } from "./model_picker.js";
import { editSettings } from "./settings.js";

/** What was typed and not sent, by chat. @type {Map<string, {text: string, attached: Attachments}>} */
const unsent = new Map();

/** @param {import("./conversation.js").Conversation} chat */
function status(chat) {
  const { model: own = "", adapter = "none" } = chat.settings, stats = chat.lastStats(), { model } = served;
  if (!model) return [];
  if (own && !isInUse(own)) {
    const text = `This chat was with ${shortName(own)}. A new message goes to ${shortName(model.name)}.`;
    return [
      h("span", { class: "warning" }, text),
      button(`Load ${shortName(own)}`, () => chat.changeModel(own), "plain"),
    ];
  }
  const used = stats ? stats.prompt_tokens + stats.tokens : 0;
  return [
    adapter !== "none" && h("span", {}, `Adapter: ${adapter}`),
    used > 0 && h("progress", { value: used, max: model.context, "aria-label": "Context used" }),
    used > 0 && h("span", {}, `${number(used)} of ${number(model.context)} tokens of context`),
  ];
}

/** @param {import("./conversation.js").Conversation} chat @param {HTMLElement} dropZone @param {AbortSignal} signal */
export function composer(chat, dropZone, signal) {
  const { text, attached } = unsent.get(chat.id) ?? { text: "", attached: new Attachments() };
  unsent.delete(chat.id);
  const box = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Send a message", dir: "auto" }, text);
  const attach = iconButton("attach", "Attach files", async () => attached.add(await pickFiles({ multiple: true })));
  const think = button("Think", () => {
    chat.settings.enable_thinking = !chat.settings.enable_thinking;
    return chat.saveSetup();
  }, "toggle");
  const tune = iconButton("settings", "Chat settings", () => editSettings(chat));
  const picker = modelPicker(chat, signal), footer = h("footer", { class: "row status" });
  const go = h("button", { type: "submit", class: "primary round", "aria-label": "Send" }, icon("send"));
  const stop = iconButton("stop", "Stop", () => chat.stop());
  stop.className = "primary round";
  const buttons = h("div", { class: "row" }, attach, tune, think, h("span", { class: "grow" }), picker, go, stop);
  const element = form("composer", send, attached.element, box, buttons);

  function update() {
    think.hidden = !served.model?.thinks;
    think.ariaPressed = String(Boolean(chat.settings.enable_thinking));
    go.disabled = !served.model || attached.reading > 0 ||
      !(box.value.trim() || attached.images.length || attached.files.length);
    go.hidden = picker.disabled = chat.busy;
    stop.hidden = !chat.busy;
    fill(footer, status(chat));
  }

  /** The box is emptied only once the message is saved. */
  async function send() {
    if (go.disabled || chat.busy) return;
    const content = box.value, images = [...attached.images], files = [...attached.files];
    await chat.send({ content, images, files });
    if (box.value.startsWith(content)) box.value = box.value.slice(content.length);
    attached.set(
      attached.images.filter((url) => !images.includes(url)),
      attached.files.filter((file) => !files.includes(file)),
    );
    box.focus();
  }

  box.oninput = attached.changed = update;
  box.onkeydown = (event) => {
    if (event.key === "Escape" && chat.busy) stop.click();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    element.requestSubmit();
  };
  box.onpaste = ({ clipboardData: data }) => data?.getData("text/plain") || attached.add(data?.files ?? []);
  dropZone.ondragover = dropZone.ondragleave = dropZone.ondrop = (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    element.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") attached.add(event.dataTransfer.files);
  };
  chat.addEventListener("change", update, { signal });
  signal.addEventListener("abort", () => unsent.set(chat.id, { text: box.value, attached }));
  watchModel(update, signal);
  return { parts: [element, footer], focus: () => box.focus() };
}
