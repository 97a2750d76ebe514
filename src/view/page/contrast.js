// A call beside a typical call of the same function.

/** @import { Contrast, Page, Side } from "./types.d.ts" */
import { h, hint, meter } from "./base/dom.js";
import { address, callLink } from "./base/route.js";
import { counted, duration, grouped, threadName } from "./base/text.js";

/** @param {Side} side @param {number} whole @param {string} kind */
function sideCells(side, whole, kind) {
  const times = side.calls > 1 && h("small", {}, `${grouped(side.calls)}× `);
  return [
    h("td", { class: "number" }, times, side.calls > 0 ? duration(side.total) : "–"),
    h("td", { class: "room" }, side.calls > 0 && meter(kind, side.total / whole)),
  ];
}

/** Says which call is the typical one, or why there is none. @param {Page} page @param {Contrast} contrast */
function describeTypical({ file, summary }, { typical, median }) {
  if (typical) {
    const link = callLink(file, typical.key, `a real one of ${duration(typical.duration)}`);
    return [
      "The typical call is ",
      link,
      `, on thread ${threadName(typical.thread)}; the median is ${duration(median)}. Marked lines spent the difference themselves.`,
    ];
  }
  if (median === null) return ["This function has too few calls to have a typical one."];
  if (median >= summary.minDuration)
    return [`No call near the median of ${duration(median)} was kept around that time.`];
  return [
    `A typical call takes ${duration(median)}, which is too short to be kept. Record with --min-duration 0 to have one here.`,
  ];
}

/** @param {Page} page @param {Contrast} contrast */
export function contrastView(page, contrast) {
  const { lines, typical, paused, leftOut } = contrast;
  const whole = Math.max(1, lines[0]?.slow.total ?? 0, lines[0]?.typical.total ?? 0);
  const rows = lines.map((line) => {
    const name = h(
      "td",
      { class: "name", title: line.name },
      h("a", { href: address(page.file, "function", line.row) }, line.short),
    );
    name.style.paddingLeft = `${10 + 12 * Math.min(line.depth, 24)}px`;
    const difference = line.slow.own - line.typical.own;
    return h(
      "tr",
      { class: line.isMarked ? "marked" : null },
      name,
      ...sideCells(line.slow, whole, "slow"),
      ...(typical ? sideCells(line.typical, whole, "typical") : []),
      h("td", { class: "number" }, `${typical && difference > 0 ? "+" : ""}${duration(difference)}`),
    );
  });
  const heading = (/** @type {string} */ text) => [h("th", { class: "number" }, text), h("th")];
  const own = h("th", { class: "number" }, typical ? "own difference" : "own time");
  const head = h(
    "tr",
    {},
    h("th", {}, "function"),
    ...heading("this call"),
    ...(typical ? heading("typical") : []),
    own,
  );
  return [
    hint(...describeTypical(page, contrast), !typical && " Marked lines spent over a tenth of this call themselves."),
    paused > 0 &&
      hint(
        h("span", { class: "swatch tracer" }),
        `slowcall paused this call for ${duration(paused)}, which the times below include.`,
      ),
    h("table", { class: "contrast" }, h("thead", {}, head), h("tbody", {}, ...rows)),
    leftOut > 0 && hint(`Not listed: ${counted(leftOut, "path")} with less of a difference.`),
  ];
}
