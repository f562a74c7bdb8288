// The editor of the drawn sampler's curve, in a chat's settings. Both axes are log10 of a percentage.
import { call } from "../lib/api.js";
import { button, copyButton, empty, field, fill, h, svg } from "../lib/dom.js";
import { served } from "../lib/model.js";
import { spline } from "../lib/spline.js";

/** @typedef {import("../lib/spline.js").Knot} Knot */
/** The command line keeps a point as a pair. @typedef {{x_pct: number, y_pct: number} | [number, number]} Point */

const LOW = -4, HIGH = 2, LEAST_GAP = 0.05, KEY_STEP = 0.05, POINTS_MAX = 64, PREVIEWED = 8;
const LEFT = 62, TOP = 14, SIDE = 360;

/** @type {Record<string, Knot[]>} */
const presets = {
  "Neutral": [[-4, -4], [-1, -1], [2, 2]],
  "Trim the tail": [[-2, -4], [0, -0.3], [1, 1], [2, 2]],
  "Flatten": [[-3, -4], [0, 0], [1, 1.4], [2, 1.8]],
  "Sharpen": [[-1, -4], [0.5, -1], [2, 2]],
};

const clamp = (/** @type {number} */ value, least = LOW, most = HIGH) => Math.min(Math.max(value, least), most);
const percent = (/** @type {number} */ log) => Number((10 ** log).toPrecision(3));
const across = (/** @type {number} */ x) => LEFT + (x - LOW) / (HIGH - LOW) * SIDE;
const up = (/** @type {number} */ y) => TOP + (HIGH - y) / (HIGH - LOW) * SIDE;

function grid() {
  const ticks = Array.from({ length: HIGH - LOW + 1 }, (_, i) => LOW + i);
  return svg(
    "g",
    {},
    ticks.map((tick) => [
      svg("line", { x1: across(tick), x2: across(tick), y1: up(LOW), y2: up(HIGH) }),
      svg("line", { x1: across(LOW), x2: across(HIGH), y1: up(tick), y2: up(tick) }),
      svg("text", { x: across(tick), y: up(LOW) + 20, "text-anchor": "middle" }, `${percent(tick)}%`),
      svg("text", { x: LEFT - 10, y: up(tick) + 4, "text-anchor": "end" }, `${percent(tick)}%`),
    ]),
    svg("line", { class: "diagonal", x1: across(LOW), y1: up(LOW), x2: across(HIGH), y2: up(HIGH) }),
    svg("text", { x: LEFT + SIDE / 2, y: up(LOW) + 40, "text-anchor": "middle" }, "the model's probability →"),
    svg("text", { x: LEFT + 8, y: TOP + 18 }, "↑ the weight in the draw"),
  );
}

/** A point stays between its neighbours, so the curve is always one that the server takes.
 * @param {(knots: Knot[]) => void} changed */
