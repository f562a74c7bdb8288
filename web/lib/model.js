// The served model, as the whole page sees it.
import { ApiError, call } from "./api.js";
import { messageOf } from "./dom.js";

/**
 * @typedef {{name: string, family: string, device: string, context: number, diffusion: boolean, images: boolean,
 *   thinks: boolean, tools: string[], workspace?: string, settings: import("./settings.js").Setting[]}} Model
 * @typedef {{model: Model | null, problem: string}} Served `problem` says why the server's model is unknown
 */

const RETRY_MS = 2000;

/** @type {Served} */
export const served = { model: null, problem: "Connecting…" };
const changes = new EventTarget();
let retry = 0;

export async function refreshModel() {
  const before = JSON.stringify(served);
  try {
    Object.assign(served, { model: (await call("/api/assistant")).model, problem: "" });
  } catch (error) {
    Object.assign(served, { model: null, problem: messageOf(error) });
    clearTimeout(retry);
    if (!(error instanceof ApiError && error.status === 401)) retry = setTimeout(refreshModel, RETRY_MS);
  }
  if (JSON.stringify(served) !== before) changes.dispatchEvent(new Event("change"));
}

/** Calls the listener now, and after each change. @param {(now: Served) => void} listener @param {AbortSignal} [signal] */
export function watchModel(listener, signal) {
  changes.addEventListener("change", () => listener(served), { signal });
  listener(served);
}
