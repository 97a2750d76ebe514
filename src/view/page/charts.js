// Histograms and heat maps. Latencies and counts are on logarithmic scales, so that one call in a million shows.

/** @import { Heat, Latencies, Range, Row } from "./types.d.ts" */
import { hideTip, showTip, svg } from "./base/dom.js";
import { counted, duration, grouped, moment } from "./base/text.js";

const CHART = { width: 1000, left: 70, right: 20 };

/** @param {Range} range @param {number} start @param {number} end @returns {(value: number) => number} */
function logScale({ from, to }, start, end) {
  const [low, high] = [Math.log(Math.max(from, 1)), Math.log(Math.max(to, 2))];
  return (value) => start + ((Math.log(Math.max(value, 1)) - low) / (high - low)) * (end - start);
}

/** The powers of ten around these values. @param {number[]} values @returns {Range} */
export function decades(values) {
  const low = values.reduce((least, value) => Math.min(least, value), values[0] ?? 1);
  const high = values.reduce((most, value) => Math.max(most, value), 1);
  return { from: 10 ** Math.floor(Math.log10(Math.max(low, 1))), to: 10 ** Math.ceil(Math.log10(high + 1)) };
}

/** @param {Range} range */
function powers({ from, to }) {
  return Array.from({ length: Math.round(Math.log10(to / from)) + 1 }, (_, power) => from * 10 ** power);
}

/** The ticks of a time axis: round times, at most about `most` of them. @param {Range} range @param {number} most */
export function ticks({ from, to }, most) {
  const least = Math.max((to - from) / most, 1);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = ([1, 2, 5].find((factor) => factor * power >= least) ?? 10) * power;
  const first = Math.ceil(from / step);
  const times = Array.from({ length: Math.floor(to / step) - first + 1 }, (_, at) => (first + at) * step);
  return times.map((time) => ({ time, label: moment(time, step) }));
}

/** @param {number} x @param {number} y @param {string} anchor @param {string} text @param {string} [kind] */
function caption(x, y, anchor, text, kind = "axis") {
  return svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
}

/** @param {number} x1 @param {number} y1 @param {number} x2 @param {number} y2 @param {string} [kind] */
function rule(x1, y1, x2, y2, kind = "grid") {
  return svg("line", { x1, y1, x2, y2, class: kind });
}

/** @param {SVGElement} element @param {string[]} lines */
function withTooltip(element, lines) {
  element.addEventListener("pointermove", (event) => showTip(event, lines));
  element.addEventListener("pointerleave", hideTip);
  return element;
}

/** A small histogram for a table's row. @param {Latencies} row @param {Range} range the same for all rows */
export function sparkline(row, range) {
  const [width, height] = [200, 20];
  const x = logScale(range, 0, width);
  const most = Math.log1p(Math.max(...row.buckets.map(([, , count]) => count)));
  const strokes = row.buckets.map(([low, , count]) => {
    return `M${x(low).toFixed(1)} ${height}v${-Math.max(3, (height * Math.log1p(count)) / most).toFixed(1)}`;
  });
  const marks = [row.p50, row.p99].map((time) => time !== null && rule(x(time), 0, x(time), height, "percentile"));
  return svg("svg", { width, height, class: "sparkline" }, svg("path", { d: strokes.join("") }), ...marks);
}

