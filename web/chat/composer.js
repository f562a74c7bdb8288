// The message box, with its images and buttons.
import { button, fill, form, h, icon, iconButton, toast } from "../lib/dom.js";
import { served, watchModel } from "../lib/model.js";
import { editSettings, saveSettings, settings } from "./settings.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** What was typed and not sent, by chat. @type {Map<string, {text: string, images: string[]}>} */
const unsent = new Map();

/** @param {File} file @returns {Promise<string>} */
const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

/** @param {import("./conversation.js").Conversation} chat @param {HTMLElement} dropZone @param {AbortSignal} signal */
export function composer(chat, dropZone, signal) {
  let { text, images } = unsent.get(chat.id) ?? { text: "", images: [] };
  unsent.delete(chat.id);
  const box = h("textarea", { rows: 1, "aria-label": "Message", placeholder: "Send a message", dir: "auto" }, text);
  const previews = h("div", { class: "row previews" });
  const picker = h("input", { type: "file", accept: IMAGE_TYPES.join(), multiple: true, hidden: true });
  const attach = iconButton("image", "Attach an image", () => picker.click());
  const think = button("Think", () => {
    settings.think = !settings.think;
    saveSettings();
    update();
  }, "toggle");
  const tune = iconButton("settings", "Chat settings", async () => chat.system = await editSettings(chat.system));
  const go = h("button", { type: "submit", class: "primary round", "aria-label": "Send" }, icon("send"));
  const stop = iconButton("stop", "Stop", () => chat.stop());
  stop.className = "primary round";
  const buttons = h("div", { class: "row" }, attach, tune, think, h("span", { class: "grow" }), go, stop);
  const element = form("composer", send, previews, box, buttons, picker);

  function update() {
    attach.hidden = !served.model?.images;
    think.hidden = !served.model?.thinks;
    think.ariaPressed = String(settings.think);
    go.disabled = !served.model || !(box.value.trim() || images.length);
    go.hidden = chat.busy;
    stop.hidden = !chat.busy;
  }

  /** @param {string[]} urls */
  function setImages(urls) {
    images = urls;
    const remove = (/** @type {number} */ index) => setImages(images.filter((_, i) => i !== index));
    fill(
      previews,
      images.map((src, i) =>
        h("div", {}, h("img", { src, alt: "Image to send" }), iconButton("close", "Remove the image", () => remove(i)))
      ),
    );
    update();
  }

  /** @param {FileList | null | undefined} files */
  async function addFiles(files) {
    for (const file of [...files ?? []]) {
      if (!served.model?.images) toast("This model takes no images.", "bad");
      else if (!IMAGE_TYPES.includes(file.type)) toast(`${file.name} is not a JPEG, PNG, WebP or GIF image.`, "bad");
      else {await dataUrl(file).then((url) =>
          setImages([...images, url]), () =>
          toast(`Cannot read ${file.name}.`, "bad"));}
    }
  }

  /** The box is emptied only once the message is saved. */
  async function send() {
    if (go.disabled || chat.busy) return;
    const content = box.value;
    await chat.send({ content, images });
    if (box.value.startsWith(content)) box.value = box.value.slice(content.length);
    setImages([]);
    box.focus();
  }

  box.oninput = update;
  box.onkeydown = (event) => {
    if (event.key === "Escape" && chat.busy) stop.click();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    element.requestSubmit();
  };
  box.onpaste = ({ clipboardData: data }) => data?.getData("text/plain") || addFiles(data?.files);
  picker.onchange = () => addFiles(picker.files).then(() => picker.value = "");
  dropZone.ondragover = dropZone.ondragleave = dropZone.ondrop = (event) => {
    if (!event.dataTransfer?.types.includes("Files")) return;
    event.preventDefault();
    element.classList.toggle("dropping", event.type === "dragover");
    if (event.type === "drop") addFiles(event.dataTransfer.files);
  };
  chat.addEventListener("change", update, { signal });
  signal.addEventListener("abort", () => unsent.set(chat.id, { text: box.value, images }));
  watchModel(update, signal);
  setImages(images);
  return { element, focus: () => box.focus() };
}
