// A reply while it is written: its thought, its text, and after them a diffusion model's canvas.
import { fill, h } from "../lib/dom.js";
import { markdown } from "../lib/markdown.js";
import { thought } from "./message.js";

/** @typedef {{block: number, pieces: string[], settled: boolean[]}} Draft */

/** Markers and padding, such as <turn|> and <pad>, will not be in the reply. */
const MARKER = /^<.+>$/;

export class LiveReply {
  #thought = h("div");
  #text = h("div");
  #tokens = h("div", { class: "tokens" });
  #progress = h("progress", { "aria-label": "Settled tokens" });
  #caption = h("span");
  #canvas = h(
    "div",
    { class: "canvas", hidden: true },
    this.#tokens,
    h("div", { class: "row" }, this.#progress, this.#caption),
  );
  #written = { thought: "", text: "" };
  #frame = 0;
  element = h(
    "article",
    { class: "message assistant live", "aria-busy": "true" },
    this.#thought,
    this.#text,
    this.#canvas,
  );

  /** Markdown is parsed whole, so it is drawn once a frame at most. @param {"thought" | "text"} kind @param {string} piece */
  write(kind, piece) {
    this.#written[kind] += piece;
    this.#canvas.hidden = true;
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      const { thought: thinking, text } = this.#written;
      fill(this.#thought, thinking && thought(thinking, !text));
      fill(this.#text, text && markdown(text));
    });
  }

  /** A position keeps its element from step to step, so that it can be seen to settle. @param {Draft} draft */
  draw({ block, pieces, settled }) {
    const spans = this.#tokens.children;
    if (this.#canvas.hidden || spans.length !== pieces.length) fill(this.#tokens, pieces.map(() => h("span")));
    pieces.forEach((piece, i) => {
      const calm = settled[i] ? piece : piece.replace(/\s+/g, " "); // or the noise would shake the page
      spans[i].textContent = !MARKER.test(piece) ? calm : settled[i] ? "" : " ·";
      spans[i].className = settled[i] ? "settled" : "unsettled";
    });
    const done = settled.filter(Boolean).length;
    this.#progress.value = done / pieces.length;
    this.#caption.textContent = `Block ${block + 1} · ${done} of ${pieces.length} settled`;
    this.#canvas.hidden = false;
  }
}
