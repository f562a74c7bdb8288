// Form controls for the rows of the server's settings tables.
import { h, select } from "./dom.js";

/** `value` is the default, unless only the help can say what that is.
 * @typedef {{name: string, label: string, help: string, choices?: string, whole: boolean, min: number, max?: number,
 *   value?: string | number, decoding?: "diffusion" | "causal"}} Setting */

/** A control shows the value in force: `own`, or else the default. @param {Setting} setting @param {unknown} [own] */
export function settingControl({ help, choices, whole, min, max, value: usual }, own) {
  const words = choices?.split("|").map((word) => /** @type {[string, string]} */ ([word, word]));
  const value = String(Object(own).rawJSON ?? own ?? usual ?? ""),
    placeholder = usual ?? /default: ([^,;]*)$/.exec(help)?.[1] ?? "automatic";
  const control = words
    ? select(words, value)
    : h("input", { type: "number", placeholder, value, min, max, step: whole ? 1 : "any" });
  control.title = help;
  return control;
}

/** A seed may have more digits than a number holds. @param {string} text */
export const exactNumber = (text) => /^[1-9]\d+$/.test(text) && Object(JSON).rawJSON?.(text) || Number(text);

/** What a request should say: nothing, if the control is empty or holds the default.
 * @param {Setting} setting @param {HTMLInputElement | HTMLSelectElement} control */
export function settingValue({ choices, value: usual }, { value, validity }) {
  return !value || !validity.valid || value === String(usual) ? undefined : choices ? value : exactNumber(value);
}
