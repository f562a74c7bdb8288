// What can be done with a finished job's result.
import { call } from "../lib/api.js";
import { button, card, field, fill, form, h, loading, notice, submit } from "../lib/dom.js";
import { shortName } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";
import { chooseModel, served } from "../lib/model.js";
import { beginChat } from "../views/chat.js";
import { start } from "./forms.js";

const COMPARED_TOKENS = 512;

/** Asks the model one question with and without the adapter. Both are greedy, and share a seed.
 * @param {string} model @param {string} id @param {() => Promise<boolean>} mount */
function comparison(model, id, mount) {
  const question = h("input", { required: true }), replies = h("div", { class: "pair" });
  /** @param {string} title @param {string} adapter */
  async function answer(title, adapter) {
    const reply = h("div", {}, loading("Answering…"));
    replies.append(h("section", { "aria-label": title }, h("small", {}, title), reply));
    const body = {
      model,
      adapter,
      messages: [{ role: "user", content: question.value }],
      temperature: 0,
      seed: 1,
      max_tokens: COMPARED_TOKENS,
      enable_thinking: false,
    };
    fill(
      reply,
      await call("/v1/chat/completions", { body }).then(
        ({ choices }) => markdown(choices[0].message.content ?? ""),
        (error) => notice(error),
      ),
    );
  }
  async function compare() {
    if (!await mount()) return;
    fill(replies);
    await Promise.all([answer("Base model", "none"), answer("With the adapter", id)]);
  }
  return [form("row search", compare, field("A question", question), submit("Compare")), replies];
}

/** @param {string} model @param {string} path */
function adapterResult(model, path) {
  const id = shortName(path);
  const mount = async () =>
    await chooseModel(model) && Boolean(await call("/v1/adapters", { body: { model, id, path } }));
  const chat = async () =>
    await mount() && beginChat({ model: served.model?.given_name, adapter: id, adapter_paths: { [id]: path } });
  const fuse = () => start("quantize", { model_id: model, adapter_path: path });
  return card(
    "Use the adapter",
    h(
      "div",
      { class: "stack" },
      comparison(model, id, mount),
      h("div", { class: "row" }, button("Serve and chat", chat, "primary"), button("Fuse into a new model", fuse)),
      h("small", {}, "Once it is served, API clients ask for it as the model ", h("code", {}, id), "."),
    ),
  );
}

/** @param {import("../views/jobs.js").Job} job one that is done */
export function jobResult({ kind, config_json, output_path }) {
  const { model_dir, output_id } = JSON.parse(config_json);
  if (kind === "finetune" && output_path) return adapterResult(model_dir, output_path);
  const serve = async () => await chooseModel(output_id) && beginChat({});
  return output_id && h("div", { class: "row" }, button("Serve and chat", serve, "primary"), h("code", {}, output_id));
}
