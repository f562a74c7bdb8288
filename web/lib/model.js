// The model that the page is using, as all its views see it.
import { ApiError, call } from "./api.js";
import { ask } from "./dialog.js";
import { messageOf } from "./dom.js";
import { recall, remember } from "./storage.js";

/**
 * @typedef {{name: string, given_name?: string, asked_as?: string,
 *   family: string, device: string, context: number, diffusion: boolean, images: boolean,
 *   thinks: boolean, tools: string[], workspace?: string, settings: import("./settings.js").Setting[]}} Model
 * @typedef {{model: Model | null, problem: string}} Served `problem` says why the server's model is unknown
 */

const RETRY_MS = 2000;

/** @type {Served} */
export const served = { model: null, problem: "Connecting…" };
const changes = new EventTarget();
let retry = 0, latest = 0;

/** The last that the user picked or wrote to. A new chat starts with it. */
export const lastModel = () => recall("model", "");
let wanted = lastModel();

/** Of calls that overlap, the latest wins. A server that lacks the wanted model answers with another. */
export async function refreshModel() {
  const mine = ++latest;
  const now = await call(`/api/assistant${wanted && `?model=${encodeURIComponent(wanted)}`}`).then(
    ({ model }) => ({ model, problem: "" }),
    (error) => {
      clearTimeout(retry);
      if (!(error instanceof ApiError && error.status === 401)) retry = setTimeout(refreshModel, RETRY_MS);
      return { model: null, problem: messageOf(error) };
    },
  );
  if (mine === latest) publish(now);
}

/** @param {Served} now */
function publish(now) {
  if (JSON.stringify(now) === JSON.stringify(served)) return;
  Object.assign(served, now);
  changes.dispatchEvent(new Event("change"));
}

/** @param {string} name */
export const isInUse = (name) => [served.model?.name, served.model?.given_name, served.model?.asked_as].includes(name);

/** Turns to this model if the server offers it. Until that is known, the page has none. @param {string} name */
export async function wantModel(name) {
  const same = name === wanted || isInUse(name);
  wanted = name;
  if (same) return;
  publish({ model: null, problem: "Loading the model…" });
  await refreshModel();
}

/** Has the server load the model, in place of its first. @param {string} name */
export async function serveModel(name) {
  await call("/api/hub/serve", { body: { model: name } }).then(() => remember("model", wanted = name)).finally(
    refreshModel,
  );
}

/** As wantModel, but offers to load one that the server lacks. Resolves to whether it is in use. @param {string} name */
export async function chooseModel(name) {
  const before = wanted, consequence = "It replaces the served model, for this page and for every API client.";
  await wantModel(name);
  if (served.problem) await refreshModel();
  if (isInUse(name)) remember("model", name);
  else if (await ask(`Load ${name}?`, consequence, "Load")) await serveModel(name);
  else return wantModel(before).then(() => false);
  return true;
}

/** Calls the listener now, and after each change. @param {(now: Served) => void} listener @param {AbortSignal} [signal] */
export function watchModel(listener, signal) {
  changes.addEventListener("change", () => listener(served), { signal });
  listener(served);
}
