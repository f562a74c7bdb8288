// The choice of training data: a path on the server or an upload, with its first rows as training will read them.
import { call } from "../lib/api.js";
import { button, field, fill, h, notice } from "../lib/dom.js";
import { pickFiles, upload } from "../lib/files.js";

/** @typedef {string | {role: string, content: unknown, tool_calls?: unknown}[]} Side */

const PREVIEWED = 3, SHOWN_CHARACTERS = 400;

/** @param {Side} side @param {string} label */
function sideRows(side, label) {
  const turns = typeof side === "string" ? [{ role: "text", content: side }] : side;
  return turns.map(({ role, content, tool_calls }) => {
    const text = typeof content === "string" && content ? content : JSON.stringify(tool_calls ?? content ?? "");
    return [
      h("dt", {}, label, role),
      h("dd", {}, text.slice(0, SHOWN_CHARACTERS), text.length > SHOWN_CHARACTERS && "…"),
    ];
  });
}

/** @param {string} path */
async function preview(path) {
  /** @type {{n_train: number, n_valid: number, format: string, description: string, rows: Side[][]}} */
  const { n_train, n_valid, format, description, rows } = await call("/api/finetune/inspect-dataset", {
    body: { path, preview: PREVIEWED },
  });
  return [
    h("small", {}, `${n_train} ${format} rows to train on, and ${n_valid} to validate with (${description})`),
    ...rows.map(([first, second]) =>
      h("dl", { class: "example" }, sideRows(first, second ? "chosen " : ""), second && sideRows(second, "rejected "))
    ),
  ];
}

/** It offers the folders that dataset jobs have built. */
export async function dataChoice() {
  /** @type {{jobs: {status: string, output_path: string}[]}} */
  const { jobs } = await call("/api/jobs?kind=dataset");
  const built = jobs.filter(({ status }) => status === "done").map(({ output_path }) => output_path);
  const path = h("input", {
    required: true,
    list: "built-datasets",
    value: built[0],
    placeholder: "a JSONL, JSON, CSV or text file, or a folder with train.jsonl",
  });
  const summary = h("div", { class: "stack", role: "status" });
  async function inspect() {
    const asked = path.value, content = asked && await preview(asked).catch((error) => notice(error));
    if (asked === path.value) fill(summary, content);
  }
  async function send() {
    const [file] = await pickFiles({});
    if (!file) return;
    path.value = (await call("/api/finetune/upload", { body: await upload(file) })).path;
    await inspect();
  }
  path.onchange = inspect;
  const offers = h("datalist", { id: "built-datasets" }, built.map((value) => h("option", { value })));
  return {
    path,
    parts: [
      h("div", { class: "row search" }, field("Data folder or file", path), button("Upload", send)),
      offers,
      summary,
    ],
  };
}
