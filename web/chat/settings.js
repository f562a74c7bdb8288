// The dialog for a chat's own system prompt, adapter and sampling.
import { call, get } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { button, field, h, region, select } from "../lib/dom.js";
import { served } from "../lib/model.js";
import { exactNumber, settingControl, settingValue } from "../lib/settings.js";
import { recall } from "../lib/storage.js";
import { curveEditor } from "./curve.js";

/** Fields of a request. One that is absent is the server's.
 * @typedef {{model?: string, adapter?: string, adapter_paths?: Record<string, string>, enable_thinking?: boolean,
 *   curve?: {points: import("./curve.js").Point[]}} & Record<string, unknown>} Settings */

/** The setup that the last release's page kept for the whole browser. New chats start with it until one is saved.
 * @returns {{system: string, settings: Settings}} */
export function browserSetup() {
  const { system = "", fields = {}, think, useCurve, curve } = Object(recall("settings", {}));
  const given = Object.entries(fields).filter(([, text]) => text);
  const settings = Object.fromEntries(given.map(([name, text]) => [name, isNaN(text) ? text : exactNumber(text)]));
  if (think) settings.enable_thinking = true;
  if (useCurve && curve?.length) settings.curve = { points: curve };
  return { system, settings };
}

const UNSET = { max_tokens: "no limit", seed: "random" };

/** @param {import("../lib/settings.js").Setting} setting @param {Settings} settings */
function fieldFor(setting, settings) {
  // A request with a max_tokens of 0 only caches its prompt, which is of no use in a chat.
  const min = setting.name === "max_tokens" ? 1 : setting.min;
  const control = settingControl({ ...setting, min }, settings[setting.name]);
  if (setting.name in UNSET && !setting.value) control.setAttribute("placeholder", Object(UNSET)[setting.name]);
  control.oninput = () => settings[setting.name] = settingValue(setting, control);
  return field(setting.label, control);
}

/** The server mounts the chosen one from its folder, when a message needs it. @param {Settings} settings */
async function adapterChoice(settings) {
  const query = { model: served.model?.name ?? "" };
  /** @type {{adapters: {id: string, path: string, mounted?: boolean, default?: boolean}[]}[]} */
  const [mounted, available] = await Promise.all([get("/v1/adapters", query), get("/v1/adapters/available", query)]);
  const adapters = [...mounted.adapters, ...available.adapters.filter((entry) => !entry.mounted)];
  const usual = mounted.adapters.filter((entry) => entry.default).map(({ id }) => id).join("+") || "none";
  const ids = new Set(["none", usual, settings.adapter ?? usual, ...adapters.map(({ id }) => id)]);
  if (ids.size === 1) return null;
  const control = select([...ids].map((id) => [id, id]), settings.adapter ?? usual);
  control.onchange = () => {
    const chosen = adapters.find(({ id }) => id === control.value);
    settings.adapter = control.value;
    if (chosen) settings.adapter_paths = { ...settings.adapter_paths, [chosen.id]: chosen.path };
  };
  return field("Adapter", control);
}

function standingApprovals() {
  const path = "/api/settings/tool-approvals";
  const list = region(async () => {
    /** @type {{alwaysAllow: string[]}} */
    const { alwaysAllow } = await call(path);
    return alwaysAllow.map((tool) => {
      const revoke = () => call(path, { method: "DELETE", body: { tool } }).then(list.reload);
      const text = h("span", {}, h("code", {}, tool), " is always allowed");
      return h("div", { class: "row spread" }, text, button("Ask again", revoke));
    });
  });
  return list.element;
}

/** @param {import("../lib/settings.js").Setting} setting */
const isSwitch = (setting) => setting.name === "decoding";

/** @param {import("./conversation.js").Conversation} chat */
export async function editSettings(chat) {
  const prompt = h("textarea", { rows: 4, placeholder: "How the model should behave" }, chat.system);
  prompt.oninput = () => chat.system = prompt.value;
  const { diffusion, settings: rows = [], tools = [], workspace } = served.model ?? {};
  const fields = h("div", { class: "columns" }), curve = h("div", {});
  // A diffusion model has other settings while it decodes causally.
  const show = () => {
    const decoding = !diffusion ? "causal" : chat.settings.decoding ?? rows.find(isSwitch)?.value;
    for (const [row, element] of controls) element.hidden = (row.decoding ?? decoding) !== decoding;
    curve.hidden = decoding !== "causal";
  };
  const controls = new Map(rows.map((row) => [row, fieldFor(row, chat.settings)]));
  for (const [row, element] of controls) isSwitch(row) ? fields.prepend(element) : fields.append(element);
  fields.oninput = show;
  curve.append(curveEditor(chat.settings));
  show();
  await ask("Chat settings", [
    field("System prompt", prompt),
    region(() => adapterChoice(chat.settings)).element,
    fields,
    curve,
    tools.length > 0 &&
    h("p", { class: "muted" }, `Tools: ${tools.join(", ")}.`, workspace && ` Workspace: ${workspace}`),
    standingApprovals(),
  ]);
  await chat.saveSetup();
}
