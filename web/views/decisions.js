// The Decisions view: a form for /v1/systemone, and its answers as bars.
import { call } from "../lib/api.js";
import {
  button,
  card,
  copyButton,
  empty,
  field,
  fill,
  form,
  h,
  heading,
  icon,
  iconButton,
  loading,
  notice,
  select,
  submit,
} from "../lib/dom.js";
import { count, number } from "../lib/format.js";
import { recall, remember } from "../lib/storage.js";

/**
 * @typedef {{type: string, instructions: string, options: string}} Question
 * @typedef {{noul?: number, choice?: string, score?: number, confidence?: number,
 *   probabilities?: Record<string, number>, legend?: Record<string, string>}} Answer
 */

/** @type {{state: string, questions: Question[]}} */
const draft = recall("decision", {
  state: "I was charged twice. I am furious! Please hurry, it is urgent.",
  questions: [
    { type: "choice", instructions: "Which desk gets this ticket", options: "billing, technical, shipping" },
    { type: "score", instructions: "How upset is the writer", options: "calm, annoyed, furious" },
    { type: "noul", instructions: "The ticket is urgent", options: "" },
  ],
});

function request() {
  const questions = draft.questions.map(({ type, instructions, options }, i) => {
    const names = options.split(",").map((name) => name.trim()).filter(Boolean);
    const criteria = { score: names, choice: Object.fromEntries(names.map((name) => [name, null])) }[type];
    return [`q${i + 1}`, { type, instructions, criteria }];
  });
  return { model: "jev-latest", state: draft.state, questions: Object.fromEntries(questions) };
}

/** @param {Question} question @param {() => void} remove */
function questionForm(question, remove) {
  const type = select([["noul", "Yes or no"], ["choice", "Choice"], ["score", "Score"]], question.type);
  const instructions = h("input", {
    required: true,
    value: question.instructions,
    "aria-label": "Question",
    placeholder: "Question",
  });
  const options = h("input", { value: question.options, "aria-label": "Options, with commas between them" });
  type.ariaLabel = "Kind of answer";
  function update() {
    Object.assign(question, { type: type.value, instructions: instructions.value, options: options.value });
    options.required = !(options.hidden = type.value === "noul");
    options.placeholder = type.value === "score" ? "Levels, lowest first, with commas" : "Options, with commas";
  }
  update();
  return h(
    "div",
    { class: "question", oninput: update },
    instructions,
    iconButton("close", "Remove the question", remove),
    type,
    options,
  );
}

/** @param {string} title @param {Answer} answer */
function answerBars(title, { noul, choice, score, confidence, probabilities = {}, legend }) {
  const odds = Object.entries(noul === undefined ? probabilities : { yes: noul, no: 1 - noul });
  const best = Math.max(...odds.map(([, p]) => p));
  const facts = [
    choice,
    score !== undefined && `score ${score.toFixed(2)}`,
    confidence !== undefined && `confidence ${confidence.toFixed(2)}`,
  ];
  return h(
    "div",
    { class: "answer" },
    h("div", { class: "row spread" }, h("strong", {}, title), h("small", {}, facts.filter(Boolean).join(" · "))),
    h(
      "div",
      { class: "bars" },
      odds.map(([key, p]) => [
        h("span", {}, legend?.[key] ?? key),
        h("progress", { value: p, class: p < best && "minor", "aria-label": legend?.[key] ?? key }),
        h("span", {}, `${(p * 100).toFixed(1)}%`),
      ]),
    ),
  );
}

/** @type {import("../app.js").View} */
export function showDecisions(root) {
  const state = h("textarea", { rows: 4, required: true }, draft.state);
  const questions = h("div", { class: "stack" }),
    answers = h("div", { class: "stack", "aria-live": "polite" }, empty("The answers will appear here."));
  state.oninput = () => draft.state = state.value;

  /** @param {Question[]} list */
  function setQuestions(list) {
    draft.questions = list;
    fill(
      questions,
      list.map((question) => questionForm(question, () => setQuestions(list.filter((other) => other !== question)))),
    );
  }

  async function decide() {
    remember("decision", draft);
    fill(answers, loading("Reading…"));
    const body = request(), started = performance.now();
    try {
      const reply = await call("/v1/systemone", { body });
      const cost = `${count(reply.usage.input_tokens, "token")} in ${number(performance.now() - started)} ms`;
      fill(
        answers,
        Object.entries(reply.answers).map(([id, answer]) => answerBars(body.questions[id].instructions, answer)),
        h(
          "div",
          { class: "row spread muted" },
          cost,
          copyButton(() => JSON.stringify(body, null, 2), "Copy the request"),
        ),
      );
    } catch (error) {
      fill(answers, notice(error));
    }
    answers.scrollIntoView({ block: "nearest" });
  }

  const add = button(
    [icon("plus"), "Question"],
    () => setQuestions([...draft.questions, { type: "noul", instructions: "", options: "" }]),
  );
  setQuestions(draft.questions);
  fill(
    root,
    heading(
      "Decisions",
      "Ask typed questions about a text. The model writes nothing: its probabilities are the answer.",
    ),
    h(
      "div",
      { class: "pair" },
      card(
        "Questions",
        form(
          "stack",
          decide,
          field("Text", state),
          questions,
          h("div", { class: "row spread" }, add, submit("Decide")),
        ),
      ),
      card("Answers", answers),
    ),
  );
}
