// Files that go to the server, or come from it.
import { h } from "./dom.js";

/** @param {File} file @returns {Promise<string>} */
export const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(String(reader.result));
    reader.onerror = () => reject(new Error(`Cannot read ${file.name}.`));
    reader.readAsDataURL(file);
  });

/** A file's bytes go as they are, so that the server reads it as it reads any other. @param {File} file */
export const upload = async (file) => ({
  name: file.name,
  base64: (await dataUrl(file)).replace(/^.*base64,|^data:$/, ""),
});

/** Resolves to none if the user declines. @param {import("./dom.js").Attributes} attributes @returns {Promise<File[]>} */
export function pickFiles(attributes) {
  const input = h("input", { type: "file", ...attributes });
  input.click();
  return new Promise((resolve) => input.onchange = input.oncancel = () => resolve([...input.files ?? []]));
}

/** @param {string} name @param {string} text */
export function saveFile(name, text) {
  const href = URL.createObjectURL(new Blob([text]));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
