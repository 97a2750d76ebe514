// The timeline. A zoom or a pan first redraws the picture at hand, and then asks for one with the right detail.

/** @import { Page, Path, Picture, Range, Spot, Stall, Thread } from "./types.d.ts" */
import { button, failure, fill, h, hideTip, hint, showTip } from "./base/dom.js";
import { GUTTER, Painter } from "./paint.js";
import { callLink, updateRoute } from "./base/route.js";
import { askPicture, isStandalone } from "./base/source.js";
import { counted, describeEnd, duration, grouped, threadKey, threadName } from "./base/text.js";

/** The shortest range that can be shown, in nanoseconds. */
const NARROWEST = 50;
const THREADS_AT_FIRST = 16;

/** @param {Range} range @param {number} margin as a share of its length @returns {Range} */
function padded({ from, to }, margin) {
  return { from: from - (to - from) * margin, to: to + (to - from) * margin };
}

/** The lines of the tooltip for a bar, a state or a sample. @param {Picture} picture @param {Spot} spot */
function describe(picture, { track, bar, state, sample }) {
  if (bar) {
    const [start, length, row, count, end] = bar;
    const name = picture.names[row] ?? "";
    return count > 1
      ? [`${counted(count, "short call")} within ${duration(length)}`, `the longest is of ${name}`]
      : [name + (track.values[`${start} ${length} ${row}`] ?? ""), duration(length), describeEnd(end)];
  }
  if (state) {
    const other = state.other
      ? `${state.kind === "preempted" ? "the CPU went to" : "ended by"} ${threadName(state.other)}`
      : "";
    const rough = state.isMixed ? "zoom in to tell its short states apart" : state.isRough ? "inferred" : "";
    return [
      state.isMixed ? `mostly ${state.label}` : state.label,
      `${duration(state.end - state.start)} in this picture`,
      state.resource ?? "",
      other,
      rough,
    ];
  }
  if (sample?.[1] === "hit") return sample[2];
  return sample ? ["a sample of the stack", ...sample[2]] : [];
}

/** Names a spot in an address. @param {Spot} spot */
function spotKey({ track, bar, state, from, to }) {
  return [threadKey(track.thread), bar ? bar[5] : state ? "state" : "sample", Math.round((from + to) / 2)].join("_");
}

export class Timeline {
  /** @param {Page} page @param {Stall | null} stall */
  constructor(page, stall) {
    this.page = page;
    this.stall = stall;
    const whole = { from: 0, to: Math.max(page.summary.length, NARROWEST) };
    this.home = stall
      ? padded({ from: stall.start, to: stall.start + Math.max(stall.duration, NARROWEST) }, 0.08)
      : whole;
    this.bounds = { from: Math.min(whole.from, this.home.from), to: Math.max(whole.to, this.home.to) };
    const [from = NaN, to = NaN] = ["from", "to"].map((name) => Number.parseFloat(page.route.get(name) ?? ""));
    this.range = from < to ? this.bounded({ from, to }) : this.home;
    this.threads = Number(page.route.get("threads")) || THREADS_AT_FIRST;
    /** The selection of the address, until there is a picture to find it in. */
    this.wanted = page.route.get("selected");
    /** @type {Picture | null} */
    this.picture = null;
    /** @type {Spot | null} */
    this.selected = null;
    /** @type {"idle" | "asking" | "outdated"} */
    this.request = "idle";
    this.frame = 0;
    this.routeTimer = 0;

    this.canvas = h("canvas", { tabindex: 0, "aria-label": "timeline" });
    this.span = h("span", { class: "span" });
    this.legend = h("span", { class: "legend" });
    this.details = h("div", { class: "details", "aria-live": "polite" });
    this.notes = h("div");
    const tools = h(
      "span",
      { class: "tools" },
      this.span,
      button({ "aria-label": "Zoom out" }, () => this.zoom(2), "−"),
      button({ "aria-label": "Zoom in" }, () => this.zoom(0.5), "+"),
      stall && button({}, () => this.show(this.home), "This one"),
      button({}, () => this.show(whole), "Everything"),
    );
    const header = h("header", {}, h("h2", {}, "Timeline"), this.legend, tools);
    this.head = h("div", { class: "head" }, header, this.notes, this.details);
    this.element = h("section", { class: "timeline", "aria-busy": "true" }, this.head, h("div", {}, this.canvas));
    this.describeChoice();
    this.listen();
    let width = 0;
    new ResizeObserver(() => {
      if (this.canvas.clientWidth > GUTTER && this.canvas.clientWidth !== width) this.refresh();
      width = this.canvas.clientWidth;
    }).observe(this.canvas);
  }

