// The Models view: the library, what fits, the Hub, downloads and clean-up.
import { call, get, pause } from "../lib/api.js";
import { ask, askForText } from "../lib/dialog.js";
import {
  badge,
  button,
  card,
  empty,
  fill,
  form,
  h,
  heading,
  iconButton,
  loading,
  notice,
  region,
  submit,
  toast,
} from "../lib/dom.js";
import { bytes, count, number } from "../lib/format.js";
import { served, serveModel, watchModel } from "../lib/model.js";

/**
 * @typedef {{repo_id: string, model_type: string, size_bytes: number, quant_bits: number | null, vision: boolean,
 *   supported: boolean, unsupported_reason?: string, serving: boolean,
 *   assessment: {fits: boolean, max_safe_context: number, predicted_decode_tps: number | null} | null}} LocalModel
 * @typedef {{repoId: string, state: string, receivedBytes: number, totalBytes: number, bytesPerSec: number,
 *   error?: string}} Download
 */

const POLL_MS = 700;
const STARTERS = ["Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"];

/** @param {import("../lib/dom.js").Child} name @param {unknown[]} facts @param {import("../lib/dom.js").Child[]} actions */
const item = (name, facts, ...actions) =>
  h(
    "div",
    { class: "item" },
    h("div", { class: "grow" }, h("strong", {}, name), h("small", {}, facts.filter(Boolean).join(" · "))),
    h("div", { class: "row" }, ...actions),
  );

/** @param {string} model */
function showFit(model) {
  ask(
    `Memory for ${model}`,
    region(async () => {
      const { machine, report, context_tokens, typical_decode_tps, measured_decode_tps } = await get("/fit", { model });
      const parts = [["Weights", report.weights_bytes], ["Cache", report.kv_bytes], [
        "Scratch",
        report.transient_bytes,
      ]];
      const whole = Math.max(report.usable_bytes, report.total_bytes);
      const verdict = `${report.fits ? "It fits" : "It does not fit"}: ${bytes(report.total_bytes)} of ${
        bytes(report.usable_bytes)
      }`;
      return h(
        "div",
        { class: "stack" },
        h("p", {}, `${verdict} on ${machine.chip}, with a context of ${count(context_tokens, "token")}.`),
        h(
          "div",
          { class: "bars" },
          parts.map((
            [name, size],
          ) => [
            h("span", {}, name),
            h("progress", { value: size, max: whole, "aria-label": name }),
            h("span", {}, bytes(size)),
          ]),
        ),
        typical_decode_tps && h("p", { class: "muted" }, `Predicted: ${number(typical_decode_tps)} tokens/s.`) || null,
        measured_decode_tps && h("p", { class: "muted" }, `Measured: ${number(measured_decode_tps)} tokens/s.`) || null,
      );
    }).element,
  );
}

/** @param {LocalModel} model @param {() => unknown} changed */
function localModel({ repo_id, assessment, ...model }, changed) {
  async function serve() {
    await serveModel(repo_id).finally(changed);
    toast(`${repo_id} is ready.`);
  }
  async function remove() {
    if (
      !await ask(
        `Delete ${repo_id}?`,
        `This removes ${bytes(model.size_bytes)} from the disk, and cannot be undone.`,
        "Delete",
      )
    ) return;
    toast(`Freed ${bytes((await call("/api/hub/remove", { body: { repo: repo_id } })).reclaimed_bytes)}.`);
    await changed();
  }
  const facts = [
    model.model_type,
    bytes(model.size_bytes),
    model.quant_bits && `${model.quant_bits}-bit`,
    model.vision && "images",
    assessment?.fits && `context up to ${number(assessment.max_safe_context)}`,
    assessment?.predicted_decode_tps && `about ${number(assessment.predicted_decode_tps)} tokens/s`,
    model.unsupported_reason,
  ];
  return item(
    repo_id,
    facts,
    !model.supported ? badge("unsupported", "bad") : !assessment?.fits && badge("too large", "bad"),
    model.supported && button("Fit", () => showFit(repo_id)),
    model.serving ? badge("in use", "good") : model.supported && button("Use", serve, "primary"),
    !model.serving && iconButton("trash", `Delete ${repo_id}`, remove),
  );
}

/** @param {Download} download */
function downloadRow({ repoId, state, receivedBytes, totalBytes, bytesPerSec, error }) {
  if (state !== "active") {
    return item(
      repoId,
      [error ?? bytes(totalBytes)],
      state === "done" ? badge("downloaded", "good") : badge("failed", "bad"),
    );
  }
  const facts = totalBytes
    ? [`${bytes(receivedBytes)} of ${bytes(totalBytes)}`, `${bytes(bytesPerSec)}/s`]
    : ["Listing its files…"];
  return item(
    repoId,
    facts,
    h("progress", { value: totalBytes ? receivedBytes / totalBytes : null, "aria-label": "Downloaded" }),
  );
}

