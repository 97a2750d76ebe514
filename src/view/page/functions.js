// The tables of functions and of requests, and one function's latencies.

/** @import { Exchanges, Heat, Latencies, Page, Range, Row } from "./types.d.ts" */
import { decades, heatMap, histogram, sparkline } from "./charts.js";
import { button, fill, h, hint, placeholder } from "./dom.js";
import { address, callLink, updateRoute } from "./route.js";
import { ask, canAsk } from "./source.js";
import { counted, describeEnd, duration, grouped, moment, threadName } from "./text.js";

const ROWS_AT_FIRST = 200;
/** @type {[key: "name" | "calls" | "total" | "p50" | "p99" | "p999" | "max", title: string][]} */
const COLUMNS = [
  ["name", "function"],
  ["calls", "calls"],
  ["total", "total"],
  ["p50", "p50"],
  ["p99", "p99"],
  ["p999", "p99.9"],
  ["max", "max"],
];

/** Makes a test for the rows that have all the query's words. * and ? are wildcards. @param {string} query */
function matcher(query) {
  const words = query
    .toLowerCase()
    .split(/[\s*@]+/)
    .map((word) => new RegExp(word.replace(/[^\w?]/g, "\\$&").replaceAll("?", ".")));
  return (/** @type {Row} */ row) => words.every((word) => word.test(`${row.name} ${row.module}`.toLowerCase()));
}

/** @param {Latencies[]} rows */
function rangeOf(rows) {
  return decades(rows.flatMap((row) => row.buckets.flatMap(([low, high]) => [low, high])));
}

/** @param {Range} range */
function rangeHeading({ from, to }) {
  const ends = [from, to].map((time) => h("span", {}, moment(time, time)));
  return h("th", { class: "range", title: "Lines mark p50 and p99" }, ...ends);
}

/** @param {Latencies} row @param {Range} range */
function latencyCells(row, range) {
  return [
    h("td", { class: "number" }, grouped(row.calls)),
    ...[row.max === null ? null : row.total, row.p50, row.p99, row.p999, row.max].map((time) =>
      h("td", { class: "number" }, duration(time)),
    ),
    h("td", {}, sparkline(row, range)),
  ];
}

/** @param {string} title @param {string} firstColumn @param {Exchanges[]} rows */
function exchangeTable(title, firstColumn, rows) {
  const range = rangeOf(rows);
  const numbers = COLUMNS.slice(1).map(([, title]) => h("th", { class: "number" }, title));
  const head = h("tr", {}, h("th", {}, firstColumn), ...numbers, rangeHeading(range));
  const line = (/** @type {Exchanges} */ row) =>
    h(
      "tr",
      {},
      h("td", { class: "name" }, row.address, h("small", {}, ` ${row.label ?? ""}`)),
      ...latencyCells(row, range),
    );
  return h(
    "section",
    {},
    h("header", {}, h("h2", {}, title)),
    h("table", { class: "requests" }, h("thead", {}, head), h("tbody", {}, ...rows.map(line))),
  );
}

/** The tables of the requests that the program served and sent, if it did. @param {Page} page */
export function requestTables({ summary: { requests, dependencies } }) {
  return [
    requests.length > 0 && exchangeTable("Requests", "listener", requests),
    dependencies.length > 0 && exchangeTable("Dependencies", "peer", dependencies),
  ];
}

