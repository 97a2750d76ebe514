// Draws a picture of the timeline on a canvas, and finds what is drawn at a point.

/** @import { Bar, Picture, Range, Spot, Stall, Track } from "./types.d.ts" */
import { ticks } from "./charts.js";
import { duration, threadKey } from "./base/text.js";

/** The width in pixels of the column of the threads' names. */
export const GUTTER = 150;
/** Heights in pixels: of the time axis, of one depth of calls, of the states, of the samples, and between threads. */
const [AXIS, LANE, STATES, SAMPLES, GAP] = [24, 18, 16, 9, 10];
/** A lane whose bars are all narrower than the share SLIM of the picture is only SLIM_LANE pixels high. */
const [SLIM, SLIM_LANE] = [0.004, 6];
/** Only this many of the longest waits get an arrow to their waker. */
const MAX_ARROWS = 40;
const HUES = [212, 168, 36, 266, 196, 94, 326, 18, 232, 142];

/** Gives each thread a band, with a lane for each depth of calls. @param {Picture} picture */
function layout(picture) {
  let bottom = AXIS;
  const bands = picture.tracks.map((track) => {
    const top = bottom + GAP / 2;
    let end = top;
    const lanes = track.lanes.map(([depth, bars]) => {
      const height = bars.some((bar) => bar[1] > (picture.to - picture.from) * SLIM) ? LANE : SLIM_LANE;
      end += height;
      return { depth, bars, top: end - height, height };
    });
    const states = Math.max(end, top + LANE) + 2;
    bottom = states + STATES + SAMPLES + GAP / 2;
    return { track, lanes, top, states, samples: states + STATES + 1, bottom };
  });
  return { bands, height: bottom };
}

/** @param {string} name */
function hueOf(name) {
  return HUES[[...name].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 9973, 0) % HUES.length];
}

export class Painter {
  /** @param {HTMLCanvasElement} canvas @param {Picture} picture @param {Range} range */
  constructor(canvas, picture, range) {
    this.canvas = canvas;
    this.picture = picture;
    this.range = range;
    this.width = canvas.clientWidth;
    this.layout = layout(picture);
    // The canvas is at most as high as the window, and slides down its parent, which has the picture's height.
    this.scroll = canvas.getBoundingClientRect().top - (canvas.parentElement ?? canvas).getBoundingClientRect().top;
    this.pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    this.style = getComputedStyle(canvas);
    /** @type {Map<string, string>} */
    this.colours = new Map();
  }

  /** The x coordinate of a time, clamped to just outside the visible area. @param {number} time */
  x(time) {
    const x = GUTTER + ((time - this.range.from) / (this.range.to - this.range.from)) * (this.width - GUTTER);
    return Math.min(Math.max(x, GUTTER - 4), this.width + 4);
  }

  /** The value of a CSS variable. @param {string} name */
  colour(name) {
    const colour = this.colours.get(name) ?? this.style.getPropertyValue(`--${name}`);
    this.colours.set(name, colour);
    return colour;
  }

  /** All that is drawn within the range, thread by thread and from the top down. @returns {Spot[]} */
  spots() {
    const all = this.layout.bands.flatMap(({ track, lanes }) => [
      ...lanes.flatMap(({ depth, bars }) =>
        bars.map((bar) => ({ track, bar, depth, from: bar[0], to: bar[0] + bar[1] })),
      ),
      ...track.states.map((state) => ({ track, state, from: state.start, to: state.end })),
      ...track.samples.map((sample) => ({ track, sample, from: sample[0], to: sample[0] })),
    ]);
    return all.filter((spot) => spot.to >= this.range.from && spot.from <= this.range.to);
  }

  /** How far below the canvas's top a thread's band ends. @param {Track} track */
  bottomOf(track) {
    const band = this.layout.bands.find((band) => threadKey(band.track.thread) === threadKey(track.thread));
    return (band?.bottom ?? 0) - this.scroll;
  }