/** @param {Row} row @param {(time: number) => string | null} linkOf the address of a call that took about this long */
export function histogram(row, linkOf) {
  const [top, bottom] = [50, 200];
  const range = decades(row.buckets.flatMap(([low, high]) => [low, high]));
  const counts = { from: 1, to: decades(row.buckets.map(([, , count]) => count)).to };
  const x = logScale(range, CHART.left, CHART.width - CHART.right);
  const y = logScale(counts, bottom - 12, top);
  const bars = row.buckets.map(([low, high, count]) => {
    const box = { x: x(low), y: y(count), width: Math.max(1.5, x(high + 1) - x(low) - 0.7), height: bottom - y(count) };
    return withTooltip(svg("a", { href: linkOf(low), tabindex: -1 }, svg("rect", { ...box, class: "bucket" })), [
      counted(count, "call"),
      `${duration(low)} to ${duration(high)}`,
    ]);
  });
  const named = Object.entries({ p50: row.p50, p99: row.p99, "p99.9": row.p999, max: row.max });
  const marks = named.flatMap(([name, time], at) => {
    if (time === null) return [];
    const [level, isRight] = [at * 11 + 9, x(time) > CHART.width - 130];
    const label = caption(
      x(time) + (isRight ? -4 : 4),
      level + 1,
      isRight ? "end" : "start",
      `${name} ${duration(time)}`,
      "mark",
    );
    return [rule(x(time), level - 8, x(time), bottom, "percentile"), label];
  });
  return svg(
    "svg",
    {
      viewBox: `0 0 ${CHART.width} ${bottom + 22}`,
      class: "chart histogram",
      role: "img",
      "aria-label": "latency histogram",
    },
    ...powers(counts).flatMap((count) => [
      rule(CHART.left, y(count), CHART.width - CHART.right, y(count)),
      caption(CHART.left - 8, y(count) + 4, "end", grouped(count)),
    ]),
    ...powers(range).flatMap((time) => [
      rule(x(time), top, x(time), bottom + 4),
      caption(x(time), bottom + 17, "middle", moment(time, time)),
    ]),
    ...bars,
    ...marks,
  );
}

/**
 * @param {Heat} heat @param {number} length of the recording @param {string} noun what it counts
 * @param {number | null} retiredAt @param {(key: string) => string | null} linkOf
 */
export function heatMap(heat, length, noun, retiredAt, linkOf) {
  const [top, bottom, width] = [8, 250, CHART.width - CHART.left - CHART.right];
  const range = decades(heat.cells.flatMap(([, low, high]) => [low, high]));
  const y = logScale(range, bottom, top);
  const x = (/** @type {number} */ share) => CHART.left + share * width;
  const most = heat.cells.reduce((most, cell) => Math.max(most, cell[3]), 2);
  const cells = heat.cells.map((cell) => {
    const [column, low, high, count, slowest, key] = cell;
    const isOutlier = heat.slowest.some((call) => call.key === key);
    const box = svg("rect", {
      x: x(column / heat.columns),
      y: y(high + 1),
      width: width / heat.columns,
      height: Math.max(3, y(low) - y(high + 1)),
      class: isOutlier ? "cell outlier" : "cell",
      "fill-opacity": isOutlier ? 1 : 0.3 + (0.7 * Math.log(count)) / Math.log(most),
    });
    const tip = [counted(count, noun), `${count > 1 ? "the slowest" : "it"} took ${duration(slowest)}`];
    return withTooltip(svg("a", { href: linkOf(key), tabindex: -1 }, box), tip);
  });
  const retired = retiredAt === null || retiredAt >= length ? [] : [x(Math.max(retiredAt, 0) / length)];
  return svg(
    "svg",
    { viewBox: `0 0 ${CHART.width} ${bottom + 22}`, class: "chart heat", "aria-label": "latency over time" },
    ...retired.flatMap((left) => [
      svg("rect", { x: left, y: top, width: x(1) - left, height: bottom - top, class: "untimed" }),
      caption(x(1) - 6, top + 14, "end", "retired: not timed in the grey part", "mark"),
    ]),
    ...powers(range).flatMap((time) => [
      rule(x(0), y(time), x(1), y(time)),
      caption(CHART.left - 8, y(time) + 4, "end", moment(time, time)),
    ]),
    ...ticks({ from: 0, to: length }, 10).flatMap(({ time, label }) => [
      rule(x(time / (length || 1)), top, x(time / (length || 1)), bottom + 4),
      caption(x(time / (length || 1)), bottom + 17, "middle", label),
    ]),
    ...cells,
  );
}
