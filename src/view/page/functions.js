// The tables of functions and of requests, and one function's latencies.

/** @import { Exchanges, Heat, Latencies, Page, Range, Row } from "./types.d.ts" */
import { decades, histogram, sparkline } from "./charts.js";
import { button, fill, h, hint, placeholder } from "./base/dom.js";
import { heatView } from "./heat.js";
import { address, callAddress, updateRoute } from "./base/route.js";
import { LEFT_OUT, ask, canAsk } from "./base/source.js";
import { counted, duration, grouped, moment } from "./base/text.js";

const ROWS_AT_FIRST = 200;
const RETIRED =
  "Retired: it was called so often that timing it cost too much, so slowcall stopped. Its later calls are in no figure. " +
  "`slowcall record --only NAME` keeps it timed.";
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

/** How the function was timed, if not exactly. @param {Row} row */
function timing(row) {
  return row.isRetired ? "retired" : row.samples !== null ? "light" : "";
}

/** Makes a test for the rows that have all the query's words. * and ? are wildcards. @param {string} query */
function matcher(query) {
  const words = query
    .toLowerCase()
    .split(/[\s*@()[\]]+/)
    .map((word) => new RegExp(word.replace(/[^\w?]/g, "\\$&").replaceAll("?", ".")));
  return (/** @type {Row} */ row) =>
    words.every((word) => word.test(`${row.name} ${row.short} ${row.module} ${timing(row)}`.toLowerCase()));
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

/** @param {Latencies} row @param {Range} range @param {number | null} open the time of a call that had not ended */
function latencyCells(row, range, open = null) {
  const isOpenLongest = open !== null && open > (row.max ?? 0);
  return [
    h("td", { class: "number" }, grouped(row.calls)),
    ...[row.max === null ? null : row.total, row.p50, row.p99, row.p999].map((time) =>
      h("td", { class: "number" }, duration(time)),
    ),
    isOpenLongest
      ? h("td", { class: "number", title: "This call had not ended" }, `> ${duration(open)}`)
      : h("td", { class: "number" }, duration(row.max)),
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
    placeholder: "Search names and modules, or: retired",
    "aria-label": "Search",
    value: route.get("search"),
  });
  const [head, body, foot] = [h("tr"), h("tbody"), h("div")];
  let room = Number(route.get("rows")) || ROWS_AT_FIRST;
  sort = route.get("sort") ?? sort;

  const line = (/** @type {Row} */ row) =>
    h(
      "tr",
      {},
      h(
        "td",
        { class: "name", title: row.name },
        timing(row) !== "" && h("small", { class: "tag" }, timing(row)),
        h("a", { href: address(file, "function", row.row) }, row.short),
        h("small", {}, ` ${row.module}`),
      ),
      ...latencyCells(row, range, row.open),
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
    updateRoute({ rows: `${room}` });
    update();
  };
  const update = () => {
    const key = COLUMNS.find(([key]) => [key, `-${key}`].includes(sort))?.[0] ?? "total";
    const way = sort.startsWith("-") ? -1 : 1;
    const rows = summary.functions.filter(matcher(search.value));
    const value = (/** @type {Row} */ row) =>
      key === "name" ? 0 : Math.max(row[key] ?? -1, key === "max" ? (row.open ?? -1) : -1);
    rows.sort((a, b) => way * (key === "name" ? a.short.localeCompare(b.short) : value(b) - value(a)));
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

/** The functions that could not be traced. @param {Page} page */
export function skippedView({ summary: { skipped } }) {
  const all = skipped.reduce((sum, { count }) => sum + count, 0);
  const reasons = skipped.map(({ reason, count, names }) =>
    h(
      "details",
      {},
      h("summary", {}, `${grouped(count)}: ${reason}`),
      h("p", { class: "path" }, names.join(", "), count > names.length && ", …"),
    ),
  );
  const meaning = hint("These were left as they are. Their time counts as their callers'.");
  return all > 0 && h("section", {}, h("h2", {}, counted(all, "skipped function")), meaning, ...reasons);
}

/** @param {Page} page @param {Row} row @param {Heat} heat */
function overTime(page, row, heat) {
  const { minDuration, run, hasCalls } = page.summary;
  const kept = minDuration > 0 ? `Only calls of ${duration(minDuration)} or more are kept one by one. ` : "";
  const extent = run === null ? "" : "The histogram is of the whole run, and this is of the snapshot alone. ";
  const none = hasCalls ? "None of this function's is in this file." : "This file has no single calls.";
  return heat.cells.length === 0
    ? [hint(`${kept}${extent}${none}`)]
    : [hint(`${kept}${extent}`), ...heatView(page, heat, "call", row.retiredAt)];
}

/** @param {Page} page @param {Row} row */
export function functionView(page, row) {
  const facts = [
    row.module,
    row.source,
    counted(row.calls, "call"),
    row.max !== null && `${duration(row.total)} in all`,
    row.open !== null && `a call had not ended after ${duration(row.open)}`,
    row.samples !== null && `timed lightly, so the times are estimated from ${counted(row.samples, "sample")}`,
    row.hasGaps && "not counted while it was switched off",
  ];
  const content = async () => {
    const path = `${page.file}/heat/${row.row}`;
    const heat = row.isSpan || !canAsk(path) ? null : /** @type {Heat} */ (await ask(path));
    const slowestAround = (/** @type {number} */ time) => {
      const cells = heat?.cells.filter(([, low, high]) => low <= time && time <= high) ?? [];
      const key = cells.sort((a, b) => b[4] - a[4])[0]?.[5];
      return key === undefined ? null : callAddress(page.file, key, "call");
    };
    const without = row.isSpan ? "A span has no heat map. `slowcall calls --events` lists its times." : LEFT_OUT;
    return [
      h(
        "section",
        {},
        h("h1", {}, row.short),
        row.short !== row.name &&
          h("details", {}, h("summary", {}, "Its full name"), h("p", { class: "path" }, row.name)),
        hint(facts.filter(Boolean).join(" · ")),
        row.isRetired && h("p", { class: "warning" }, RETIRED),
        row.buckets.length > 0 ? histogram(row, slowestAround) : hint("No call has ended."),
      ),
      h("section", {}, h("h2", {}, "Latency over time"), ...(heat ? overTime(page, row, heat) : [hint(without)])),
    ];
  };
  return [placeholder(content())];
}
