// Gets answers from the server or, in a standalone file, from the file itself.

/** @import { Index, Picture, Range, Summary } from "../types.d.ts" */
import { threadKey } from "./text.js";

/** Parses the JSON in the script element with this id. @param {string} id */
function embedded(id) {
  return JSON.parse(document.getElementById(id)?.textContent ?? "null");
}

/** @type {Index} */
export const index = embedded("index");
/** @type {Record<string, unknown> | null} */
const answers = embedded("answers");
export const isStandalone = answers !== null;
export const LEFT_OUT = "This file leaves that out. `slowcall view` on the recording has everything.";

/** Whether this path has an answer. A standalone file has only some. @param {string} path */
export function canAsk(path) {
  return answers === null || path in answers;
}

/** @template T @param {string} path @returns {Promise<T>} */
export async function ask(path) {
  if (!canAsk(path)) throw new Error(LEFT_OUT);
  if (answers) return /** @type {T} */ (answers[path]);
  const response = await fetch(path).catch(() => {
    throw new Error("The server has gone. Start `slowcall view` again, and open the address that it prints.");
  });
  if (!response.ok) throw new Error(`The server says: ${await response.text()}`);
  return response.json();
}

/** @type {Map<number, Summary>} */
const summaries = new Map();

/** @param {number} file */
export async function askSummary(file) {
  /** @type {Summary} */
  const summary = summaries.get(file) ?? (await ask(`${file}/summary`));
  summaries.set(file, summary);
  return summary;
}

/**
 * Gets a picture of the timeline. A standalone file gives the finest of its pictures that cover the most of the range.
 * @param {number} file @param {Range} range @param {number} columns
 * @param {number} threads how many at most @param {string[]} first the threads that come first
 * @returns {Promise<Picture>}
 */
export async function askPicture(file, { from, to }, columns, threads, first) {
  if (!answers) return ask([file, "timeline", Math.floor(from), Math.ceil(to), columns, threads, ...first].join("/"));
  const paths = Object.keys(answers).filter((path) => path.startsWith(`${file}/timeline/`));
  const pictures = paths.map((path) => /** @type {Picture} */ (answers[path]));
  const covered = (/** @type {Picture} */ picture) => Math.min(to, picture.to) - Math.max(from, picture.from);
  const [best] = pictures.sort((a, b) => covered(b) - covered(a) || a.grain - b.grain);
  if (!best) throw new Error(LEFT_OUT);
  const rank = (/** @type {string} */ key) => (first.includes(key) ? first.indexOf(key) : first.length);
  return { ...best, tracks: [...best.tracks].sort((a, b) => rank(threadKey(a.thread)) - rank(threadKey(b.thread))) };
}
