// One stall or call: its explanation, its timeline, and a typical call beside it.

/** @import { Contrast, Explained, Hop, Other, Page, Part, Path, Stall } from "./types.d.ts" */
/** @import { Timeline } from "./timeline.js" */
import { contrastView } from "./contrast.js";
import { button, h, hint, meter, placeholder } from "./base/dom.js";
import { hopPicture } from "./hops.js";
import { address, pathLinks } from "./base/route.js";
import { ask, canAsk, index } from "./base/source.js";
import { counted, duration, grouped, percent, threadKey, threadName } from "./base/text.js";

/** Of the callers, of another thread's path and of the kernel's stack, only this many innermost functions are shown. */
const INNERMOST = 6;

/** @param {Path} path @param {number} first @returns {Path} */
function elided(path, first) {
  return first > 0 ? [["…", "", "…"], ...path.slice(first)] : path;
}

/** @param {string | null} place */
function placeTag(place) {
  return place !== null && h("span", { class: "place" }, place);
}

/** @param {Page} page @param {Other} other @param {boolean} isCycle @param {Timeline | null} timeline */
function otherView(page, other, isCycle, timeline) {
  const name = other.who;
  const isKnown = other.path.length > 0 && !isCycle;
  const show = () => timeline?.reveal(other.thread, other.cause, other.path);
  return h(
    "div",
    { class: "other" },
    `${other.verb} `,
    isKnown && timeline ? button({ class: "link" }, show, name) : name,
    isCycle && ", so they wait for each other",
    isKnown && other.cause !== "unknown" && `, which was ${other.label}${other.resource ? ` (${other.resource})` : ""}`,
    isKnown && " in ",
    isKnown && pathLinks(page, elided(other.path, other.path.length - INNERMOST)),
    isKnown && placeTag(other.place),
  );
}

/** @param {Page} page @param {Explained} stall @param {Part} part @param {Part[]} earlier @param {Timeline | null} timeline */
function partView(page, stall, part, earlier, timeline) {
  // Leave out the start of the path if an earlier part has already shown it.
  const shared = (/** @type {Part} */ other) =>
    [...part.path, []].findIndex(([name], at) => name === undefined || name !== other.path[at]?.[0]);
  const common = Math.max(0, ...earlier.map(shared));
  const chain = [stall.thread, ...part.others.map((other) => other.thread)].map(threadKey);
  const isRunning = ["cpu", "kernel", "page_faults"].includes(part.cause);
  const hasKernel = part.kernel.length > 0 && ["kernel", "disk", "blocked"].includes(part.cause);
  const show = () => timeline?.reveal(stall.thread, part.cause, part.path);
  return h(
    "tr",
    {},
    h("td", { class: "number" }, h("b", {}, duration(part.time))),
    h(
      "td",
      { class: "cause" },
      h("span", { class: `swatch ${part.cause}` }),
      timeline ? button({ class: "link", title: "Show it on the timeline" }, show, part.label) : part.label,
    ),
    h(
      "td",
      {},
      part.cause !== "tracer" &&
        h("div", {}, pathLinks(page, elided(part.path, common > 2 ? common - 1 : 0)), placeTag(part.place)),
      part.resource !== null && h("div", {}, part.resource),
      part.detail !== null && h("div", {}, part.detail),
      hasKernel &&
        h(
          "div",
          { class: "faint" },
          "kernel: ",
          pathLinks(
            page,
            elided(
              part.kernel.map((name) => [name, "[kernel]", name]),
              part.kernel.length - INNERMOST,
            ),
          ),
        ),
      ...part.others.map((other, at) =>
        otherView(
          page,
          other,
          other.verb === "held by" && !other.isTask && chain.indexOf(threadKey(other.thread)) <= at,
          timeline,
        ),
      ),
      part.isInferred && !isRunning && h("div", { class: "faint" }, "inferred"),
    ),
  );
}

