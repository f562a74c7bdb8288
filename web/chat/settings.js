// How replies are made. These settings belong to the browser, and one that is left empty is the server's.
import { call } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { button, field, h, region, select } from "../lib/dom.js";
import { served } from "../lib/model.js";
import { settingControl, settingFields } from "../lib/settings.js";
import { recall, remember } from "../lib/storage.js";

/** @typedef {{x_pct: number, y_pct: number}} CurvePoint */

/** @type {{fields: Record<string, string>, system: string, think: boolean, useCurve: boolean, curve: CurvePoint[]}} */
export const settings = { fields: {}, system: "", think: false, useCurve: false, curve: [], ...recall("settings", {}) };
export const saveSettings = () => remember("settings", settings);

/** An adapter is mounted on one model, so the choice is not kept. */
let adapter = { model: "", id: "" };
const chosenAdapter = () => adapter.model === served.model?.name ? adapter.id : "";

const fieldsOfModel = () => served.model?.settings ?? [];

/** The settings as members of a request. */
export function requestFields() {
  return {
    ...settingFields(fieldsOfModel(), ({ name }) => settings.fields[name]),
    chat_template_kwargs: { enable_thinking: settings.think },
    curve: settings.useCurve && settings.curve.length ? { points: settings.curve } : undefined,
    adapter: chosenAdapter() || undefined,
  };
}

/** @param {import("../lib/settings.js").Setting} setting */
function fieldFor(setting) {
  // A request with a max_tokens of 0 only caches its prompt, which is of no use in a chat.
  const min = setting.name === "max_tokens" ? 1 : setting.min;
  const control = settingControl({ ...setting, min }, settings.fields[setting.name]);
  control.oninput = () => settings.fields[setting.name] = control.validity.valid ? control.value : "";
  return field(setting.label, control);
}

/** An adapter that is only on disk is mounted when it is chosen. */
async function adapterChoice() {
  /** @type {{adapters: {id: string, path: string, mounted?: boolean}[]}[]} */
  const [mounted, available] = await Promise.all([call("/v1/adapters"), call("/v1/adapters/available")]);
  const unmounted = available.adapters.filter((entry) => !entry.mounted);
  const ids = [...mounted.adapters, ...unmounted].map(({ id }) => /** @type {[string, string]} */ ([id, id]));
  if (!ids.length) return null;
  const control = select([["", "default"], ["none", "none"], ...ids], chosenAdapter());
  control.onchange = async () => {
    const wanted = unmounted.find(({ id }) => id === control.value);
    try {
      if (wanted) await call("/v1/adapters", { body: { id: wanted.id, path: wanted.path } });
      adapter = { model: served.model?.name ?? "", id: control.value };
      control.setCustomValidity("");
    } catch (error) {
      control.value = chosenAdapter();
      control.setCustomValidity(Object(error).message);
      control.reportValidity();
    }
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

/** Resolves to the system prompt, which belongs to the chat. @param {string} system */
export async function editSettings(system) {
  const prompt = h("textarea", { rows: 4, placeholder: "How the model should behave" }, system);
  const curve = h("input", { type: "checkbox", checked: settings.useCurve });
  curve.onchange = () => settings.useCurve = curve.checked;
  const { diffusion, tools = [], workspace } = served.model ?? {};
  await ask("Chat settings", [
    field("System prompt", prompt),
    h("div", { class: "columns" }, fieldsOfModel().map(fieldFor)),
    !diffusion && settings.curve.length > 0 && h("label", { class: "row" }, curve, "Sample with the drawn curve"),
    region(adapterChoice).element,
    tools.length > 0 &&
    h("p", { class: "muted" }, `Tools: ${tools.join(", ")}.`, workspace && ` Workspace: ${workspace}`),
    standingApprovals(),
  ]);
  if (prompt.value !== system) settings.system = prompt.value;
  saveSettings();
  return prompt.value;
}
