// The frame around every view, and which view an address leads to.

/** @import { Page, Stall, Summary } from "./types.d.ts" */
/** @import { Child } from "./base/dom.js" */
import { button, fill, h, hideTip, hint, placeholder } from "./base/dom.js";
import { functionTable, functionView, requestTables, skippedView } from "./functions.js";
import { requestsView } from "./heat.js";
import { keepPlace, restorePlace } from "./base/place.js";
import { address, currentRoute } from "./base/route.js";
import { ask, askSummary, canAsk, index } from "./base/source.js";
import { stallList, stallView } from "./stall.js";
import { duration } from "./base/text.js";
import { Timeline } from "./timeline.js";

/** @type {Timeline | null} */
let shownTimeline = null;
const filesTitle = index.files.some((listing) => listing.occasion) ? "Snapshots" : "Recordings";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function setTheme() {
  const chosen = sessionStorage.getItem("theme");
  document.documentElement.classList.toggle("dark", chosen ? chosen === "dark" : systemIsDark.matches);
  shownTimeline?.paint();
}

/** @param {number} file @param {string} view @param {Summary | null} summary */
function topBar(file, view, summary) {
  const tabs = [
    ...(summary?.requests.length ? [["requests", "Requests"]] : []),
    ["stall", "Stalls"],
    ["functions", "Functions"],
    ["timeline", "Timeline"],
  ];
  if (index.files.length > 1) tabs.push(["snapshots", filesTitle]);
  const current = { function: "functions", request: "requests" }[view] ?? view;
  const links = tabs.map(([tab = "", title = ""]) =>
    h("a", { href: address(file, tab), "aria-current": tab === current ? "page" : null }, title),
  );
  const name = index.files.length > 1 ? `${index.title} › ${index.files[file]?.name ?? ""}` : index.title;
  const flip = () => {
    sessionStorage.setItem("theme", document.documentElement.classList.contains("dark") ? "light" : "dark");
    setTheme();
  };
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
          : `${listing.name} (left out of this file)`,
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
  if (view === "snapshots") return { content: [snapshotList()] };
  if (view === "requests") return { content: [...requestsView(page), ...requestTables(page)] };
  if (view === "functions") return { content: [functionTable(page, "total"), skippedView(page)] };
  if (view === "function" && row) return { content: functionView(page, row) };
  if (["call", "request"].includes(view) && /^[\d./]+$/.test(id))
    return ofStall(await ask(`${page.file}/${view}/${id}`));
  if (view === "stall" && stall)
    return { ...ofStall(stall), aside: summary.stalls.length > 1 && stallList(page, Number(id)) };
  if (view === "stall" && summary.stalls.length === 0) return { content: noStall(page) };
  if (view !== "timeline") throw new Error("This address leads to nothing in this recording.");
  const timeline = new Timeline(page, null);
  return { content: [timeline.element], timeline };
}

/** @param {Summary} summary */
function footer({ host, when, length, run, hasCalls, overhead }) {
  const ofRun = run === null ? "" : ` The histograms are of the whole run so far, ${duration(run)}.`;
  const extent = run !== null && !hasCalls ? "" : `${when ? ` from ${when}` : ""} for ${duration(length)}`;
  const recorded = `Recorded${host && ` on ${host}`}${extent}.${ofRun}`;
  const leftOut = index.leftOut ? ` It stands alone: ${index.leftOut}.` : "";
  return h("footer", {}, hint(`${recorded} ${overhead}${leftOut}`));
}

/** @param {string[]} texts */
function warnings(texts) {
  return texts.map((text) => h("p", { class: "warning" }, text));
}

function render() {
  const route = currentRoute();
  const file = Number(route.get("file") ?? index.first);
  const bar = topBar(file, route.get("view") ?? "", null);
  const content = async () => {
    const summary = await askSummary(file);
    const view = route.get("view") ?? (summary.requests.length > 0 && !summary.hasOutlier ? "requests" : "stall");
    bar.replaceWith(topBar(file, view, summary));
    const { content, timeline, aside } = await viewOf({ file, summary, route }, view);
    const main = h(
      "main",
      { tabindex: -1 },
      ...warnings([...index.notes, ...summary.warnings]),
      ...content,
      footer(summary),
    );
    if (body.isConnected) {
      shownTimeline = timeline ?? null;
      document.title = `${main.querySelector("h1, h2")?.textContent ?? view} · ${index.title} · slowcall`;
    }
    return [aside ?? null, main];
  };
  const body = placeholder(content());
  body.className = "columns";
  shownTimeline = null;
  hideTip();
  fill(document.body, bar, body);
  restorePlace();
}

setTheme();
keepPlace();
systemIsDark.addEventListener("change", setTheme);
addEventListener("keydown", (event) => shownTimeline?.press(event));
addEventListener("hashchange", render);
render();
