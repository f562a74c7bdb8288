// The forms that start jobs.
import { call } from "../lib/api.js";
import { empty, field, fill, form, h, select, submit } from "../lib/dom.js";
import { settingControl, settingFields } from "../lib/settings.js";

/**
 * @typedef {{id: string, label: string, description: string,
 *   fields: {name: string, type: string, label: string, required: boolean, default: string | number | null}[]}} Template
 */

/** @param {string} kind @param {object} body */
async function start(kind, body) {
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

/** A file's bytes go as they are, so that the server reads it as it reads any other.
 * @param {File} file @returns {Promise<{name: string, base64: string}>} */
const upload = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, base64: `${reader.result}`.replace(/^.*base64,|^data:$/, "") });
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });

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

/** A field for a folder of data, which offers those that jobs have built and says what the chosen one holds. */
async function dataChoice() {
  /** @type {{jobs: {status: string, output_path: string}[]}} */
  const { jobs } = await call("/api/jobs?kind=dataset");
  const built = jobs.filter(({ status }) => status === "done").map(({ output_path }) => output_path);
  const path = h("input", {
    required: true,
    list: "built-datasets",
    value: built[0],
    placeholder: "a JSONL, JSON, CSV or text file, or a folder with train.jsonl",
  });
  const summary = h("small", { class: "muted", role: "status" });
  path.onchange = async () => {
    const asked = path.value;
    const text = asked && await call("/api/finetune/inspect-dataset", { body: { path: asked } }).then(
      ({ n_train, n_valid, format, description }) =>
        `${n_train} ${format} rows to train on, and ${n_valid} to validate with (${description})`,
      (error) => error.message,
    );
    if (asked === path.value) summary.textContent = text;
  };
  const offers = h("datalist", { id: "built-datasets" }, built.map((value) => h("option", { value })));
  return { path, parts: [field("Data folder or file", path), offers, summary] };
}

export async function finetuneForm() {
  const [model, data, reply] = await Promise.all([modelChoice(), dataChoice(), call("/api/finetune/options")]);
  if (!model.length) return noModels();
  /** @type {import("../lib/settings.js").Setting[]} */
  const options = reply.options;
  const controls = options.map((option) => settingControl(option));
  const given = () => settingFields(options, (_, i) => controls[i].value);
  return form(
    "stack",
    () => start("finetune", { model_dir: model.value, data_dir: data.path.value, ...given() }),
    field("Base model", model),
    data.parts,
    h("div", { class: "columns" }, options.map(({ label }, i) => field(label, controls[i]))),
    h("div", { class: "row end" }, submit("Train")),
  );
}
