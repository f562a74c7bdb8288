// Saved messages, as elements.
import { badge, button, copyButton, fill, form, h, iconButton, submit } from "../lib/dom.js";
import { count, number, shortName } from "../lib/format.js";
import { markdown } from "../lib/markdown.js";

/**
 * @typedef {{id: string, name: string, arguments: Record<string, unknown>}} Call
 * @typedef {{model: string, finish_reason: string, tokens: number, decode_ms: number, prompt_tokens: number,
 *   cached_tokens: number, prefill_ms: number, blocks: number, steps: number, seed: string, adapter?: string,
 *   left_out?: number}} Stats
 * @typedef {{id: number, role: "user" | "assistant" | "tool", content: string, images?: string[], reasoning?: string,
 *   files?: import("./attachments.js").TextFile[], versions?: number[],
 *   tool_calls?: Call[], stats?: Stats, tool_call_id?: string, outcome?: "done" | "failed" | "denied"}} Message
 */

/** @param {string} text */
export const thought = (text) => h("details", { class: "thought" }, h("summary", {}, "Thought"), markdown(text));

/** Spells out the characters that could reorder or hide what the user approves. @param {string} text */
const plainly = (text) =>
  text.replace(/[^\P{Cc}\t\n]|\p{Bidi_Control}/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** @param {Stats} stats */
function statistics(
  { model, adapter, finish_reason, tokens, decode_ms, prompt_tokens, cached_tokens, prefill_ms, blocks, steps, seed },
) {
  const timed = blocks ? tokens : tokens - 1; // a first token comes with the prompt, and a first block does not
  const figures = [
    shortName(model) + (adapter ? ` + ${adapter}` : ""),
    count(tokens, "token"),
    timed > 0 && decode_ms && `${number(timed / decode_ms * 1000)} tokens/s`,
    blocks && `${count(steps, "step")} in ${count(blocks, "block")}`,
    { cancelled: "stopped", length: "cut at the limit", error: "failed" }[finish_reason],
  ];
  const title = `${model}\nPrompt: ${count(prompt_tokens, "token")}, ${cached_tokens} cached, ${
    number(prefill_ms)
  } ms\nSeed: ${seed}`;
  return h("span", { class: "stats", title }, figures.filter(Boolean).join(" · "));
}

/** A call, which is later asked about, and then given its result. */
export class CallCard {
  #state = h("span");
  #outcome = h("div");

  /** @param {Call} call */
  constructor({ name, arguments: given }) {
    const rows = Object.entries(given).map(([key, value]) => [
      h("dt", {}, key),
      h("dd", {}, plainly(typeof value === "string" ? value : JSON.stringify(value))),
    ]);
    const summary = h("summary", {}, h("code", {}, name), this.#state);
    this.element = h("details", { class: "call" }, summary, h("dl", {}, rows), this.#outcome);
  }

  /** The focus is not moved here: a key meant for the message box must not approve anything.
   * @param {(answer: "allow" | "always" | "deny") => Promise<unknown>} answer */
  ask(answer) {
    this.element.open = true;
    this.element.classList.add("asking");
    fill(this.#state, badge("needs your approval", "busy"));
    fill(
      this.#outcome,
      h(
        "div",
        { class: "row", role: "alert" },
        button("Allow", () => answer("allow"), "primary"),
        button("Always allow", () => answer("always")),
        button("Deny", () => answer("deny")),
      ),
    );
  }

  /** @param {Message} result */
  settle({ content, outcome = "done" }) {
    this.element.open = false;
    this.element.classList.remove("asking");
    fill(this.#state, badge(outcome, outcome === "done" ? "good" : "bad"));
    fill(this.#outcome, h("pre", {}, content));
  }
}

/** Steps between the versions of a message, if it has several. @param {Message} message @param {(id: number) => unknown} show */
export function versionStepper({ id, versions }, show) {
  if (!versions) return null;
  const place = versions.indexOf(id);
  /** @param {"previous" | "next"} way @param {number | undefined} other */
  const step = (way, other) =>
    Object.assign(iconButton(way, `Show the ${way} version`, () => other && show(other)), { disabled: !other });
  return h(
    "span",
    { class: "versions" },
    step("previous", versions[place - 1]),
    `${place + 1} / ${versions.length}`,
    step("next", versions[place + 1]),
  );
}

/** @param {Message} message @param {Node | null} stepper @param {CallCard[]} calls @param {() => unknown} regenerate */
export function assistantMessage({ content, reasoning, stats }, stepper, calls, regenerate) {
  const actions = [content && copyButton(() => content), iconButton("again", "Regenerate", regenerate)];
  return h(
    "article",
    { class: "message assistant", "aria-label": "Reply" },
    reasoning && thought(reasoning),
    content ? markdown(content) : !calls.length && h("p", { class: "muted" }, "The reply has no text."),
    calls.map((call) => call.element),
    h("footer", { class: "row" }, stepper, !calls.length && actions, stats && statistics(stats)),
  );
}

/** @param {Message} message @param {Node | null} stepper @param {(text: string) => unknown} resend */
export function userMessage({ content, images = [], files = [] }, stepper, resend) {
  const element = h("article", { class: "message user", "aria-label": "Your message" });
  const pictures = images.length > 0 &&
    h("div", { class: "row end" }, images.map((src) => h("img", { src, alt: "Attached image" })));
  const documents = files.map(({ name, text }) =>
    h("details", { class: "file" }, h("summary", {}, name), h("pre", {}, text))
  );
  function show() {
    const actions = h(
      "footer",
      { class: "row end" },
      copyButton(() => content),
      iconButton("edit", "Edit", edit),
      stepper,
    );
    fill(element, pictures, documents, content && h("div", { class: "bubble", dir: "auto" }, content), actions);
  }
  function edit() {
    const box = h(
      "textarea",
      { "aria-label": "Edit your message", rows: 3, required: !pictures && !files.length },
      content,
    );
    const warning = h("span", { class: "muted" }, "The earlier version is kept.");
    const actions = h("div", { class: "row end" }, warning, button("Cancel", show), submit("Send again"));
    fill(element, pictures, documents, form("stack", () => resend(box.value), box, actions));
    box.focus();
  }
  show();
  return element;
}