/** @param {Page} page @param {string} sort the key of a column, after a minus for the reverse order */
export function functionTable({ file, summary, route }, sort) {
  const range = rangeOf(summary.functions);
  const search = h("input", {
    type: "search",
    placeholder: "Search functions and modules",
    "aria-label": "Search",
    value: route.get("search"),
  });
  const [head, body, foot] = [h("tr"), h("tbody"), h("div")];
  let room = ROWS_AT_FIRST;
  sort = route.get("sort") ?? sort;

  const line = (/** @type {Row} */ row) =>
    h(
      "tr",
      {},
      h(
        "td",
        { class: "name", title: row.name },
        h("a", { href: address(file, "function", row.row) }, row.name),
        h("small", {}, ` ${row.module}${row.isRetired ? ", retired" : ""}`),
      ),
      ...latencyCells(row, range),
    );
  const headings = COLUMNS.map(([key, title]) => {
    const choose = () => {
      sort = sort === key ? `-${key}` : key;
      updateRoute({ sort });
      update();
    };
    return {
      key,
      cell: h("th", { class: key === "name" ? null : "number" }, button({ class: "sort" }, choose, title)),
    };
  });
  const more = () => {
    room *= 4;
    update();
  };
  const update = () => {
    const key = COLUMNS.find(([key]) => [key, `-${key}`].includes(sort))?.[0] ?? "total";
    const way = sort.startsWith("-") ? -1 : 1;
    const rows = summary.functions.filter(matcher(search.value));
    rows.sort((a, b) => way * (key === "name" ? a.name.localeCompare(b.name) : (b[key] ?? -1) - (a[key] ?? -1)));
    const order = (way === 1) === (key === "name") ? "ascending" : "descending";
    headings.forEach((heading) => heading.cell.setAttribute("aria-sort", heading.key === key ? order : "none"));
    fill(body, ...rows.slice(0, room).map(line));
    const none = summary.functions.length > 0 ? "No function matches." : "No call was recorded.";
    fill(
      foot,
      rows.length === 0 && hint(none),
      rows.length > room && hint(`${grouped(room)} of ${grouped(rows.length)} `, button({}, more, "Show more")),
    );
  };
  search.addEventListener("input", () => {
    updateRoute({ search: search.value });
    update();
  });
  fill(head, ...headings.map(({ cell }) => cell), rangeHeading(range));
  update();
  return h(
    "section",
    {},
    h("header", {}, h("h2", {}, counted(summary.functions.length, "function")), search),
    h("table", { class: "functions" }, h("thead", {}, head), body),
    foot,
  );
}

/** @param {Page} page @param {Heat} heat */
function heatView({ file, summary }, heat) {
  const kept =
    summary.minDuration > 0 ? `Only calls of ${duration(summary.minDuration)} or more are kept one by one. ` : "";
  if (heat.cells.length === 0)
    return [hint(summary.hasCalls ? `${kept}This function has none.` : "This file has no single calls.")];
  const calls = heat.slowest.map((call) =>
    h(
      "tr",
      {},
      h("td", { class: "number" }, callLink(file, call.key, duration(call.duration))),
      h("td", { class: "number" }, `at ${moment(call.start, Math.max(summary.length / 1000, 1))}`),
      h("td", {}, `thread ${threadName(call.thread)}`, h("small", {}, ` ${describeEnd(call.end)}`)),
    ),
  );
  return [
    hint(`${kept}A deeper colour is more calls, and the slowest are red. Click a cell to open its slowest call.`),
    heatMap(heat, summary.length, (cell) =>
      canAsk(`${file}/call/${cell[5]}`) ? address(file, "call", cell[5]) : null,
    ),
    h("h2", {}, "The slowest calls"),
    h("table", { class: "slowest" }, ...calls),
  ];
}

/** @param {Page} page @param {Row} row */
export function functionView(page, row) {
  const facts = [
    row.module,
    row.source,
    counted(row.calls, "call"),
    row.max !== null && `${duration(row.total)} in all`,
    row.samples !== null && `timed lightly, so the times are estimated from ${counted(row.samples, "sample")}`,
    row.isRetired && "counted only until it was retired",
    row.hasGaps && "not counted while it was switched off",
  ];
  const heat = async () => heatView(page, /** @type {Heat} */ (await ask(`${page.file}/heat/${row.row}`)));
  return [
    h(
      "section",
      {},
      h("h1", {}, row.name),
      hint(facts.filter(Boolean).join(" · ")),
      row.buckets.length > 0 ? histogram(row) : hint("No call has ended."),
    ),
    h(
      "section",
      {},
      h("h2", {}, "Latency over time"),
      row.isSpan ? hint("A span has no heat map. `slowcall calls --events` lists its times.") : placeholder(heat()),
    ),
  ];
}
