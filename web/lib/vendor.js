// KaTeX and highlight.js are large, so each is loaded when a reply first needs it.
import { h } from "./dom.js";

/** @type {Map<string, Promise<unknown>>} */
const loads = new Map();

/** Calls `use` with the script's global: at once if that is there, so that a streaming reply does not flicker. If the
 * script cannot be loaded, the text stays as it was written.
 * @template T @param {string} name of the global @param {string} file @param {(library: T) => void} use */
export function withScript(name, file, use) {
  const library = () => Object(globalThis)[name];
  if (library()) return use(library());
  const load = loads.get(file) ??
    new Promise((onload) => document.head.append(h("script", { src: `web/vendor/${file}`, onload })));
  loads.set(file, load);
  load.then(() => use(library()));
}
