// Formats durations, numbers and threads the way that the terminal shows them.

/** @import { Thread } from "../types.d.ts" */

/** @type {[string, number][]} */
const UNITS = [
  ["s", 1e9],
  ["ms", 1e6],
  ["µs", 1e3],
];

/** @param {number} nanos @returns {[string, number]} */
function unitOf(nanos) {
  return UNITS.find(([, factor]) => Math.abs(nanos) >= factor * 0.9995) ?? ["ns", 1];
}

/** Formats a duration with three significant digits. @param {number | null} nanos */
export function duration(nanos) {
  if (nanos === null) return "–";
  const [unit, factor] = unitOf(nanos);
  const value = Math.abs(nanos / factor);
  return `${(nanos / factor).toFixed(factor === 1 || value >= 99.95 ? 0 : value < 9.995 ? 2 : 1)} ${unit}`;
}

/**
 * Formats a time with enough digits to tell it from a neighbour that is `step` away.
 * @param {number} nanos @param {number} step
 */
export function moment(nanos, step) {
  if (nanos === 0) return "0";
  const [unit, factor] = unitOf(Math.max(Math.abs(nanos), step));
  return `${(nanos / factor).toFixed(Math.max(0, Math.ceil(Math.log10(factor / step) - 1e-9)))} ${unit}`;
}

/** @param {number} count */
export function grouped(count) {
  return count.toLocaleString("en-US");
}

/** @param {number} count @param {string} noun */
export function counted(count, noun) {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} share */
export function percent(share) {
  return share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`;
}

/** @param {Thread} thread */
export function threadName(thread) {
  return thread.name ? `${thread.tid} (${thread.name})` : `${thread.tid}`;
}

/** @param {Thread} thread */
export function threadKey(thread) {
  return `${thread.pid}.${thread.tid}`;
}

/** Describes how a call ended. It is empty for a plain return. @param {string} end */
export function describeEnd(end) {
  return { tail: "then jumped to untraced code", unwound: "unwound", open: "still open" }[end] ?? "";
}
