// The Memory view: #/memory lists and searches the wiki, and #/memory/article/NAME shows an article with its history.
import { call, events, get } from "../lib/api.js";
import { articleAddress, scrollToAnchor, showArticle, titleOf } from "../lib/article.js";
import { button, card, empty, field, fill, form, h, heading, loading, notice, region, submit } from "../lib/dom.js";
import { count } from "../lib/format.js";

const SUMMARY = "A wiki that grows out of your saved chats. It is Markdown in git, and yours to edit.";
const RESULTS_SHOWN = 30;

/** @param {string} name */
const articleLink = (name) => h("a", { href: articleAddress(name) }, titleOf(name));

/** @param {string[]} names @param {string} none */
const nameList = (names, none) =>
  names.length ? h("ul", { class: "names" }, names.map((name) => h("li", {}, articleLink(name)))) : empty(none);

/** @param {string} q */
async function searchResults(q) {
  /** @type {{summaries: {article: string}[], hits: {article: string, anchor: string | null, excerpt: string}[]}} */
  const { summaries, hits } = await get("/api/memory/search", { q, limit: 200 });
  if (!summaries.length) return empty("Nothing matches.");
  const rows = summaries.slice(0, RESULTS_SHOWN).map(({ article }) => {
    const hit = hits.find((found) => found.article === article && !found.excerpt.startsWith("#"));
    const excerpt = hit?.excerpt.replace(/\[\^[^\]]*\]|\[\[(?:[^\]|]*\|)?|\]\]|\*\*/g, "").slice(0, 240);
    const text = h(
      "span",
      { class: "grow" },
      h("strong", {}, titleOf(article)),
      h("span", { class: "muted" }, excerpt),
    );
    return h("a", { class: "item", href: articleAddress(article, hit?.anchor) }, text);
  });
  const more = summaries.length - rows.length;
  return [...rows, more > 0 && empty(`And ${more} more.`)];
}

async function allNames() {
  const { articles, reference } = await call("/api/memory/list");
  return nameList([...articles, ...reference], "No articles yet. A subject earns one once it has come up twice.");
}

/** Leaving the view stops a run after its current article. @param {() => void} changed @param {AbortSignal} signal */
function synthesisCard(changed, signal) {
  const log = h("pre", { class: "log", role: "log", hidden: true }), outcome = h("div");
  /** @param {string} query */
  async function run(query) {
    fill(log);
    fill(outcome);
    try {
      for await (const { type, stage, message } of events(`/v1/memory/synthesize${query}`, { body: {}, signal })) {
        if (type === "error") throw new Error(message);
        if (type === "done") fill(outcome, h("p", { role: "status" }, message));
        if (query || (type !== "stage" && type !== "log")) continue;
        log.hidden = false;
        log.append(`${stage ? `${stage}: ` : "  "}${message}\n`);
        log.scrollTop = log.scrollHeight;
      }
    } catch (error) {
      fill(outcome, notice(error));
    }
    if (!signal.aborted) changed();
  }
  const actions = [button("Synthesize", () => run(""), "primary"), button("Count what waits", () => run("?dry=1"))];
  const about = h("p", { class: "muted" }, "The served model reads new chats, and adds what they establish.");
  return card("Synthesis", h("div", { class: "stack" }, about, h("div", { class: "row" }, actions), log, outcome));
}

/** @param {HTMLElement} root @param {AbortSignal} signal */
async function showIndex(root, signal) {
  const { enabled, status, root: place } = await call("/api/memory/status");
  if (!enabled) {
    const create = () => call("/api/memory/init", { body: {} }).then(() => showIndex(root, signal));
    const offer = [
      h("p", {}, "It will be kept in ", h("code", {}, place), "."),
      button("Create the wiki", create, "primary"),
    ];
    fill(
      root,
      heading("Memory", SUMMARY),
      card("There is no wiki yet", h("div", { class: "stack" }, offer[0], h("div", {}, offer[1]))),
    );
    return;
  }
  const query = h("input", { type: "search" });
  const found = region(() => query.value.trim() ? searchResults(query.value) : allNames());
  query.oninput = () => query.value || found.reload();
  fill(
    root,
    heading("Memory", SUMMARY),
    card(
      "Articles",
      form("row search", found.reload, field("Search the wiki", query), submit("Search")),
      found.element,
    ),
    synthesisCard(found.reload, signal),
    h("p", { class: "muted" }, "Kept in ", h("code", {}, status.root)),
  );
}

/** @param {string} diff */
function showDiff(diff) {
  const lines = diff.trimEnd().split("\n"), first = lines.findIndex((line) => line.startsWith("@@"));
  const shown = lines.slice(first).map((line) =>
    h(line[0] === "+" ? "ins" : line[0] === "-" ? "del" : "span", {}, line)
  );
  return h("pre", { class: "diff" }, shown);
}

/** @param {string} name */
async function history(name) {
  /** @type {{entries: {hash: string, date: string, subject: string}[]}} */
  const { entries } = await get("/api/memory/history", { name, limit: 200 });
  if (!entries.length) return empty("Nothing is committed yet.");
  return entries.map(({ hash, date, subject }) => {
    const when = h("span", { class: "muted" }, ` ${date} · ${hash.slice(0, 8)}`);
    const commit = h("details", { class: "commit" }, h("summary", {}, subject, when));
    const diff = async () => showDiff((await get("/api/memory/diff", { name, rev: hash })).diff);
    commit.addEventListener("toggle", () => commit.append(region(diff).element), { once: true });
    return commit;
  });
}

/** @param {string} name */
async function links(name) {
  const { outbound, inbound } = await get("/api/memory/links", { name });
  return h(
    "div",
    { class: "pair" },
    card("Links to", nameList(outbound, "No other article.")),
    card("Linked from", nameList(inbound, "No other article.")),
  );
}

/** @param {HTMLElement} root @param {string} place A name, and perhaps # and an anchor. */
async function showOne(root, place) {
  const [asked, anchor] = place.split("#"), back = h("a", { href: "#/memory" }, "← All articles");
  const article = await get("/api/memory/article", { name: asked }).catch((error) => ({ error }));
  if (article.error) {
    fill(root, back, notice(article.error));
    return;
  }
  /** @type {{name: string, content: string, structure: {kind: string, title: string}[]}} */
  const { name, content, structure } = article;
  const title = structure.find(({ kind }) => kind === "h1")?.title ?? titleOf(name), shown = showArticle(article);
  const sources = count(new Set(content.match(/conv:\w+/g)).size, "cited chat");
  fill(
    root,
    back,
    heading(title, sources),
    shown,
    region(() => links(name)).element,
    card("History", region(() => history(name)).element),
  );
  if (anchor) scrollToAnchor(shown, anchor);
}

/** @type {import("../app.js").View} */
export function showMemory(root, rest, signal) {
  fill(root, loading());
  return rest.startsWith("article/") ? showOne(root, rest.slice("article/".length)) : showIndex(root, signal);
}
