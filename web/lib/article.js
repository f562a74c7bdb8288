// A wiki article, shown through markdown.js. Its links and footnotes are found afterwards, in text outside code.
import { h } from "./dom.js";
import { markdown } from "./markdown.js";

/**
 * @typedef {{kind: string, startLine: number, endLine: number}} Part
 * @typedef {{name: string, content: string, structure: Part[],
 *   infobox: {fields: {key: string, value: string}[]} | null}} Article
 */

/** A link or a footnote mark. Each is swapped for a number between private characters while Markdown is read, so that
 * no bar ends a table's cell and no definition is taken for a link's. */
const MARK = /\[\[[^\]\n]+\]\]|\[\^[^\]\s]+\]:?/g, HELD = /\uE000(\d+)\uE001/;

/** @param {string} name */
export const titleOf = (name) => name.replaceAll("_", " ");

/** @param {string} name @param {string | null} [anchor] */
export const articleAddress = (name, anchor) =>
  `#/memory/article/${encodeURIComponent(anchor ? `${name}#${anchor}` : name)}`;

/** @param {string} text */
const anchorOf = (text) => text.toLowerCase().replace(/[^\p{L}\p{M}\p{N}]+/gu, "-").replace(/^-|-$/g, "");

/** @param {string} mark @param {string} name Of the article that holds it. */
function showMark(mark, name) {
  if (mark.startsWith("[^")) {
    const label = mark.slice(2, mark.indexOf("]"));
    if (mark.endsWith(":")) return h("strong", { "data-anchor": anchorOf(`note ${label}`) }, `${label}.`);
    return h("sup", {}, h("a", { href: articleAddress(name, `note ${label}`) }, `[${label}]`));
  }
  const [place, ...label] = mark.slice(2, -2).split(/\\?\|/);
  const [target, anchor] = place.split("#");
  return h("a", { href: articleAddress(target.trim() || name, anchor) }, label.join("|") || titleOf(place));
}

/** @param {Article} article */
export function showArticle({ name, content, structure, infobox }) {
  const shownApart = structure.filter(({ kind }) => kind === "h1" || kind === "infobox");
  const lines = content.split("\n").filter((_, i) => !shownApart.some((p) => i + 1 >= p.startLine && i < p.endLine));
  /** @type {string[]} */
  const marks = [];
  const body = markdown(lines.join("\n").replace(MARK, (mark) => `\uE000${marks.push(mark) - 1}\uE001`));

  const walker = document.createTreeWalker(body, NodeFilter.SHOW_TEXT), texts = [];
  while (walker.nextNode()) texts.push(/** @type {Text} */ (walker.currentNode));
  for (const text of texts.filter(({ data }) => HELD.test(data))) {
    const literal = text.parentElement?.closest("code, a");
    text.replaceWith(
      ...text.data.split(HELD).map((piece, i) => {
        const mark = i % 2 ? marks[Number(piece)] : undefined;
        return mark && !literal ? showMark(mark, name) : mark ?? piece;
      }),
    );
  }
  for (const title of body.querySelectorAll("h1, h2, h3, h4, h5, h6")) {
    title.setAttribute("data-anchor", anchorOf(title.textContent ?? ""));
  }
  const facts = infobox?.fields.map(({ key, value }) => [h("dt", {}, key), h("dd", {}, value)]);
  return h("article", { class: "card" }, facts?.length ? h("dl", { class: "facts" }, facts) : null, body);
}

/** @param {HTMLElement} shown @param {string} anchor */
export const scrollToAnchor = (shown, anchor) =>
  shown.querySelector(`[data-anchor="${anchorOf(anchor)}"]`)?.scrollIntoView();
