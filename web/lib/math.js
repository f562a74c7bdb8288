// TeX in Markdown. It is found before Markdown can take its stars and backslashes, and KaTeX then draws it.
import { h } from "./dom.js";
import { withScript } from "./vendor.js";

const DISPLAY = /\$\$[^`]+?\$\$|\\\[[^`]+?\\\]|\\begin\{([a-z]+\*?)\}[^`]+?\\end\{\1\}/.source;
/** Single dollars hug their formula and touch no word outside, which keeps "$5 and $6" and "$HOME/$USER" as text. */
const INLINE = /\\\([^`]+?\\\)|\$(?![\s$])(?:[^$`\\\n]|\\.)+?(?<!\s)\$(?![A-Za-z\d])/.source;
const SIZE_MAX_EM = 30, KEPT_MAX = 1000;

/** Extensions of marked, which leave each formula as its source in an element of the class "math".
 * @param {(text: string) => string} escaped */
export function mathExtensions(escaped) {
  /** @param {string} level @param {RegExp} formula @param {RegExp} opener */
  const extension = (level, formula, opener) => ({
    name: `${level}Math`,
    level,
    start: (/** @type {string} */ text) => opener.exec(text)?.index,
    /** @param {string} text @param {{raw: string}[]} before */
    tokenizer(text, before) {
      const raw = formula.exec(text)?.[0];
      const inWord = /^\$[^$]/.test(text) && /[A-Za-z\d]$/.test(before.at(-1)?.raw ?? "");
      return raw && !inWord ? { type: `${level}Math`, raw } : undefined;
    },
    renderer: (/** @type {{raw: string}} */ { raw }) => `<span class="math">${escaped(raw.trim())}</span>`,
  });
  return [
    extension(
      "block",
      new RegExp(`^ *(?!\\$\\$.*\\$\\$.*\\S)(?:${DISPLAY}) *(?:\n+|$)`),
      /\n *(?:\$\$|\\\[|\\begin\{\w+\*?\}) *\n/,
    ),
    extension("inline", new RegExp(`^(?:${DISPLAY}|${INLINE})`), /\$|\\[([]|\\begin\{/),
  ];
}

/** A streaming reply is drawn anew for each frame. Null marks what KaTeX refused. @type {Map<string, Node | null>} */
const drawn = new Map();

/** @typedef {{render(tex: string, into: Element, options: object): void}} Katex */

/** @param {Katex} katex @param {string} source */
function draw(katex, source) {
  const marks = source.startsWith("\\begin") ? 0 : /^\$[^$]/.test(source) ? 1 : 2;
  // To TeX a bare % starts a comment, which would hide the rest of "50% of x".
  const tex = source.slice(marks, source.length - marks).replace(/\\.|%/gs, (found) => found === "%" ? "\\%" : found);
  const element = h("span"), displayMode = !/^(\$[^$]|\\\()/.test(source);
  try {
    katex.render(tex, element, { displayMode, maxSize: SIZE_MAX_EM, strict: "ignore", trust: false });
    return element;
  } catch {
    return null;
  }
}

/** What KaTeX cannot read stays as it was written. @param {Element} element */
export function showMath(element) {
  const source = element.textContent ?? "", href = "web/vendor/katex.min.css";
  if (!document.querySelector(`link[href="${href}"]`)) document.head.append(h("link", { rel: "stylesheet", href }));
  withScript("katex", "katex.min.js", (/** @type {Katex} */ katex) => {
    if (drawn.size > KEPT_MAX) drawn.clear();
    if (!drawn.has(source)) drawn.set(source, draw(katex, source));
    element.replaceChildren(drawn.get(source)?.cloneNode(true) ?? source);
  });
}