/** Polls while any download is active. @param {() => unknown} finished @param {AbortSignal} signal */
function downloadList(finished, signal) {
  const element = h("div");
  let latest = 0;
  async function follow() {
    for (let mine = ++latest, before = 0; mine === latest && !signal.aborted; await pause(POLL_MS)) {
      /** @type {{downloads: Download[]}} */
      const { downloads } = await call("/downloads");
      const active = downloads.filter(({ state }) => state === "active").length;
      fill(element, downloads.length > 0 && card("Downloads", downloads.toReversed().map(downloadRow)));
      if (active < before || (!active && mine > 1)) finished();
      if (!(before = active)) return;
    }
  }
  const watch = () => void follow().catch((error) => fill(element, notice(error, watch)));
  watch();
  return { element, watch };
}

/** @param {() => void} started */
function hub(started) {
  const query = h("input", {
    type: "search",
    class: "grow",
    required: true,
    placeholder: "A name, or owner/name",
    "aria-label": "Search the Hub",
  });
  /** @param {string} repo @param {unknown[]} facts */
  const row = (repo, facts) =>
    item(
      repo,
      facts,
      button("Fit", () => showFit(repo)),
      button("Download", () => call("/api/hub/download", { body: { repo } }).then(started)),
    );
  const results = h("div", {}, STARTERS.map((repo) => row(repo, ["A small model to start with"])));

  async function search() {
    const q = query.value.trim();
    fill(results, loading("Searching…"));
    /** @type {{offline: boolean, error?: string, results: {id: string, downloads: number, likes: number}[]}} */
    const reply = await get("/api/hub/search", { q }).catch((error) => ({
      offline: true,
      error: error.message,
      results: [],
    }));
    const rows = reply.results.map(({ id, downloads, likes }) =>
      row(id, [count(downloads ?? 0, "download"), count(likes ?? 0, "like")])
    );
    if (/^[\w.-]+\/[\w.-]+$/.test(q) && !reply.results.some(({ id }) => id === q)) rows.unshift(row(q, ["As typed"]));
    fill(
      results,
      reply.offline ? notice(`The Hub cannot be searched: ${reply.error}`) : !rows.length && empty("No model matches."),
      rows,
    );
  }

  const token = region(async () => {
    const { hasToken } = await call("/api/settings/hf-token");
    async function change() {
      const given = await askForText("Hugging Face token", "Token", { type: "password", required: true });
      if (given) await call("/api/settings/hf-token", { body: { token: given } }).then(token.reload);
    }
    return item(
      "Access token",
      [hasToken ? "One is set" : "Needed for gated and private models"],
      button(hasToken ? "Replace" : "Add", change),
    );
  });
  return card("Hugging Face", form("row search", search, query, submit("Search")), results, token.element);
}

function cleanUp() {
  const plan = region(async () => {
    const { reclaim_bytes } = await call("/api/gc/plan");
    if (!reclaim_bytes) return empty("No old revision takes up space.");
    async function execute() {
      if (!await ask("Remove old revisions?", "Each model keeps its current one.", "Remove")) return;
      toast(`Freed ${bytes((await call("/api/gc/execute", { body: { yes: true } })).reclaimed_bytes)}.`);
      await plan.reload();
    }
    return item(
      `${bytes(reclaim_bytes)} can be freed`,
      ["Revisions that newer downloads have replaced"],
      button("Clean up", execute),
    );
  });
  return card("Clean up", plan.element);
}

/** @type {import("../app.js").View} */
export function showModels(root, _rest, signal) {
  const current = h("div");
  const library = region(async () => {
    /** @type {{models: LocalModel[]}} */
    const { models } = await call("/library");
    return models.length
      ? models.map((model) => localModel(model, library.reload))
      : empty("Nothing is downloaded yet. Find a model below.");
  });
  const downloads = downloadList(library.reload, signal);
  watchModel(() => {
    const { model } = served;
    const chat = h("a", { class: "button primary", href: "#/chat" }, "Chat");
    fill(
      current,
      model &&
        card("In use", item(model.name, [model.family, model.device, `context of ${number(model.context)}`], chat)),
    );
  }, signal);
  fill(
    root,
    heading("Models", "Choose what gesso serves, to this page and to every API client."),
    current,
    card("On this machine", library.element),
    downloads.element,
    hub(downloads.watch),
    cleanUp(),
  );
}
