// Latencies over time, of the requests or of one function, with a way to each slow one.

/** @import { Heat, Page } from "./types.d.ts" */
import { heatMap } from "./charts.js";
import { h, hint, placeholder } from "./base/dom.js";
import { address, callAddress, callLink } from "./base/route.js";
import { ask, isStandalone } from "./base/source.js";
import { counted, describeEnd, duration, moment, threadName } from "./base/text.js";

/**
 * @param {Page} page @param {Heat} heat @param {string} kind "call" or "request"
 * @param {number | null} retiredAt the time from which there are none, since they weren't timed
 */
export function heatView({ file, summary }, heat, kind, retiredAt) {
  const rows = heat.slowest.map((one) =>
    h(
      "tr",
      {},
      h("td", { class: "number" }, callLink(file, one.key, duration(one.duration), kind)),
      h("td", { class: "number" }, `at ${moment(one.start, Math.max(summary.length / 1000, 1))}`),
      h("td", {}, one.what ?? `thread ${threadName(one.thread)}`, h("small", {}, ` ${describeEnd(one.end)}`)),
    ),
  );
  const opening = isStandalone
    ? `This file can open only the ${kind}s that are links below.`
    : `Click a cell to open its slowest ${kind}.`;
  return [
    hint(`A deeper colour is more ${kind}s, and the slowest are red. ${opening}`),
    heatMap(heat, summary.length, kind, retiredAt, (key) => callAddress(file, key, kind)),
    h("h2", {}, `The slowest ${kind}s`),
    h("table", { class: "slowest" }, ...rows),
  ];
}

/** @param {Page} page */
export function requestsView(page) {
  const { requests, stalls, doubt } = page.summary;
  const [worst] = stalls;
  const count = requests.reduce((sum, row) => sum + row.calls, 0);
  const slowest = Math.max(0, ...requests.map((row) => row.max ?? 0));
  const heat = async () => {
    const found = /** @type {Heat} */ (await ask(`${page.file}/requests`));
    return found.cells.length > 0
      ? heatView(page, found, "request", null)
      : [hint("This file lists no single request.")];
  };
  return [
    h(
      "section",
      {},
      h("h1", {}, `${counted(count, "request")}, the slowest ${duration(slowest)}`),
      worst
        ? h("p", { class: "answer" }, `${worst.headline} `, h("a", { href: address(page.file, "stall") }, "See why"))
        : hint(doubt ?? "None was far slower than its like."),
    ),
    h(
      "section",
      {},
      h("h2", {}, "Latency over time"),
      hint("The quickest requests are only counted, in the table below."),
      placeholder(heat()),
    ),
  ];
}
