// How replies are made. These settings belong to the browser, and one that is left empty is the server's.
import { call } from "../lib/api.js";
import { ask } from "../lib/dialog.js";
import { button, field, h, region, select } from "../lib/dom.js";
import { served } from "../lib/model.js";
import { recall, remember } from "../lib/storage.js";

/** @typedef {{x_pct: number, y_pct: number}} CurvePoint */

/** @type {{fields: Record<string, string>, system: string, think: boolean, useCurve: boolean, curve: CurvePoint[]}} */
export const settings = { fields: {}, system: "", think: false, useCurve: false, curve: [], ...recall("settings", {}) };
export const saveSettings = () => remember("settings", settings);

/** An adapter is mounted on one model, so the choice is not kept. */
let adapter = { model: "", id: "" };
const chosenAdapter = () => adapter.model === served.model?.name ? adapter.id : "";

/** A request's fields. One with `diffusion` set is only for that kind of model, or only for the other.
 * @type {{name: string, label: string, diffusion?: boolean, choices?: string[], min?: number, max?: number, step?: 1}[]} */
const fields = [
  { name: "temperature", label: "Temperature" },
  { name: "max_tokens", label: "Most tokens", min: 1, step: 1 },
  { name: "seed", label: "Seed", step: 1 },
  { name: "top_p", label: "Top-p", diffusion: false, max: 1 },
  { name: "top_k", label: "Top-k", diffusion: false, step: 1 },
  { name: "min_p", label: "Min-p", diffusion: false, max: 1 },
  { name: "repetition_penalty", label: "Repetition penalty", diffusion: false },
  { name: "diffusion_sampler", label: "Sampler", diffusion: true, choices: ["confidence-threshold", "entropy-bound"] },
  { name: "diffusion_threshold", label: "Reveal threshold", diffusion: true, max: 1 },
  { name: "entropy_bound", label: "Entropy bound", diffusion: true },
  { name: "max_denoising_steps", label: "Most steps a block", diffusion: true, min: 1, step: 1 },
  { name: "max_canvas_length", label: "Widest canvas", diffusion: true, min: 1, step: 1 },
];

const fieldsOfModel = () => fields.filter(({ diffusion }) => diffusion !== !served.model?.diffusion);

/** A seed may have more digits than a number holds. @param {string} text */
const exactNumber = (text) => /^[1-9]\d+$/.test(text) && Object(JSON).rawJSON?.(text) || Number(text);

/** The settings as members of a request. */
export function requestFields() {
  const given = fieldsOfModel().filter(({ name }) => settings.fields[name]);
  return {
    ...Object.fromEntries(
      given.map(({ name, choices }) => [name, (choices ? String : exactNumber)(settings.fields[name])]),
    ),
    chat_template_kwargs: { enable_thinking: settings.think },
    curve: settings.useCurve && settings.curve.length ? { points: settings.curve } : undefined,
    adapter: chosenAdapter() || undefined,
  };
}

/** @param {(typeof fields)[number]} row */
function fieldFor({ name, label, choices, min = 0, max, step }) {
  const value = settings.fields[name];
  const control = choices
    ? select([["", "default"], ...choices.map((choice) => /** @type {[string, string]} */ ([choice, choice]))], value)
    : h("input", { type: "number", placeholder: "default", value, min, max, step: step ?? "any" });
  control.oninput = () => settings.fields[name] = control.validity.valid ? control.value : "";
  return field(label, control);
}

/** One that is on disk is mounted when it is chosen. */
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
