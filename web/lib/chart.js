// A line chart.
import { h, svg } from "./dom.js";
import { number } from "./format.js";

const WIDTH = 360, HEIGHT = 180, LEFT = 56, RIGHT = 350, TOP = 10, BOTTOM = 156;

/** Maps the values' range onto from..to. @param {number[]} values @param {number} from @param {number} to */
function axis(values, from, to) {
  const least = values.reduce((a, b) => Math.min(a, b)), most = values.reduce((a, b) => Math.max(a, b));
  return {
    ticks: [...new Set([least, (least + most) / 2, most])],
    place: (/** @type {number} */ value) =>
      from + (to - from) * (most > least ? (value - least) / (most - least) : 0.5),
  };
}

/** @param {string} title @param {Map<string, [x: number, y: number][]>} series none of them empty */
export function lineChart(title, series) {
  const all = [...series.values()].flat();
  const x = axis(all.map((point) => point[0]), LEFT, RIGHT), y = axis(all.map((point) => point[1]), BOTTOM, TOP);
  const lines = [...series.values()].map((points, i) => {
    const placed = points.map(([across, up]) => [x.place(across), y.place(up)]);
    const [cx, cy] = placed[placed.length - 1];
    return svg(
      "g",
      { class: `series-${i % 3}` },
      svg("polyline", { points: placed.join(" ") }),
      svg("circle", { cx, cy, r: 3 }),
    );
  });
  const legend = [...series].map(([name, points], i) =>
    h("span", { class: `series-${i % 3}` }, `${name} ${number(points[points.length - 1][1])}`)
  );
  return h(
    "figure",
    { class: "chart" },
    h("figcaption", { class: "row" }, h("strong", {}, title), legend),
    svg(
      "svg",
      { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${title} by step` },
      y.ticks.map((tick) => [
        svg("line", { x1: LEFT, x2: RIGHT, y1: y.place(tick), y2: y.place(tick) }),
        svg("text", { x: LEFT - 6, y: y.place(tick) + 4, "text-anchor": "end" }, number(tick)),
      ]),
      x.ticks.map((tick) => svg("text", { x: x.place(tick), y: HEIGHT - 6, "text-anchor": "middle" }, number(tick))),
      lines,
    ),
  );
}