function editor(changed) {
  /** @type {Knot[]} */
  let knots = [];
  const line = svg("polyline", { class: "drawn" }), handles = svg("g");
  const element = svg(
    "svg",
    { class: "plot", viewBox: `0 0 ${LEFT + SIDE + 24} ${TOP + SIDE + 48}` },
    grid(),
    line,
    handles,
  );

  function draw() {
    const curve = spline(knots), xs = Array.from({ length: 241 }, (_, i) => LOW + (HIGH - LOW) * i / 240);
    line.setAttribute(
      "points",
      xs.filter((x) => curve(x) === clamp(curve(x))).map((x) => [across(x), up(curve(x))]).join(" "),
    );
    knots.forEach(([x, y], i) => {
      handles.children[i].setAttribute("transform", `translate(${across(x)} ${up(y)})`);
      handles.children[i].ariaLabel = `Point ${i + 1}: ${percent(x)}% becomes ${percent(y)}%`;
    });
    changed(knots);
  }

  /** @param {number} i @param {Knot} to */
  function move(i, [x, y]) {
    const [leastX, leastY] = knots[i - 1] ?? [LOW - LEAST_GAP, LOW],
      [mostX, mostY] = knots[i + 1] ?? [HIGH + LEAST_GAP, HIGH];
    knots[i] = [clamp(x, leastX + LEAST_GAP, mostX - LEAST_GAP), clamp(y, leastY, mostY)];
    draw();
  }

  /** @param {MouseEvent} event @returns {Knot} */
  function pointed({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(element.getScreenCTM()?.inverse());
    return [clamp(LOW + (x - LEFT) / SIDE * (HIGH - LOW)), clamp(HIGH - (y - TOP) / SIDE * (HIGH - LOW))];
  }

  /** @param {number} i */
  function handle(i) {
    const circle = svg("circle", { r: 7, tabindex: 0, role: "button" });
    const remove = () => knots.length > 2 && set(knots.toSpliced(i, 1), Math.max(0, i - 1));
    circle.onpointerdown = (event) => circle.setPointerCapture(event.pointerId);
    circle.onpointermove = (event) => circle.hasPointerCapture(event.pointerId) && move(i, pointed(event));
    circle.ondblclick = remove;
    circle.onkeydown = (event) => {
      const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[event.key];
      const middle = (knots[i][0] + (knots[i + 1] ?? knots[i - 1])[0]) / 2;
      if (step) move(i, [knots[i][0] + step[0] * KEY_STEP, knots[i][1] + step[1] * KEY_STEP]);
      else if (event.key === "Delete" || event.key === "Backspace") remove();
      else if (event.key === "Enter") add([middle, spline(knots)(middle)]);
      else return;
      event.preventDefault();
    };
    return circle;
  }

  /** @param {Knot[]} list @param {number} [focused] */
  function set(list, focused) {
    knots = [...list];
    const circles = knots.map((_, i) => handle(i));
    fill(handles, circles);
    draw();
    if (focused !== undefined) circles[focused].focus();
  }

  /** @param {Knot} knot */
  function add(knot) {
    if (knots.length === POINTS_MAX || knots.some(([x]) => Math.abs(x - knot[0]) < LEAST_GAP)) return;
    const i = knots.filter(([x]) => x < knot[0]).length;
    set(knots.toSpliced(i, 0, knot), i);
    move(i, knot);
  }

  element.onclick = (event) => event.target instanceof SVGCircleElement || add(pointed(event));
  return { element, set };
}

/** The served model's likeliest next tokens, and their shares among themselves before and after the curve. */
function preview() {
  const text = h("input", { value: "Once there was a", required: true });
  const bars = h("div", {}, empty("See what the curve does to the model's next token."));
  /** @type {[token: string, logprob: number][]} */
  let tokens = [];
  let curve = (/** @type {number} */ x) => x;

  /** @param {(x: number) => number} map */
  function shares(map) {
    const weights = tokens.map(([, logprob]) => 10 ** map(logprob / Math.LN10 + 2));
    const total = weights.reduce((a, b) => a + b);
    return weights.map((weight) => weight / total);
  }

  function draw() {
    if (!tokens.length) return;
    const before = shares((x) => x), after = shares(curve);
    const rows = tokens.map(([token], i) => [
      h("code", {}, JSON.stringify(token)),
      h(
        "div",
        {},
        h("progress", { value: before[i], class: "minor", "aria-label": "Before" }),
        h("progress", { value: after[i], "aria-label": "After" }),
      ),
      h("span", {}, `${(before[i] * 100).toFixed(1)} → ${(after[i] * 100).toFixed(1)}%`),
    ]);
    fill(
      bars,
      h("div", { class: "bars" }, rows),
      h("small", {}, `Shares among the ${tokens.length} likeliest, before and after the curve.`),
    );
  }

  async function read() {
    const body = {
      model: served.model?.name,
      prompt: text.value,
      max_tokens: 1,
      logprobs: PREVIEWED,
      temperature: 0,
      ignore_eos: true,
    };
    /** @type {Record<string, number>} */
    const best = (await call("/v1/completions", { body })).choices[0].logprobs.top_logprobs[0];
    tokens = Object.entries(best).sort((a, b) => b[1] - a[1]);
    draw();
  }

  const go = button("Preview", read);
  text.onkeydown = (event) => event.key !== "Enter" || (go.click(), false);
  return {
    element: h(
      "div",
      { class: "stack" },
      h("div", { class: "row search" }, field("The text so far", text), go),
      bars,
    ),
    /** @param {Knot[]} knots */
    show(knots) {
      curve = spline(knots);
      draw();
    },
  };
}

/** @param {import("./settings.js").Settings} settings */
export function curveEditor(settings) {
  const use = h("input", { type: "checkbox", checked: Boolean(settings.curve) }),
    flag = h("code", { class: "grow" }),
    effect = preview();
  /** @type {{x_pct: number, y_pct: number}[]} */
  let points = [];
  const apply = () => settings.curve = use.checked ? { points } : undefined;
  const plot = editor((knots) => {
    points = knots.map(([x, y]) => ({ x_pct: percent(x), y_pct: percent(y) }));
    flag.textContent = `--curve ${points.map(({ x_pct, y_pct }) => `${x_pct}:${y_pct}`)}`;
    effect.show(knots);
    apply();
  });
  const saved = settings.curve;
  const pairs = saved?.points?.map((point) => Array.isArray(point) ? point : [point.x_pct, point.y_pct]);
  plot.set(pairs && pairs.length > 1 ? pairs.map(([x, y]) => [Math.log10(x), Math.log10(y)]) : presets["Flatten"]);
  settings.curve = saved; // unrounded, until the user moves it
  use.onchange = apply;
  return h(
    "details",
    { open: use.checked },
    h("summary", {}, "Sampling curve"),
    h(
      "div",
      { class: "stack" },
      h(
        "small",
        {},
        "Draw how a token's probability becomes its chance of being picked. The diagonal is temperature 1.",
      ),
      h("label", { class: "row" }, use, "Sample with this curve"),
      h("div", { class: "row" }, Object.entries(presets).map(([name, knots]) => button(name, () => plot.set(knots)))),
      plot.element,
      h(
        "small",
        {},
        "Click to add a point, drag to move it, and double-click to remove it. Or use Enter, the arrows and Delete.",
      ),
      h("div", { class: "row" }, flag, copyButton(() => flag.textContent ?? "", "Copy the flag")),
      effect.element,
    ),
  );
}