  /** @param {number} x @param {number} onCanvas @returns {Spot | null} */
  spotAt(x, onCanvas) {
    const y = onCanvas < AXIS ? 0 : onCanvas + this.scroll;
    const band = this.layout.bands.find((band) => y >= band.top && y < band.bottom);
    if (!band || x < GUTTER) return null;
    const { track } = band;
    const { depth = 0, bars = [] } = band.lanes.find((lane) => y < lane.top + lane.height) ?? {};
    /** @type {Spot[]} */
    const spots =
      y >= band.samples
        ? track.samples.map((sample) => ({ track, sample, from: sample[0], to: sample[0] }))
        : y >= band.states
          ? track.states.map((state) => ({ track, state, from: state.start, to: state.end }))
          : bars.map((bar) => ({ track, bar, depth, from: bar[0], to: bar[0] + bar[1] }));
    const distance = (/** @type {Spot} */ spot) => Math.max(this.x(spot.from) - x, x - this.x(spot.to), 0);
    return spots.filter((spot) => distance(spot) <= 3).sort((a, b) => distance(a) - distance(b))[0] ?? null;
  }

  /** @param {Stall | null} stall @param {Spot | null} selected @param {number} room the most height, in pixels */
  paint(stall, selected, room) {
    const { pen, canvas, width } = this;
    const height = Math.min(this.layout.height, Math.max(room, 200));
    const isShown = (/** @type {{ top: number, bottom: number }} */ { top, bottom }) =>
      bottom >= this.scroll && top <= this.scroll + height;
    const bands = this.layout.bands.filter(isShown);
    [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
    canvas.style.height = `${height}px`;
    if (canvas.parentElement) canvas.parentElement.style.height = `${this.layout.height}px`;
    pen.scale(devicePixelRatio, devicePixelRatio);
    [pen.font, pen.textBaseline] = [`11.5px ${this.style.fontFamily}`, "middle"];
    pen.save();
    this.clip(GUTTER, 0);
    if (stall) this.box(stall.start, stall.start + stall.duration, 0, height, this.colour("shade"));
    for (const { time, label } of ticks(this.range, (width - GUTTER) / 130)) {
      this.box(time, time, 6, height, this.colour("line"));
      this.write(label, this.x(time) + 4, AXIS / 2, 130, "faint");
    }
    pen.restore();
    this.clip(0, AXIS);
    pen.translate(0, -this.scroll);
    for (const { track, top, bottom } of bands) this.heading(track, Math.max(top, this.scroll + AXIS), bottom);
    this.clip(GUTTER, 0);
    for (const { track, lanes, states, samples } of bands) {
      lanes.forEach((lane) => this.calls(lane));
      this.states(track, states);
      for (const [time, kind] of track.samples) this.box(time, time, samples, SAMPLES - 3, this.colour(kind), 2);
    }
    this.arrows();
    if (selected) this.outline(selected);
  }

  /** Draws nothing further to the left, or further up. @param {number} left @param {number} top */
  clip(left, top) {
    this.pen.beginPath();
    this.pen.rect(left, top, this.width, this.layout.height);
    this.pen.clip();
  }

  /**
   * Fills a box from one time to another, at least `least` pixels wide. Returns its true width.
   * @param {number} from @param {number} to @param {number} top @param {number} height @param {string} colour
   */
  box(from, to, top, height, colour, least = 1) {
    const width = this.x(to) - this.x(from);
    this.pen.fillStyle = colour;
    this.pen.fillRect(this.x(from), top, Math.max(width > 4 ? width - 0.7 : width, least), height);
    return width;
  }

  /**
   * Draws text, shortened to fit in `room` pixels.
   * @param {string} text @param {number} x @param {number} y @param {number} room @param {string} colour
   */
  write(text, x, y, room, colour) {
    if (room < 24) return;
    const width = this.pen.measureText(text).width;
    this.pen.fillStyle = this.colour(colour);
    // A name's end tells the most: the method, or an offset's last digits.
    const kept = Math.floor((text.length * (room - 10)) / width);
    const cut = () => `${text.slice(0, kept / 3)}…${text.slice(text.length - Math.floor((2 * kept) / 3))}`;
    this.pen.fillText(width <= room ? text : cut(), x, y + 0.5);
  }

  /** @param {string} text @param {number} from @param {number} to @param {number} y @param {string} colour */
  label(text, from, to, y, colour) {
    const left = Math.max(this.x(from), GUTTER) + 4;
    this.write(text, left, y, Math.min(this.x(to), this.width) - left - 3, colour);
  }

  /** @param {Track} track @param {number} top @param {number} bottom */
  heading({ thread }, top, bottom) {
    this.pen.fillStyle = this.colour("line");
    this.pen.fillRect(0, top - GAP / 2, this.width, 1);
    this.write(thread.name || "thread", 10, top + LANE / 2, GUTTER - 16, "text");
    const ids = thread.pid === thread.tid ? `${thread.tid}` : `${thread.tid} in ${thread.pid}`;
    this.write(ids, 10, Math.min(top + LANE * 1.4, bottom - 8), GUTTER - 16, "faint");
  }

  /** @param {{ bars: Bar[], top: number, height: number }} lane */
  calls({ bars, top, height }) {
    for (const [start, length, row, count] of bars) {
      if (start > this.range.to || start + length < this.range.from) continue;
      const name = this.picture.names[row] ?? "";
      const colour = this.colours.get(` ${row}`) ?? `hsl(${hueOf(name)} ${this.colour("call-tone")})`;
      this.colours.set(` ${row}`, colour);
      // A bar of several short calls is drawn slimmer than the bar of one call.
      const inset = count > 1 && height === LANE ? 3 : 0;
      if (this.box(start, start + length, top + inset, height - 1 - 2 * inset, colour) < 30 || height < LANE) continue;
      const text = count > 1 ? `${name} and other short calls` : `${name}  ${duration(length)}`;
      const fits = this.pen.measureText(text).width < this.x(start + length) - this.x(start) - 8;
      this.label(fits ? text : name, start, start + length, top + LANE / 2 - 0.5, "text");
    }
  }

  /** @param {Track} track @param {number} top */
  states(track, top) {
    for (const { start, end, kind, label, isRough, isMixed } of track.states) {
      if (start > this.range.to || end < this.range.from) continue;
      this.pen.globalAlpha = isRough ? 0.7 : 1;
      const width = this.box(start, end, top, STATES - 1, this.colour(kind));
      this.pen.globalAlpha = 1;
      const isPale = ["idle", "blocked", "asleep", "unknown"].includes(kind);
      if (width > 30)
        this.label(
          isMixed ? `mostly ${label}` : label,
          start,
          end,
          top + STATES / 2 - 0.5,
          isPale ? "faint" : "on-state",
        );
    }
  }

  /** Draws an arrow from the end of each long wait to the thread that ended it. */
  arrows() {
    const { pen, layout } = this;
    const arrows = layout.bands.flatMap((band) =>
      band.track.states.flatMap(({ other, start, end }) => {
        const target = other && layout.bands.find(({ track }) => threadKey(track.thread) === threadKey(other));
        const isEndShown = other && other.time >= this.range.from && other.time <= Math.min(this.range.to, end);
        return isEndShown && target && target !== band
          ? [{ band, target, time: other.time, width: this.x(end) - this.x(start) }]
          : [];
      }),
    );
    pen.strokeStyle = pen.fillStyle = this.colour("text");
    for (const { band, target, time } of arrows
      .filter(({ width }) => width >= 12)
      .sort((a, b) => b.width - a.width)
      .slice(0, MAX_ARROWS)) {
      const [x, way] = [Math.min(this.x(time), this.width) - 6, Math.sign(target.top - band.top)];
      const [from, to] = [band.states + STATES / 2, target.states + (way > 0 ? 2 : STATES - 2)];
      pen.lineWidth = 1.5;
      pen.stroke(new Path2D(`M${x} ${from}V${to - 6 * way}`));
      pen.fill(new Path2D(`M${x} ${to}l-4.5 ${-8 * way}h9z M${x - 2.5} ${from}a2.5 2.5 0 1 0 5 0a2.5 2.5 0 1 0 -5 0`));
    }
  }

  /** @param {Spot} spot */
  outline(spot) {
    const band = this.layout.bands.find(({ track }) => threadKey(track.thread) === threadKey(spot.track.thread));
    const lane = band?.lanes.find(({ depth }) => depth === spot.depth);
    if (!band || (spot.bar && !lane)) return;
    const [top = 0, height = 0] = lane
      ? [lane.top, lane.height]
      : spot.state
        ? [band.states, STATES]
        : [band.samples, SAMPLES - 2];
    [this.pen.strokeStyle, this.pen.lineWidth] = [this.colour("text"), 2];
    this.pen.strokeRect(this.x(spot.from), top, Math.max(this.x(spot.to) - this.x(spot.from), 2), height - 1);
  }
}
