// The drawn sampler's curve, as src/runtime/sample/tone.c computes it. Knots are [x, y], logarithms of probabilities in any one
// base, in rising order.

/** @typedef {[x: number, y: number]} Knot */

/** A monotone cubic through the knots, continued by straight lines. @param {Knot[]} knots @returns {(x: number) => number} */
export function spline(knots) {
  const widths = knots.slice(1).map(([x], i) => x - knots[i][0]);
  const slopes = widths.map((width, i) => (knots[i + 1][1] - knots[i][1]) / width);
  const last = widths.length;
  const tangents = knots.map((_, i) => {
    if (i === 0 || i === last) return slopes[Math.min(i, last - 1)];
    if (slopes[i - 1] * slopes[i] <= 0) return 0;
    const before = 2 * widths[i] + widths[i - 1], after = widths[i] + 2 * widths[i - 1];
    return (before + after) / (before / slopes[i - 1] + after / slopes[i]);
  });
  return (x) => {
    const i = knots.findLastIndex((knot) => knot[0] <= x);
    if (i < 0) return knots[0][1] + Math.max(tangents[0], 1) * (x - knots[0][0]);
    if (i === last) return knots[i][1] + tangents[i] * (x - knots[i][0]);
    const t = (x - knots[i][0]) / widths[i], rise = t * t * (3 - 2 * t);
    const bend = t * (1 - t) * ((1 - t) * tangents[i] - t * tangents[i + 1]);
    return knots[i][1] + rise * (knots[i + 1][1] - knots[i][1]) + widths[i] * bend;
  };
}
