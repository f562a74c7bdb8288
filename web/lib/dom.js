// Building elements. Text only ever becomes a text node; markdown.js alone makes markup of any.
import { icons } from "./icons.js";

/**
 * @typedef {Node | string | number | false | null | undefined} Leaf
 * @typedef {Leaf | (Leaf | Leaf[])[]} Child
 * @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Attributes
 */

/** Replaces an element's children, leaving out those that are false or absent.
 * @template {Element} E @param {E} element @param {Child[]} children */
export function fill(element, ...children) {
  const leaves = /** @type {Leaf[]} */ (children.flat(2)).filter((leaf) => leaf || leaf === 0);
  element.replaceChildren(...leaves.map((leaf) => leaf instanceof Node ? leaf : String(leaf)));
  return element;
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  return fill(element, ...children);
}

/** h("a", {href, onclick}, "text").
 * @template {keyof HTMLElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

/** @template {keyof SVGElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @param {import("./icons.js").IconName} name */
export const icon = (name) =>
  svg("svg", { class: "icon", viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: icons[name] }));

/** @param {unknown} error */
export const messageOf = (error) => error instanceof Error ? error.message : String(error);

/** @param {string} text @param {"" | "bad"} tone */
export function toast(text, tone = "") {
  document.querySelector(".toast")?.remove();
  const element = h("div", { class: `toast ${tone}`, role: tone ? "alert" : "status" }, text);
  document.body.append(element);
  setTimeout(() => element.remove(), tone ? 9000 : 3500);
}

/** Shows the element as busy until the action ends, and reports a failure. @param {Element} element @param {() => unknown} action */
async function attempt(element, action) {
  if (element.ariaBusy) return;
  element.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    toast(messageOf(error), "bad");
  } finally {
    element.ariaBusy = null;
  }
}

/** @param {Child} label @param {() => unknown} action @param {string} kind */
export function button(label, action, kind = "") {
  const element = h("button", { type: "button", class: kind }, label);
  element.onclick = () => attempt(element, action);
  return element;
}

/** @param {import("./icons.js").IconName} name @param {string} label @param {() => unknown} action */
export function iconButton(name, label, action) {
  const element = button(icon(name), action, "plain");
  element.title = element.ariaLabel = label;
  return element;
}

/** @param {() => string} text @param {string} label */
export function copyButton(text, label = "Copy") {
  const element = iconButton("copy", label, async () => {
    if (!navigator.clipboard) throw new Error("The browser allows copying only on localhost or over HTTPS.");
    await navigator.clipboard.writeText(text());
    fill(element, icon("check"));
    setTimeout(() => fill(element, icon("copy")), 1500);
  });
  return element;
}

/** @param {string} kind @param {() => unknown} action @param {Child[]} children */
export function form(kind, action, ...children) {
  const element = h("form", { class: kind }, ...children);
  element.onsubmit = (event) => {
    event.preventDefault();
    attempt(element.querySelector("[type=submit]") ?? element, action);
  };
  return element;
}

/** @param {string} label */
export const submit = (label) => h("button", { type: "submit", class: "primary" }, label);

/** @param {string} label @param {HTMLElement} control */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/** @param {[value: string, label: string][]} options @param {string} [chosen] */
export const select = (options, chosen) =>
  h("select", {}, options.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));

/** @param {string} text @param {"" | "good" | "bad" | "busy"} tone */
export const badge = (text, tone = "") => h("span", { class: `badge ${tone}` }, text);

/** @param {string} title @param {Child[]} children */
export const card = (title, ...children) => h("section", { class: "card" }, h("h2", {}, title), ...children);

/** @param {string} title @param {string} summary */
export const heading = (title, summary) => h("header", { class: "heading" }, h("h1", {}, title), h("p", {}, summary));

/** @param {Child[]} children */
export const empty = (...children) => h("p", { class: "empty" }, ...children);

export const loading = (text = "Loading…") => h("p", { class: "empty loading", role: "status" }, text);

/** @param {unknown} error @param {() => unknown} [retry] */
export const notice = (error, retry) =>
  h("div", { class: "notice", role: "alert" }, h("span", {}, messageOf(error)), retry && button("Try again", retry));

/** A part of a view that is fetched, with its loading and error states. Of loads that overlap, the latest wins.
 * @param {() => Promise<Child>} produce */
export function region(produce) {
  const element = h("div", {}, loading());
  let latest = 0;
  async function reload() {
    const mine = ++latest;
    const content = await produce().catch((error) => notice(error, reload));
    if (mine === latest) fill(element, content);
  }
  reload();
  return { element, reload };
}
