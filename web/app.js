// The shell: the sidebar, and the view that the address names, as in #/jobs/ID.
import { chatList } from "./chat/list.js";
import { button, h, icon, iconButton, notice } from "./lib/dom.js";
import { shortName } from "./lib/format.js";
import { refreshModel, watchModel } from "./lib/model.js";
import { recall, remember } from "./lib/storage.js";
import { showChat } from "./views/chat.js";
import { showDecisions } from "./views/decisions.js";
import { showJobs } from "./views/jobs.js";
import { showMemory } from "./views/memory.js";
import { showModels } from "./views/models.js";

/**
 * A view fills `root`. `rest` is what follows its name in the address, and `signal` aborts when the user leaves.
 * @typedef {(root: HTMLElement, rest: string, signal: AbortSignal) => void | Promise<void>} View
 * @type {{name: import("./lib/icons.js").IconName, title: string, show: View}[]}
 */
const views = [
  { name: "chat", title: "New chat", show: showChat },
  { name: "models", title: "Models", show: showModels },
  { name: "jobs", title: "Jobs", show: showJobs },
  { name: "memory", title: "Memory", show: showMemory },
  { name: "decisions", title: "Decisions", show: showDecisions },
];

const links = views.map(({ name, title }) => h("a", { href: `#/${name}` }, icon(name), title));
const main = h("main", { tabindex: -1 });
const menu = iconButton("menu", "Menu", () => openMenu(true));
const served = h("a", { class: "served", href: "#/models" });
let leaving = new AbortController();

/** At phone width the sidebar is a drawer. @param {boolean} open */
function openMenu(open) {
  document.body.classList.toggle("menu-open", open);
  menu.setAttribute("aria-expanded", String(open));
  main.inert = open;
  if (open) links[0].focus();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (recall("theme", "") || system) === "dark" ? "light" : "dark";
  remember("theme", document.documentElement.dataset.theme = next === system ? "" : next);
}

async function route() {
  const [, name, ...rest] = location.hash.split("/");
  const view = views.find((v) => v.name === name) ?? views[0];
  leaving.abort();
  const { signal } = leaving = new AbortController();
  links.forEach((link, i) => link.ariaCurrent = i > 0 && views[i] === view ? "page" : null);
  document.title = `${view.title} · gesso`;
  openMenu(false);
  const root = h("div", { class: `view view-${view.name}` });
  main.replaceChildren(root);
  try {
    await view.show(root, decodeURIComponent(rest.join("/")), signal);
  } catch (error) {
    root.replaceChildren(notice(error, route));
  }
}

const brand = () => h("a", { class: "brand", href: "#/chat" }, h("img", { src: "web/icon.svg", alt: "" }), "gesso");

document.documentElement.dataset.theme = recall("theme", "");
document.body.append(
  button("Skip to the content", () => (main.querySelector("textarea") ?? main).focus(), "skip"),
  h(
    "header",
    { class: "topbar" },
    menu,
    brand(),
    h("a", { class: "button plain", href: "#/chat", "aria-label": "Begin a chat" }, icon("plus")),
  ),
  h(
    "aside",
    { class: "sidebar", onclick: (event) => /** @type {Element} */ (event.target).closest("a") && openMenu(false) },
    h("div", { class: "row spread" }, brand(), iconButton("theme", "Switch between light and dark", switchTheme)),
    h("nav", { "aria-label": "Views" }, links[0], chatList(), links.slice(1)),
    served,
  ),
  h("div", { class: "scrim", onclick: () => openMenu(false) }),
  main,
);

watchModel(({ model, problem }) => {
  served.classList.toggle("ready", Boolean(model));
  served.title = model?.name ?? "";
  served.replaceChildren(
    h("strong", {}, model ? shortName(model.name) : problem ? "Not ready" : "No model"),
    h("small", {}, model ? `${model.diffusion ? "diffusion" : "autoregressive"} · ${model.device}` : problem),
  );
});
addEventListener("keydown", (event) => event.key === "Escape" && main.inert && (openMenu(false), menu.focus()));
matchMedia("(min-width: 761px)").addEventListener("change", () => openMenu(false));
addEventListener("hashchange", route);
addEventListener("focus", refreshModel);
refreshModel();
route();