  /** @param {Range} range @returns {Range} */
  bounded({ from, to }) {
    const length = Math.min(Math.max(to - from, NARROWEST), this.bounds.to - this.bounds.from);
    const start = Math.min(Math.max((from + to - length) / 2, this.bounds.from), this.bounds.to - length);
    return { from: start, to: start + length };
  }

  /** @param {Range} range */
  show(range) {
    this.range = this.bounded(range);
    const edge = (/** @type {number} */ time) => (range === this.home ? "" : `${Math.round(time)}`);
    // Browsers limit how often the address may change.
    clearTimeout(this.routeTimer);
    this.routeTimer = setTimeout(
      () => this.canvas.isConnected && updateRoute({ from: edge(this.range.from), to: edge(this.range.to) }),
      120,
    );
    this.refresh();
  }

  /** @param {number} factor @param {number} [pivot] the share of the width that stays put */
  zoom(factor, pivot = 0.5) {
    const { from, to } = this.range;
    const growth = Math.max((to - from) * factor, NARROWEST) - (to - from);
    this.show({ from: from - growth * pivot, to: to + growth * (1 - pivot) });
  }

  /** @param {number} share of the width */
  pan(share) {
    const { from, to } = this.range;
    this.show({ from: from + (to - from) * share, to: to + (to - from) * share });
  }

  /** @param {Range} range */
  ask(range) {
    return askPicture(
      this.page.file,
      range,
      this.canvas.clientWidth - GUTTER,
      this.threads,
      this.stall?.involved ?? [],
    );
  }

  /** Repaints, and asks for a new picture. Only one request is under way at a time, so fast input queues no work. */
  async refresh() {
    cancelAnimationFrame(this.frame);
    this.frame = requestAnimationFrame(() => this.paint());
    if (this.request !== "idle") {
      this.request = "outdated";
      return;
    }
    this.element.setAttribute("aria-busy", "true");
    try {
      while (this.request !== "asking") {
        this.request = "asking";
        this.picture = await this.ask(this.range);
        this.annotate(this.picture);
        this.restoreChoice();
        this.paint();
      }
    } catch (error) {
      fill(this.notes, failure(error));
    }
    this.request = "idle";
    this.element.removeAttribute("aria-busy");
  }

  painter() {
    return this.picture && new Painter(this.canvas, this.picture, this.range);
  }

  paint() {
    cancelAnimationFrame(this.frame);
    this.span.textContent = duration(this.range.to - this.range.from);
    const top = (document.querySelector("nav")?.offsetHeight ?? 0) + this.head.offsetHeight;
    this.canvas.style.top = `${top}px`;
    this.painter()?.paint(this.stall, this.selected, innerHeight - top);
  }

  /** Updates the legend, and the remarks under the canvas. @param {Picture} picture */
  annotate(picture) {
    const kinds = new Map(picture.tracks.flatMap((track) => track.states.map((state) => [state.kind, state.label])));
    // Each of these shares its colour with a more specific state, which then stands for both in the legend.
    if (kinds.has("blocked")) kinds.delete("asleep");
    if (kinds.has("preempted")) kinds.delete("ready");
    fill(
      this.legend,
      ...[...kinds].sort().map(([kind, label]) => h("span", {}, h("span", { class: `swatch ${kind}` }), label)),
    );
    const more = () => {
      this.threads *= 2;
      updateRoute({ threads: `${this.threads}` });
      this.refresh();
    };
    const { minDuration } = this.page.summary;
    const isCoarse = picture.grain > (4 * (this.range.to - this.range.from)) / this.canvas.clientWidth + 1;
    fill(
      this.notes,
      hint(
        picture.tracks.length === 0 && "Nothing was recorded at this time. ",
        minDuration > 0 && `Calls under ${duration(minDuration)} were only counted. `,
        !picture.hasStates && "Zoom in to see the threads' states and samples. ",
        picture.hasDeeper && "The deepest calls are not drawn. ",
        isCoarse && "This file has no finer detail here. ",
        picture.hiddenThreads > 0 && `Less busy threads that are not drawn: ${grouped(picture.hiddenThreads)}. `,
        picture.hiddenThreads > 0 && !isStandalone && button({}, more, "Show more"),
      ),
    );
  }

