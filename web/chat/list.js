// The sidebar's saved chats, and their search.
import { call, get } from "../lib/api.js";
import { button, empty, h, iconButton, region } from "../lib/dom.js";
import { pickFiles, upload } from "../lib/files.js";
import { period } from "../lib/format.js";

/**
 * @typedef {{id: string, title: string, updated_at: number}} Entry
 * @typedef {{snippet: string, ranges: [number, number][]}} Match
 */

const PAGE = 50, TYPING_MS = 150, LEAD_CHARACTERS = 20;
const changes = new EventTarget();

export const chatsChanged = () => changes.dispatchEvent(new Event("change"));

/** @param {string} id @param {string} title @param {Node} [detail] */
function link(id, title, detail) {
  const href = `#/chat/${id}`;
  return h(
    "a",
    { href, title, "aria-current": location.hash === href && "true" },
    h("span", { dir: "auto" }, title),
    detail,
  );
}

/** The ranges count code points, which a string's indexes do not. @param {Match} match */
function snippet({ snippet, ranges: [[start, end]] }) {
  const characters = [...snippet], from = Math.max(0, start - LEAD_CHARACTERS);
  const part = (/** @type {number[]} */ ...range) => characters.slice(...range).join("");
  return h("small", {}, from > 0 && "…", part(from, start), h("mark", {}, part(start, end)), part(end));
}

/** @param {string} q */
async function found(q) {
  /** @type {{results: {sessionId: string, sessionTitle: string, matches: Match[]}[]}} */
  const { results } = await get("/api/sessions/search", { q });
  if (!results.length) return empty("No chat has that text.");
  return results.map((result) => link(result.sessionId, result.sessionTitle, snippet(result.matches[0])));
}

/** @param {number} offset @param {string} lastPeriod @returns {Promise<HTMLElement[]>} */
async function newest(offset = 0, lastPeriod = "") {
  /** @type {{sessions: Entry[]}} */
  const { sessions } = await get("/api/sessions", { offset, limit: PAGE });
  /** @type {HTMLElement[]} */
  const rows = offset || sessions.length ? [] : [empty("Your chats will be kept here.")];
  for (const { id, title, updated_at } of sessions) {
    if (period(updated_at) !== lastPeriod) rows.push(h("h3", {}, lastPeriod = period(updated_at)));
    rows.push(link(id, title));
  }
  const more = button("Older chats", async () => more.replaceWith(...await newest(offset + PAGE, lastPeriod)), "plain");
  return sessions.length < PAGE ? rows : [...rows, more];
}

async function importChats() {
  for (const file of await pickFiles({ accept: ".json", multiple: true })) {
    location.hash = `#/chat/${(await call("/api/sessions/import", { body: await upload(file) })).id}`;
    chatsChanged();
  }
}

export function chatList() {
  const search = h("input", {
    type: "search",
    class: "grow",
    placeholder: "Search chats",
    "aria-label": "Search chats",
  });
  const list = region(() => search.value.trim() ? found(search.value) : newest());
  let timer = 0;
  search.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(list.reload, TYPING_MS);
  };
  changes.addEventListener("change", list.reload);
  addEventListener("hashchange", () => {
    for (const a of list.element.querySelectorAll("a")) a.ariaCurrent = a.hash === location.hash ? "true" : null;
  });
  return h(
    "section",
    { class: "chats", "aria-label": "Saved chats" },
    h("div", { class: "row" }, search, iconButton("upload", "Import chats", importChats)),
    list.element,
  );
}
