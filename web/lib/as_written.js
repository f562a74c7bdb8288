// Where marked's reading of Markdown would change or drop what a model wrote, these rules keep it as text.

/**
 * @typedef {{type: string, raw: string, text?: string, header?: unknown[]}} Token
 * @typedef {Record<string, (this: unknown, ...parts: string[]) => Token | undefined>} Rules
 */

/** After one of these a star is arithmetic or a glob. Scripts without spaces are left out: their emphasis is in words. */
const OPERAND = /[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\p{N})\]}/.^]/u;

/** Two single stars are no pair if the second ends a path, or if they stand in different brackets. @param {Token} token */
const isCode = ({ type, text = "" }) =>
  type === "em" && (text.endsWith("/") || text.split("(").length !== text.split(")").length);

/** Methods for marked's tokenizer. One that finds nothing leaves its text to the next.
 * @param {Rules} usual marked's own @param {(text: string) => string} escaped @returns {Rules} */
export function asWritten(usual, escaped) {
  const text = (/** @type {string} */ raw) => ({ type: "text", raw, text: escaped(raw) });
  const nothing = () => undefined;
  return {
    tag: nothing,
    html: nothing,
    def: nothing, // a list of sources, "[1]: address", would vanish
    lheading: nothing, // and so would an = on a line of its own

    /** Keeps 2*x*z, a**2 + b**2 and __init__. */
    emStrong(source, masked, previous = "") {
      const marks = /^(?:\*+|_+)/.exec(source)?.[0];
      if (!marks) return;
      if (marks.startsWith("__") || OPERAND.test(previous)) return text(marks);
      const token = usual.emStrong.call(this, source, masked, previous);
      if (!token) return;
      return isCode(token) || /[A-Za-z\d]/.test(source[token.raw.length] ?? "") ? text(marks) : token;
    },

    /** Keeps 3~5 days. */
    del(source) {
      return source.startsWith("~~") ? usual.del.call(this, source) : undefined;
    },

    /** A backslash goes only where it shields one of Markdown's own marks, so C:\.config and \{ stay. */
    escape(source) {
      const token = usual.escape.call(this, source);
      return token && !"*_`#$|~".includes(source[1]) ? text(token.raw) : token;
    },

    /** A row with more cells than the header would lose them. */
    table(source) {
      const token = usual.table.call(this, source);
      const cells = (/** @type {string} */ row) => row.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).length;
      return token?.raw.split("\n").every((row) => cells(row) <= (token.header?.length ?? 0)) ? token : undefined;
    },
  };
}

/** An extension of marked, so that &lt; stays those four characters. */
export const ampersand = {
  name: "ampersand",
  level: "inline",
  start: (/** @type {string} */ text) => /&/.exec(text)?.index,
  tokenizer: (/** @type {string} */ text) => text.startsWith("&") ? { type: "ampersand", raw: "&" } : undefined,
  renderer: () => "&amp;",
};
