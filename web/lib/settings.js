// Form controls for the rows of the server's settings tables.
import { h, select } from "./dom.js";

/** @typedef {{name: string, label: string, help: string, choices?: string, whole: boolean, min: number, max?: number}} Setting */

/** A control that is left empty stands for the default. @param {Setting} setting @param {string} [value] */
export function settingControl({ help, choices, whole, min, max }, value) {
  const words = choices?.split("|").map((word) => /** @type {[string, string]} */ ([word, word]));
  const control = words
    ? select([["", "default"], ...words], value)
    : h("input", { type: "number", placeholder: "default", value, min, max, step: whole ? 1 : "any" });
  control.title = help;
  return control;
}

/** A seed may have more digits than a number holds. @param {string} text */
const exactNumber = (text) => /^[1-9]\d+$/.test(text) && Object(JSON).rawJSON?.(text) || Number(text);

/** The members of a request, for the settings that are not empty.
 * @param {Setting[]} settings @param {(setting: Setting, index: number) => string | undefined} textOf */
export function settingFields(settings, textOf) {
  return Object.fromEntries(settings.flatMap((setting, index) => {
    const text = textOf(setting, index);
    return text ? [[setting.name, setting.choices ? text : exactNumber(text)]] : [];
  }));
}
