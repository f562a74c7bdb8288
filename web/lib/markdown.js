// Markdown from a model or an article. Raw HTML is shown as text and images as links, so nothing in it runs or loads.
// DOMPurify then passes only the elements that Markdown itself makes.
import { ampersand, asWritten } from "./as_written.js";
import { copyButton, h } from "./dom.js";
import { mathExtensions, showMath } from "./math.js";
import { withScript } from "./vendor.js";

/** The parts in use of the two scripts that index.html loads.
 * @type {{
 *   marked: {parse(text: string, options: object): string, use(additions: object): void, Renderer: new () => object,
 *     Tokenizer: (new () => object) & {prototype: import("./as_written.js").Rules}},
 *   DOMPurify: {sanitize(html: string, options: object): DocumentFragment},
 * }} */
const { marked, DOMPurify } = Object(globalThis);
// Debian's DOMPurify 2.4.1 of deb12u1 has a check out of place, which reads this name and would throw at every call.
Object.assign(globalThis, { shadowNode: { __depth: 0 } });

/** @param {string} text */
const escaped = (text) => h("div", {}, text).innerHTML.replaceAll('"', "&quot;");

const renderer = Object.assign(new marked.Renderer(), {
  /** Later versions of marked give a token in place of its parts.
   * @param {string | {href: string, text: string}} image @param {string} _title @param {string} alt */
  image(image, _title, alt) {
    const { href, text } = typeof image === "string" ? { href: image, text: alt } : image;
    return `<a href="${escaped(href)}">${escaped(text || href)}</a>`;
  },
  checkbox: (/** @type {boolean | {checked: boolean}} */ box) => Object(box).checked ?? box ? "☑ " : "☐ ",
});

const tokenizer = Object.assign(new marked.Tokenizer(), asWritten(marked.Tokenizer.prototype, escaped));
marked.use({ extensions: [...mathExtensions(escaped), ampersand] });

const HIGHLIGHTED_MAX = 50_000;

const allowed = {
  ALLOWED_TAGS:
    "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre span strong sup table tbody td th thead tr ul"
      .split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOW_DATA_ATTR: false,
  ALLOWED_URI_REGEXP: /^(?:https?:|mailto:|#|[^:]*$)/i,
  RETURN_DOM_FRAGMENT: true,
};

/** @typedef {{configure(options: object): void, getLanguage(name: string): unknown,
 *   highlight(language: string, code: string, lenient: boolean): {value: string}}} Highlighter */

/** The language is never guessed: a wrong guess misleads, and guessing is slow. @param {Element} code @param {string} language */
function highlight(code, language) {
  withScript("hljs", "highlight.js", (/** @type {Highlighter} */ hljs) => {
    if (!hljs.getLanguage(language)) return;
    hljs.configure({ hideUpgradeWarningAcceptNoSupportOrSecurityUpdates: true });
    code.replaceChildren(DOMPurify.sanitize(hljs.highlight(language, code.textContent ?? "", true).value, allowed));
  });
}

/** @param {HTMLPreElement} block */
function frameCode(block) {
  const code = block.firstElementChild;
  const language = code?.className.replace("language-", "");
  code?.removeAttribute("class");
  if (code && language && block.textContent.length <= HIGHLIGHTED_MAX) highlight(code, language);
  const copy = copyButton(() => block.textContent?.replace(/\n$/, "") ?? "", "Copy the code");
  const frame = h("div", { class: "code" }, h("div", { class: "row spread" }, h("span", {}, language || "text"), copy));
  block.replaceWith(frame);
  frame.append(block);
}

/** Numbers hang in their list's padding, and would be clipped if they were wider. @param {HTMLOListElement} list */
function fitNumbers(list) {
  const digits = [...list.children].reduce((most, item) => Math.max(most, item.getAttribute("value")?.length ?? 0), 1);
  list.style.paddingInlineStart = `${digits + 1.5}ch`;
}

/** Links that start with # stay in the page, and others open a new tab. @param {string} text */
export function markdown(text) {
  /** @type {(string | undefined)[]} */
  const numbers = [];
  const walkTokens = (/** @type {{type: string, raw: string}} */ { type, raw }) =>
    void (type === "list_item" && numbers.push(/^\s*(\d+)/.exec(raw)?.[1]));
  const html = marked.parse(text, { renderer, tokenizer, walkTokens, breaks: true, headerIds: false, mangle: false });
  const content = DOMPurify.sanitize(html, allowed);
  content.querySelectorAll("li").forEach((item, i) => numbers[i] && item.setAttribute("value", numbers[i]));
  content.querySelectorAll("ol").forEach(fitNumbers);
  content.querySelectorAll(".math").forEach(showMath);
  content.querySelectorAll("pre").forEach(frameCode);
  for (const link of content.querySelectorAll("a")) {
    if (!link.getAttribute("href")?.startsWith("#")) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    }
  }
  return h("div", { class: "prose", dir: "auto" }, content);
}