/** @param {Page} page @param {Explained} stall @param {Timeline | null} timeline */
function causeTable(page, stall, timeline) {
  const shown = stall.parts.filter((part) => part.time >= stall.duration / 100);
  const rest = stall.parts.slice(shown.length);
  const restRow = h(
    "tr",
    { class: "faint" },
    h("td", { class: "number" }, duration(rest.reduce((sum, part) => sum + part.time, 0))),
    h("td", { colspan: 2 }, [...new Set(rest.map((part) => part.label))].join(", ")),
  );
  return h(
    "table",
    { class: "causes" },
    ...shown.map((part, at) => partView(page, stall, part, shown.slice(0, at), timeline)),
    rest.length > 0 && restRow,
  );
}

/** @param {Explained} stall */
function circumstanceLines(stall) {
  return stall.circumstances.map((line) => h("div", { class: "path circumstance" }, line));
}

/** Its functions and threads are of another file, so none is a link. @param {Page} page @param {Hop} hop */
function hopView(page, hop) {
  const file = index.files.findIndex((listing) => listing.name === hop.file);
  const link =
    canAsk(`${file}/summary`) && file >= 0 && h("a", { href: address(file, "stall") }, "Open that recording");
  return h(
    "div",
    { class: "hop" },
    h("header", {}, h("h2", {}, hop.heading), link),
    ...circumstanceLines(hop),
    causeTable({ ...page, summary: { ...page.summary, functions: [] } }, hop, null),
  );
}

/** @param {Page} page @param {Stall} stall @param {Timeline} timeline @param {HTMLElement | false} comparison */
function explanation(page, stall, timeline, comparison) {
  const facts = [
    `thread ${threadName(stall.thread)}`,
    stall.when,
    stall.count > 1 && `the worst of ${grouped(stall.count)} alike`,
  ];
  return h(
    "section",
    { class: "explanation" },
    h("h1", {}, stall.headline),
    hint(
      facts.filter(Boolean).join(" · "),
      stall.callers.length > 0 && " · under ",
      pathLinks(page, elided(stall.callers, stall.callers.length - INNERMOST)),
    ),
    ...circumstanceLines(stall),
    stall.hops.length > 0
      ? hopPicture(stall)
      : h("div", { class: "shares" }, ...stall.parts.map((part) => meter(part.cause, part.time / stall.duration))),
    causeTable(page, stall, timeline),
    ...stall.hops.map((hop) => hopView(page, hop)),
    comparison &&
      hint(button({ class: "link" }, () => comparison.scrollIntoView(), "Compare it with a typical call ↓")),
  );
}

/** @param {Page} page @param {Stall} stall @param {Timeline} timeline */
export function stallView(page, stall, timeline) {
  const compared = async () =>
    contrastView(page, /** @type {Contrast} */ (await ask(`${page.file}/contrast/${stall.key}`)));
  const comparison =
    stall.key !== null && h("section", {}, h("h2", {}, "Beside a typical call"), placeholder(compared()));
  return [explanation(page, stall, timeline, comparison), timeline.element, comparison];
}

/** @param {Page} page @param {number} current */
export function stallList({ file, summary }, current) {
  const items = summary.stalls.map((stall, at) => {
    const chief = stall.parts.find((part) => part.cause === stall.cause);
    return h(
      "a",
      { href: address(file, "stall", at), "aria-current": at === current ? "page" : null },
      h(
        "div",
        {},
        h("span", { class: "name", title: stall.function }, stall.subject),
        h("b", {}, duration(stall.duration)),
      ),
      h(
        "div",
        { class: "faint" },
        h("span", { class: "name" }, h("span", { class: `swatch ${chief?.cause}` }), chief?.label ?? ""),
        `${stall.count > 1 ? `${grouped(stall.count)}× · ` : ""}${stall.share > 0 ? percent(stall.share) : ""}`,
      ),
    );
  });
  const more = summary.stallKinds - summary.stalls.length;
  return h(
    "aside",
    {},
    h("h2", {}, "Stalls"),
    hint("With their share of the time that all stalls lost"),
    ...items,
    more > 0 && hint(`Not listed: ${counted(more, "lesser kind")}.`),
  );
}
