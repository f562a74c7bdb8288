// The images and files that wait in the message box.
import { call } from "../lib/api.js";
import { fill, h, iconButton, messageOf, toast } from "../lib/dom.js";
import { dataUrl, upload } from "../lib/files.js";
import { served } from "../lib/model.js";

/** @typedef {{name: string, text: string}} TextFile */

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

export class Attachments {
  /** @type {string[]} */
  images = [];
  /** @type {TextFile[]} */
  files = [];
  /** The files that are still being read. */
  reading = 0;
  element = h("div", { class: "row previews" });
  changed = () => {};

  /** @param {string[]} images @param {TextFile[]} files */
  set(images, files) {
    Object.assign(this, { images, files });
    const pictures = images.map((src, i) =>
      h(
        "div",
        {},
        h("img", { src, alt: "Image to send" }),
        iconButton("close", "Remove the image", () => this.set(images.toSpliced(i, 1), files)),
      )
    );
    const chips = files.map(({ name }, i) =>
      h(
        "div",
        { class: "chip" },
        name,
        iconButton("close", `Remove ${name}`, () => this.set(images, files.toSpliced(i, 1))),
      )
    );
    fill(this.element, pictures, chips, this.reading > 0 && h("div", { class: "chip loading" }, "Reading…"));
    this.changed();
  }

  /** @param {File} file */
  async #read(file) {
    if (!IMAGE_TYPES.includes(file.type)) {
      const { name, text } = await call("/api/sessions/attach", { body: await upload(file) });
      this.files.push({ name, text });
    } else if (served.model?.images) {
      const url = await dataUrl(file);
      this.images.push(url);
    } else throw new Error("This model takes no images.");
  }

  /** @param {Iterable<File>} chosen */
  async add(chosen) {
    const list = [...chosen];
    this.reading += list.length;
    for (const file of list) {
      this.set(this.images, this.files);
      await this.#read(file).catch((error) => toast(messageOf(error), "bad"));
      this.reading--;
    }
    this.set(this.images, this.files);
  }
}
