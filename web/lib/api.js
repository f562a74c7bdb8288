// Calls to the server, with the key that it asks for. Paths are relative, so a proxy may serve gesso in a folder.
import { askForText } from "./dialog.js";
import { recall, remember } from "./storage.js";

/** @typedef {{body?: unknown, method?: string, signal?: AbortSignal}} Options */

export class ApiError extends Error {
  /** @param {string} message @param {number} status 0 if the server was not reached */
  constructor(message, status) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.status = status;
  }
}

let key = recall("key", "");
/** @type {Promise<boolean> | null} */
let keyQuestion = null;

/** One dialog serves all the calls that wait for a key. The admin key does for every call, so only one is kept.
 * @param {string} challenge the server's WWW-Authenticate header */
function askForKey(challenge) {
  const name = challenge.includes('scope="admin"') ? "Admin key" : "API key";
  const problem = challenge.includes("insufficient_scope") ? "That key is for inference only" : "That key was refused";
  return keyQuestion ??= askForText("This server needs a key", key ? `${problem}. ${name}` : name, {
    type: "password",
    required: true,
    pattern: "[ -~]+",
  })
    .then((given) => {
      keyQuestion = null;
      if (given) remember("key", key = given);
      return Boolean(given);
    });
}

/** Each family of routes has an error shape of its own. @param {Response} response */
async function failureOf(response) {
  const { error, detail } = await response.json().catch(() => ({}));
  const cause = error ?? (Array.isArray(detail) ? detail[0].msg : detail);
  return new ApiError(cause?.message ?? cause ?? `the server answered ${response.status}`, response.status);
}

/** @param {string} path @param {Options} options @returns {Promise<Response>} */
async function send(path, options) {
  const { body, method = body === undefined ? "GET" : "POST", signal } = options;
  const used = key;
  const headers = { "Content-Type": "application/json", ...(used && { Authorization: `Bearer ${used}` }) };
  const response = await fetch(`.${path}`, { method, headers, signal, body: JSON.stringify(body) }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("the server cannot be reached. Is gesso still running?", 0);
  });
  const challenge = response.headers.get("WWW-Authenticate");
  if (challenge && (used !== key || await askForKey(challenge))) return send(path, options);
  if (!response.ok) throw await failureOf(response);
  return response;
}

/** A seed may have more digits than a number holds, so it stays the text that it was.
 * @param {string} name @param {unknown} value @param {{source: string}} [context] */
const keepSeed = (name, value, context) =>
  name === "seed" && typeof value === "number" && context ? Object(JSON).rawJSON(context.source) : value;

/** A GET, or with a body a POST. Throws an ApiError. @param {string} path @param {Options} options */
export const call = async (path, options = {}) => JSON.parse(await (await send(path, options)).text(), keepSeed);

/** @param {string} path @param {Record<string, string | number>} query */
export const get = (path, query) =>
  call(`${path}?${Object.entries(query).map(([name, value]) => `${name}=${encodeURIComponent(value)}`).join("&")}`);

/** The JSON objects of a stream of server-sent events. EventSource could send neither a key nor a body.
 * @param {string} path @param {Options} options */
export async function* events(path, options = {}) {
  const reader = (await send(path, options)).body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; reader;) {
    const { done, value } = await reader.read().catch((error) => {
      throw options.signal?.aborted ? error : new ApiError("the connection to the server was lost", 0);
    });
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice("data: ".length));
  }
}

/** @param {number} ms */
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