  restoreChoice() {
    const [thread, kind, time] = this.wanted?.split("_") ?? [];
    const isIt = (/** @type {Spot} */ spot) =>
      spotKey(spot).startsWith(`${thread}_${kind}_`) && spot.from <= Number(time) && Number(time) <= spot.to;
    if (this.wanted) this.choose(this.painter()?.spots().find(isIt) ?? null);
    this.wanted = null;
  }

  /** @param {Spot | null} spot */
  choose(spot) {
    this.selected = spot;
    updateRoute({ selected: spot ? spotKey(spot) : "" });
    this.describeChoice();
    this.paint();
  }

  /** Selects the next of the calls and states that are wide enough to see, or the one before. @param {number} way */
  step(way) {
    const least = (this.range.to - this.range.from) / 100;
    const spots = (this.painter()?.spots() ?? []).filter((spot) => spot.to - spot.from >= least);
    const at = spots.findIndex((spot) => this.selected && spotKey(spot) === spotKey(this.selected));
    this.choose(spots.at((at < 0 ? Math.min(way, 0) : at + way) % spots.length) ?? null);
    this.scrollToChoice();
  }

  scrollToChoice() {
    const bottom = this.selected && this.painter()?.bottomOf(this.selected.track);
    const { top } = this.canvas.getBoundingClientRect();
    if (bottom && (top + bottom > innerHeight || bottom < 60)) scrollBy(0, top + bottom - innerHeight + 20);
  }

  describeChoice() {
    const spot = this.selected;
    if (!spot || !this.picture) {
      fill(
        this.details,
        hint(
          "Zoom with Ctrl and the wheel, or W and S. Pan by dragging, or A and D. Select by a click, or N and P; F fits that.",
        ),
      );
    } else {
      const [title = "", ...rest] = describe(this.picture, spot).filter(Boolean);
      const key = `${threadKey(spot.track.thread)}/${BigInt(this.picture.origin) + BigInt(spot.from)}/${spot.bar?.[5]}`;
      const link = spot.bar?.[3] === 1 && callLink(this.page.file, key, "Explain this call");
      fill(
        this.details,
        h("b", {}, title),
        ...[...(spot.sample ? [rest.join(" ‹ ")] : rest), `thread ${threadName(spot.track.thread)}`].map((line) =>
          h("span", { title: line }, line),
        ),
        link instanceof Node && link,
      );
    }
  }

