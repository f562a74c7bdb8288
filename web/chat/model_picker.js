// The choice of a chat's model, among those that the server offers and those on its disk.
import { call } from "../lib/api.js";
import { fill, h, messageOf, toast } from "../lib/dom.js";
import { shortName } from "../lib/format.js";
import { served, watchModel } from "../lib/model.js";

/** @returns {Promise<string[]>} */
async function modelNames() {
  /** @type {[{data: {id: string, parent?: string, abilities?: string[]}[]}, {models: {repo_id: string, supported: boolean}[]}]} */
  const [offered, library] = await Promise.all([call("/v1/models"), call("/library")]);
  const chats = (/** @type {{parent?: string, abilities?: string[]}} */ { parent, abilities = ["generate"] }) =>
    !parent && abilities.includes("generate");
  const others = offered.data.filter((row) => !chats(row)).map(({ id }) => id);
  const onDisk = library.models.filter(({ repo_id, supported }) => supported && !others.includes(repo_id));
  return [...offered.data.filter(chats).map(({ id }) => id), ...onDisk.map(({ repo_id }) => repo_id)];
}

/** @param {import("./conversation.js").Conversation} chat @param {AbortSignal} signal */
export function modelPicker(chat, signal) {
  const element = h("select", { class: "picker", "aria-label": "Model" });
  /** @type {string[]} */
  let names = [];
  function show() {
    const current = served.model?.name ?? "", all = [...new Set([current, ...names])];
    const isClear = (/** @type {string} */ name) =>
      all.every((other) => other === name || shortName(other) !== shortName(name));
    fill(
      element,
      all.map((value) =>
        h("option", { value, disabled: !value }, !value ? "No model" : isClear(value) ? shortName(value) : value)
      ),
    );
    element.value = element.title = current;
  }
  element.onchange = () =>
    chat.changeModel(element.value).catch((error) => toast(messageOf(error), "bad")).finally(show);
  watchModel(show, signal);
  // Without the list, the picker still names the model in use; the Models view reports what went wrong.
  modelNames().then((found) => (names = found, show()), () => {});
  return element;
}
