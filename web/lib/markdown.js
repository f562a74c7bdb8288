// Markdown from a model or an article. Raw HTML is shown as text and images as links, so nothing in it runs or loads.
// DOMPurify then passes only the elements that Markdown itself makes.
import { copyButton, h } from "./dom.js";

/** The parts in use of the two scripts that index.html loads.
 * @type {{
 *   marked: {parse(text: string, options: object): string, Renderer: new () => object, Tokenizer: new () => object},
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

// It never finds a tag, so HTML is escaped like any other text.
const tokenizer = Object.assign(new marked.Tokenizer(), { tag() {}, html() {} });

const allowed = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong sup table tbody td th thead tr ul"
    .split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOW_DATA_ATTR: false,
  ALLOWED_URI_REGEXP: /^(?:https?:|mailto:|#|[^:]*$)/i,
  RETURN_DOM_FRAGMENT: true,
};

/** @param {HTMLPreElement} block */
function frameCode(block) {
  const code = block.firstElementChild;
  const language = code?.className.replace("language-", "");
  code?.removeAttribute("class");
  const copy = copyButton(() => block.textContent?.replace(/\n$/, "") ?? "", "Copy the code");
  const frame = h("div", { class: "code" }, h("div", { class: "row spread" }, h("span", {}, language || "text"), copy));
  block.replaceWith(frame);
  frame.append(block);
}

/** Links that start with # stay in the page, and others open a new tab. @param {string} text */
export function markdown(text) {
  const html = marked.parse(text, { renderer, tokenizer, breaks: true, headerIds: false, mangle: false });
  const content = DOMPurify.sanitize(html, allowed);
  content.querySelectorAll("pre").forEach(frameCode);
  for (const link of content.querySelectorAll("a")) {
    if (!link.getAttribute("href")?.startsWith("#")) {
      Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
    }
  }
  return h("div", { class: "prose", dir: "auto" }, content);
}