  /**
   * Zooms to the thread's longest state with this cause on this path, within the stall. For a cause that is known from samples, it
   * selects one of those.
   * @param {Thread} thread @param {string} cause @param {Path} path
   */
  async reveal(thread, cause, path) {
    const { stall } = this;
    const picture = (this.picture = await this.ask(this.home).catch(() => this.picture));
    const track = picture?.tracks.find((track) => threadKey(track.thread) === threadKey(thread));
    if (!stall || !picture || !track) return;
    const within = (/** @type {Range} */ spot) => ({
      from: Math.max(spot.from, stall.start),
      to: Math.min(spot.to, stall.start + stall.duration),
    });
    const length = (/** @type {Range} */ spot) => within(spot).to - within(spot).from;
    const longest = (/** @type {Spot[]} */ spots) =>
      spots.filter((spot) => length(spot) > 0).sort((a, b) => length(b) - length(a))[0];
    const bars = track.lanes.flatMap(([depth, bars]) =>
      bars.map((bar) => ({ track, bar, depth, from: bar[0], to: bar[0] + bar[1] })),
    );
    const states = track.states.map((state) => ({ track, state, from: state.start, to: state.end }));
    const callsOf = (/** @type {string} */ name) =>
      bars.filter((spot) => picture.names[spot.bar[2]] === name && length(spot) > 0);
    const onPath = path.map(([, , name]) => callsOf(name)).findLast((calls) => calls.length > 0) ?? [];
    const isOnPath = (/** @type {Range} */ { from, to }) =>
      onPath.length === 0 || onPath.some((call) => call.from <= (from + to) / 2 && (from + to) / 2 <= call.to);
    const samples = track.samples
      .map((sample) => ({ track, sample, from: sample[0], to: sample[0] }))
      .filter((spot) => spot.sample[1] === cause && length(spot) >= 0 && isOnPath(spot));
    const withFunction = samples.filter(({ sample }) => sample[2].includes(path.at(-1)?.[2] ?? ""));
    const sample = (withFunction.length > 0 ? withFunction : samples).find((_, at, all) => 2 * at + 1 >= all.length);
    const state = longest(states.filter((spot) => spot.state.kind === cause && cause !== "cpu" && isOnPath(spot)));
    const shown =
      state ?? longest(onPath.filter((call) => !sample || (call.from <= sample.from && sample.to <= call.to)));
    this.choose(sample ?? shown ?? null);
    this.show(shown ? padded(within(shown), 0.15) : this.home);
    this.element.scrollIntoView();
    this.scrollToChoice();
    this.canvas.focus({ preventScroll: true });
  }

  listen() {
    const { canvas } = this;
    const share = (/** @type {number} */ pixels) => pixels / (canvas.clientWidth - GUTTER);
    const spotAt = (/** @type {MouseEvent} */ event) => this.painter()?.spotAt(event.offsetX, event.offsetY) ?? null;
    /** @type {{ x: number, y: number, hasMoved: boolean } | null} */
    let drag = null;
    canvas.addEventListener(
      "wheel",
      (event) => {
        const isSideways = Math.abs(event.deltaX) > Math.abs(event.deltaY);
        if (!isSideways && !event.ctrlKey && !event.metaKey) return;
        event.preventDefault();
        hideTip();
        const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : 30;
        if (isSideways) this.pan(share(event.deltaX * pixels));
        else this.zoom(Math.exp(event.deltaY * pixels * 0.003), share(event.offsetX - GUTTER));
      },
      { passive: false },
    );
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      drag = { x: event.clientX, y: event.clientY, hasMoved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      const spot = drag ? null : spotAt(event);
      showTip(event, spot && this.picture ? describe(this.picture, spot).filter(Boolean) : []);
      if (!drag || (!drag.hasMoved && Math.hypot(event.clientX - drag.x, event.clientY - drag.y) < 4)) return;
      this.pan(share(drag.x - event.clientX));
      scrollBy(0, drag.y - event.clientY);
      drag = { x: event.clientX, y: event.clientY, hasMoved: true };
    });
    canvas.addEventListener("pointerup", (event) => drag?.hasMoved === false && this.choose(spotAt(event)));
    canvas.addEventListener("lostpointercapture", () => (drag = null));
    canvas.addEventListener("pointerleave", hideTip);
    const repaint = () => (canvas.isConnected ? this.paint() : removeEventListener("scroll", repaint));
    addEventListener("scroll", repaint);
    canvas.addEventListener("dblclick", (event) => {
      const spot = spotAt(event);
      if (spot && spot.to > spot.from) this.show(padded(spot, 0.08));
    });
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    /** @type {[string[], () => void][]} */
    const actions = [
      [["w", "+", "="], () => this.zoom(0.6)],
      [["s", "-"], () => this.zoom(1 / 0.6)],
      [["a", "arrowleft"], () => this.pan(-0.15)],
      [["d", "arrowright"], () => this.pan(0.15)],
      [["n"], () => this.step(1)],
      [["p"], () => this.step(-1)],
      [["f"], () => this.selected && this.selected.to > this.selected.from && this.show(padded(this.selected, 0.08))],
      [["0"], () => this.show(this.home)],
      [["escape"], () => this.choose(null)],
    ];
    const action = actions.find(([keys]) => keys.includes(event.key.toLowerCase()))?.[1];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  }
}
