// Modal dialogs. The browser traps the focus, and closes them on Escape.
import { button, field, form, h, submit } from "./dom.js";

/** Resolves to whether the user took the action. Without one, the dialog can only be closed.
 * @param {string} title @param {import("./dom.js").Child} content @param {string} [action] @returns {Promise<boolean>} */
export function ask(title, content, action) {
  const dialog = h("dialog", { "aria-label": title });
  const dismiss = button(action ? "Cancel" : "Done", () => dialog.close());
  const buttons = h("div", { class: "row end" }, dismiss, action && submit(action));
  dialog.append(form("stack", () => dialog.close("yes"), h("h2", {}, title), content, buttons));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }
  );
}

/** Resolves to null if the user declines.
 * @param {string} title @param {string} label @param {import("./dom.js").Attributes} attributes */
export async function askForText(title, label, attributes = {}) {
  const input = h("input", { autocomplete: "off", ...attributes });
  const answer = ask(title, field(label, input), "Save");
  input.select();
  return await answer ? input.value.trim() : null;
}
