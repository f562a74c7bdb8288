// A reply while it is written: its thought, its text, and after them a diffusion model's canvas.
import { fill, h } from "../lib/dom.js";
import { markdown } from "../lib/markdown.js";
import { thought } from "./message.js";

/** @typedef {{block: number, pieces: string[], settled: boolean[]}} Draft */

/** Markers and padding, such as <turn|> and <pad>, will not be in the reply. Nor will the line after <|channel>. */
const MARKER = /^<.+>$/;

export class LiveReply {
  #thought = Object.assign(thought(""), { hidden: true });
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
      const [summary, body] = this.#thought.children, label = text ? "Thought" : "Thinking…";
      if (this.#thought.hidden || summary.textContent !== label) this.#thought.open = !text; // else as the user left it
      this.#thought.hidden = !thinking;
      summary.textContent = label;
      body.replaceWith(markdown(thinking));
      fill(this.#text, text && markdown(text));
    });
  }

  /** A position keeps its element from step to step, so that it can be seen to settle. @param {Draft} draft */
  draw({ block, pieces, settled }) {
    const spans = this.#tokens.children;
    if (this.#canvas.hidden || spans.length !== pieces.length) fill(this.#tokens, pieces.map(() => h("span")));
    let inChannelName = false;
    pieces.forEach((piece, i) => {
      const isMarkup = inChannelName || MARKER.test(piece);
      inChannelName = isMarkup && (MARKER.test(piece) ? piece === "<|channel>" : !piece.includes("\n"));
      const calm = settled[i] ? piece : piece.replace(/\s+/g, " "); // or the noise would shake the page
      const shown = !isMarkup ? calm : settled[i] ? "" : " ·", word = shown.trimStart();
      fill(spans[i], shown.slice(0, shown.length - word.length), word && h("span", {}, word));
      spans[i].className = settled[i] ? "settled" : "unsettled";
    });
    const done = settled.filter(Boolean).length;
    this.#progress.value = done / pieces.length;
    this.#caption.textContent = `Block ${block + 1} · ${done} of ${pieces.length} settled`;
    this.#canvas.hidden = false;
  }
}
