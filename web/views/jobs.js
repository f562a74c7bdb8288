// The Jobs view: #/jobs lists and starts them, and #/jobs/ID follows one.
import { call, events } from "../lib/api.js";
import { lineChart } from "../lib/chart.js";
import { badge, button, card, empty, fill, h, heading, loading, notice, region } from "../lib/dom.js";
import { datasetForm, finetuneForm, quantizeForm } from "../jobs/forms.js";
import { jobResult } from "../jobs/results.js";
import { dateTime, duration } from "../lib/format.js";

/**
 * @typedef {{id: string, kind: string, status: string, config_json: string, progress: number, message: string | null,
 *   output_path: string | null, checkpoint_path: string | null, error: string | null, started_at: string}} Job
 */

const POLL_MS = 1500, LOG_LINES = 2000;
/** The members of a metric that place it, and are not measurements. */
const NOT_CHARTED = ["step", "t", "ts", "progress", "val_rows_used", "val_rows_skipped"];

/** @param {Job} job */
const isActive = ({ status }) => status === "queued" || status === "running";

/** @param {Job} job */
const statusBadge = (job) => badge(job.status, isActive(job) ? "busy" : job.status === "done" ? "good" : "bad");

/** @param {Job} job */
function titleOf({ kind, config_json }) {
  const { model_id, model_dir, template_id, adapter_path } = JSON.parse(config_json);
  const subject = (model_id ?? model_dir ?? template_id ?? "").replace(/^\/.*\/(?=.)/, "");
  const verb = kind === "quantize" && adapter_path ? "fuse" : kind;
  return `${verb[0].toUpperCase()}${verb.slice(1)} ${subject}`;
}

/** @param {Job} job */
const startedAt = ({ started_at }) => dateTime(Date.parse(`${started_at.replace(" ", "T")}Z`));

/** @param {Job} job */
const jobRow = (job) =>
  h(
    "a",
    { class: "item", href: `#/jobs/${job.id}` },
    h(
      "div",
      { class: "grow" },
      h("strong", {}, titleOf(job)),
      h("small", {}, startedAt(job), job.error && ` · ${job.error}`),
    ),
    h(
      "div",
      { class: "row" },
      isActive(job) && h("progress", { value: job.progress, "aria-label": "Progress" }),
      statusBadge(job),
    ),
  );

/** @param {HTMLElement} root @param {AbortSignal} signal */
function showList(root, signal) {
  const list = region(async () => {
    /** @type {{jobs: Job[]}} */
    const { jobs } = await call("/api/jobs");
    if (jobs.some(isActive)) setTimeout(() => signal.aborted || list.reload(), POLL_MS);
    return jobs.length ? jobs.map(jobRow) : empty("No job has run yet. Start one below.");
  });
  fill(
    root,
    heading("Jobs", "Long work runs in the background, and goes on when you close this page."),
    card("Recent", list.element),
    card("Fine-tune a model", region(finetuneForm).element),
    h(
      "div",
      { class: "pair" },
      card("Quantize a model", region(quantizeForm).element),
      card("Build a dataset", region(datasetForm).element),
    ),
  );
}

/** A chart for each number in the `metric` events, with a line for each kind of event. */
function metricCharts() {
  /** @type {Map<string, Map<string, [number, number][]>>} */
  const charts = new Map();
  const element = h("div", { class: "charts" });
  let frame = 0;
  /** @param {{kind?: string, step?: number}} metric */
  function add(metric) {
    for (const [name, value] of Object.entries(metric)) {
      if (typeof value !== "number" || NOT_CHARTED.includes(name)) continue;
      const series = charts.get(name) ?? new Map(), points = series.get(metric.kind ?? "") ?? [];
      points.push([metric.step ?? points.length, value]);
      charts.set(name, series.set(metric.kind ?? "", points));
    }
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      fill(element, [...charts].map(([name, series]) => lineChart(name.replaceAll("_", " "), series)));
    });
  }
  return { element, add };
}

/** Extends the pace between the first and the latest report, so loading the model does not count. */
function timeLeft() {
  const element = h("small", { role: "timer" });
  /** @type {{t: number, progress: number} | undefined} */
  let first;
  /** @param {{t: number, progress: number}} metric `t` is in milliseconds */
  function add(metric) {
    const { t, progress } = metric;
    if (!first || t < first.t) first = metric;
    if (progress > first.progress) {
      element.textContent = `About ${
        duration((t - first.t) / 1000 / (progress - first.progress) * (1 - progress))
      } left`;
    }
  }
  return { element, add };
}

/** @param {HTMLElement} root @param {string} id @param {AbortSignal} signal */
async function showJob(root, id, signal) {
  const path = `/api/jobs/${encodeURIComponent(id)}`;
  const summary = h("div", { class: "stack" }),
    progress = h("progress", { "aria-label": "Progress" }),
    charts = metricCharts(),
    remaining = timeLeft();
  let shownStatus = "";
  const log = h("pre", { class: "log", tabindex: 0, "aria-label": "Log" });

  async function describe() {
    /** @type {{job: Job}} */
    const { job } = await call(path);
    if (job.status === shownStatus && job.status === "done") return; // or a typed question would be lost
    shownStatus = job.status;
    const cancel = button("Cancel the job", () => call(`${path}/cancel`, { body: {} }));
    const resume = button("Resume the job", async () => {
      location.hash = `#/jobs/${(await call(`${path}/resume`, { body: {} })).job_id}`;
    });
    progress.value = job.progress;
    fill(
      summary,
      h(
        "div",
        { class: "row spread" },
        heading(titleOf(job), `Started ${startedAt(job)}`),
        h("div", { class: "row" }, statusBadge(job), isActive(job) && cancel, job.checkpoint_path && resume),
      ),
      progress,
      isActive(job) && remaining.element,
      job.error && notice(job.error),
      job.checkpoint_path && h("p", {}, "Its last checkpoint is kept in ", h("code", {}, job.checkpoint_path)),
      job.status === "done" && h("p", {}, "Saved in ", h("code", {}, job.output_path)),
      job.status === "done" && jobResult(job),
    );
  }

  /** @param {string} line */
  function write(line) {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
    log.append(`${line}\n`);
    if (log.childNodes.length > LOG_LINES) log.firstChild?.remove();
    if (atEnd) log.scrollTop = log.scrollHeight;
  }

  fill(root, loading());
  await describe();
  fill(root, h("a", { href: "#/jobs" }, "← All jobs"), summary, charts.element, card("Log", log));
  let lastStage = "";
  for await (const event of events(`${path}/stream`, { signal })) {
    const stage = event.type === "stage" && [event.stage, event.message].filter(Boolean).join(": ");
    if (typeof event.progress === "number") progress.value = event.progress;
    if (stage && stage !== lastStage) write(lastStage = stage);
    if (event.type === "log") write(event.line);
    if (event.type === "metric") charts.add(event);
    if (event.type === "metric") remaining.add(event);
    if (["started", "done", "failed"].includes(event.type)) {
      write(event.error ? `failed: ${event.error}` : event.type);
      await describe();
    }
  }
}

/** @type {import("../app.js").View} */
export const showJobs = (root, id, signal) => id ? showJob(root, id, signal) : showList(root, signal);
