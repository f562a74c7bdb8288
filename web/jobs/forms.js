// The forms that start jobs.
import { call, get } from "../lib/api.js";
import { empty, field, fill, form, h, select, submit } from "../lib/dom.js";
import { upload } from "../lib/files.js";
import { settingControl, settingValue } from "../lib/settings.js";
import { dataChoice } from "./data.js";

/**
 * @typedef {{id: string, label: string, description: string,
 *   fields: {name: string, type: string, label: string, required: boolean, default: string | number | null}[]}} Template
 */

/** @param {string} kind @param {object} body */
export async function start(kind, body) {
  location.hash = `#/jobs/${(await call(`/api/${kind}/submit`, { body })).job_id}`;
}

/** A choice among the downloaded models that gesso runs. */
async function modelChoice() {
  /** @type {{models: {repo_id: string, supported: boolean}[]}} */
  const { models } = await call("/library");
  return select(models.filter(({ supported }) => supported).map(({ repo_id }) => [repo_id, repo_id]));
}

const noModels = () => empty("First ", h("a", { href: "#/models" }, "download a model"), ".");

export async function quantizeForm() {
  const model = await modelChoice();
  if (!model.length) return noModels();
  const bits = select([2, 3, 4, 5, 6, 8].map((n) => [`${n}`, `${n} bits`]), "4");
  const group = select([32, 64, 128].map((n) => [`${n}`, `${n} weights`]), "64");
  return form(
    "stack",
    () => start("quantize", { model_id: model.value, bits: Number(bits.value), group_size: Number(group.value) }),
    field("Model", model),
    h("div", { class: "columns" }, field("Bits", bits), field("Group size", group)),
    h("div", { class: "row end" }, submit("Quantize")),
  );
}

/** A long text may be typed, or come from a file.
 * @param {Template["fields"][number]} input */
function templateControl({ label, type, required, default: value }) {
  if (type !== "textarea") {
    const control = h("input", { type, required, value });
    const read = () => control.value && (type === "number" ? Number : String)(control.value);
    return { parts: [field(label, control)], read };
  }
  const text = h("textarea", { rows: 5, required }, value), file = h("input", { type: "file" });
  file.onchange = () => text.disabled = Boolean(file.files?.length);
  const read = () => file.files?.length ? upload(file.files[0]) : text.value;
  return { parts: [field(label, text), field("Or a file", file)], read };
}

/** @param {Template} template */
function templateForm({ id, description, fields }) {
  const controls = fields.map(templateControl);
  async function inputs() {
    const values = await Promise.all(controls.map(({ read }) => read()));
    return Object.fromEntries(fields.flatMap(({ name }, i) => values[i] === "" ? [] : [[name, values[i]]]));
  }
  return form(
    "stack",
    async () => start("dataset", { template_id: id, inputs: await inputs() }),
    h("p", { class: "muted" }, description),
    controls.flatMap(({ parts }) => parts),
    h("div", { class: "row end" }, submit("Build the dataset")),
  );
}

export async function datasetForm() {
  /** @type {{templates: Template[]}} */
  const { templates } = await call("/api/dataset/templates");
  const forms = templates.map(templateForm), chosen = h("div", {}, forms[0]);
  const choice = select(templates.map(({ id, label }) => [id, label]));
  choice.onchange = () => fill(chosen, forms[choice.selectedIndex]);
  return h("div", { class: "stack" }, field("Template", choice), chosen);
}

export async function finetuneForm() {
  const [model, data, reply] = await Promise.all([modelChoice(), dataChoice(), call("/api/finetune/options")]);
  if (!model.length) return noModels();
  /** @type {import("../lib/settings.js").Setting[]} */
  const options = reply.options;
  const controls = options.map((option) => settingControl(option));
  const method = controls[options.findIndex(({ name }) => name === "method")];
  /** A field that still holds the last model's or method's default takes this one's. */
  async function showDefaults() {
    const asked = { model: model.value, method: method.value };
    // A pair that cannot be trained has no defaults, and says why when it is submitted.
    const fresh = await get("/api/finetune/options", asked).catch(() => null);
    if (!fresh || asked.model !== model.value || asked.method !== method.value) return;
    options.forEach((option, i) => {
      if (controls[i] === method) return;
      const { value } = options[i] = fresh.options[i];
      if (controls[i].value === String(option.value ?? "")) controls[i].value = value ?? "";
    });
  }
  model.onchange = method.onchange = showDefaults;
  await showDefaults();
  const given = () => Object.fromEntries(options.map((option, i) => [option.name, settingValue(option, controls[i])]));
  return form(
    "stack",
    () => start("finetune", { model_dir: model.value, data_dir: data.path.value, ...given() }),
    field("Base model", model),
    data.parts,
    h("div", { class: "columns" }, options.map(({ label }, i) => field(label, controls[i]))),
    h("div", { class: "row end" }, submit("Train")),
  );
}
