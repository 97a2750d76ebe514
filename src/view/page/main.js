// The frame around every view, and which view an address leads to.

/** @import { Page, Stall, Summary } from "./types.d.ts" */
/** @import { Child } from "./dom.js" */
import { button, fill, h, hideTip, hint, placeholder } from "./dom.js";
import { functionTable, functionView, requestTables } from "./functions.js";
import { address, currentRoute } from "./route.js";
import { ask, askSummary, canAsk, index } from "./source.js";
import { stallList, stallView } from "./stall.js";
import { duration } from "./text.js";
import { Timeline } from "./timeline.js";

/** @type {Timeline | null} */
let shownTimeline = null;
const filesTitle = index.files.some((listing) => listing.occasion) ? "Snapshots" : "Recordings";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** @param {boolean} isDark */
function setTheme(isDark) {
  document.documentElement.classList.toggle("dark", isDark);
  shownTimeline?.paint();
}

/** @param {number} file @param {string} view */
function topBar(file, view) {
  const tabs = [
    ["stall", "Stalls"],
    ["functions", "Functions"],
    ["timeline", "Timeline"],
  ];
  if (index.files.length > 1) tabs.push(["snapshots", filesTitle]);
  const current = view === "function" ? "functions" : view;
  const links = tabs.map(([tab = "", title = ""]) =>
    h("a", { href: address(file, tab), "aria-current": tab === current ? "page" : null }, title),
  );
  const name = index.files.length > 1 ? `${index.title} › ${index.files[file]?.name ?? ""}` : index.title;
  const flip = () => setTheme(!document.documentElement.classList.contains("dark"));
  return h(
    "nav",
    {},
    h("b", {}, "slowcall"),
    ...links,
    h("span", { class: "name" }, name),
    button({ "aria-label": "Light or dark" }, flip, "◐"),
  );
}

function snapshotList() {
  const rows = index.files.map((listing, file) =>
    h(
      "tr",
      {},
      h(
        "td",
        {},
        canAsk(`${file}/summary`)
          ? h("a", { href: address(file, listing.name.endsWith("summary.data") ? "functions" : "stall") }, listing.name)
          : listing.name,
      ),
      ...[listing.when, listing.occasion, listing.rule, listing.function].map((text) => h("td", {}, text)),
      h("td", { class: "number" }, listing.duration !== null && duration(listing.duration)),
    ),
  );
  const head = h(
    "tr",
    {},
    ...["file", "taken", "for", "rule", "function"].map((title) => h("th", {}, title)),
    h("th", { class: "number" }, "took"),
  );
  return h(
    "section",
    {},
    h("h1", {}, filesTitle),
    h("table", { class: "snapshots" }, h("thead", {}, head), h("tbody", {}, ...rows)),
  );
}

/** @param {Page} page */
function noStall(page) {
  const { doubt } = page.summary;
  const why = doubt ?? "No call ran far longer than its function typically does, other than by waiting for work.";
  return [
    h("section", {}, h("h1", {}, doubt ? "Can't tell" : "No stall"), hint(why)),
    ...requestTables(page),
    functionTable(page, "max"),
  ];
}

/** @param {Page} page @param {string} view @returns {Promise<{ content: Child[], timeline?: Timeline, aside?: Child }>} */
async function viewOf(page, view) {
  const [id, { summary }] = [page.route.get("id") ?? "0", page];
  const ofStall = (/** @type {Stall} */ stall) => {
    const timeline = new Timeline(page, stall);
    return { content: stallView(page, stall, timeline), timeline };
  };
  const row = summary.functions.find((row) => `${row.row}` === id);
  const stall = summary.stalls[Number(id)];
  if (view === "functions") return { content: [...requestTables(page), functionTable(page, "total")] };
  if (view === "function" && row) return { content: functionView(page, row) };
  if (view === "call" && /^[\d./]+$/.test(id)) return ofStall(await ask(`${page.file}/call/${id}`));
  if (view === "stall" && stall)
    return { ...ofStall(stall), aside: summary.stalls.length > 1 && stallList(page, Number(id)) };
  if (view === "stall" && summary.stalls.length === 0) return { content: noStall(page) };
  if (view !== "timeline") throw new Error("This address leads to nothing in this recording.");
  const timeline = new Timeline(page, null);
  return { content: [timeline.element], timeline };
}

/** @param {Summary} summary */
function footer({ host, when, length, overhead }) {
  const recorded = `Recorded${host && ` on ${host}`}${when ? ` from ${when}` : ""} for ${duration(length)}.`;
  const leftOut = index.leftOut ? ` It stands alone: ${index.leftOut}.` : "";
  return h("footer", {}, hint(`${recorded} ${overhead}${leftOut}`));
}

/** @param {string[]} texts */
function warnings(texts) {
  return texts.map((text) => h("p", { class: "warning" }, text));
}

function render() {
  const route = currentRoute();
  const [file, view] = [Number(route.get("file") ?? index.first), route.get("view") ?? "stall"];
  const content = async () => {
    if (view === "snapshots") return [h("main", {}, ...warnings(index.notes), snapshotList())];
    const summary = await askSummary(file);
    const { content, timeline, aside } = await viewOf({ file, summary, route }, view);
    if (body.isConnected) shownTimeline = timeline ?? null;
    return [
      aside ?? null,
      h("main", {}, ...warnings([...index.notes, ...summary.warnings]), ...content, footer(summary)),
    ];
  };
  const body = placeholder(content());
  body.className = "columns";
  shownTimeline = null;
  hideTip();
  fill(document.body, topBar(file, view), body);
}

document.title = `${index.title} · slowcall`;
setTheme(systemIsDark.matches);
systemIsDark.addEventListener("change", () => setTheme(systemIsDark.matches));
addEventListener("keydown", (event) => shownTimeline?.press(event));
addEventListener("hashchange", render);
render();
