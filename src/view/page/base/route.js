// The address of each view, which is what follows the # in the URL.

/** @import { Page, Path } from "../types.d.ts" */
import { h } from "./dom.js";
import { canAsk } from "./source.js";

export function currentRoute() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {URLSearchParams} route */
function toHash(route) {
  return `#${route.toString().replaceAll("%2F", "/")}`;
}

/** @param {number} file @param {string} view @param {string | number} [id] */
export function address(file, view, id) {
  return toHash(new URLSearchParams({ file: `${file}`, view, ...(id === undefined ? {} : { id: `${id}` }) }));
}

/**
 * Sets parameters of the current address, without adding to the history. An empty value removes its parameter.
 * @param {Record<string, string>} details
 */
export function updateRoute(details) {
  const route = currentRoute();
  for (const [name, value] of Object.entries(details)) {
    if (value) route.set(name, value);
    else route.delete(name);
  }
  history.replaceState(history.state, "", toHash(route));
}

/**
 * The address of a call or a request. It is null if this file leaves that out.
 * @param {number} file @param {string} key @param {string} kind
 */
export function callAddress(file, key, kind) {
  return canAsk(`${file}/${kind}/${key}`) ? address(file, kind, key) : null;
}

/** @param {number} file @param {string} key @param {string} text */
export function callLink(file, key, text, kind = "call") {
  const href = callAddress(file, key, kind);
  return href === null ? text : h("a", { href }, text);
}

/** The functions of a path, with links to those that were timed. @param {Page} page @param {Path} path */
export function pathLinks(page, path) {
  const steps = path.map(([name, module, short]) => {
    const row = page.summary.functions.find((row) => row.name === name && row.module === module);
    return h(row ? "a" : "span", { href: row ? address(page.file, "function", row.row) : null, title: name }, short);
  });
  return h("span", { class: "path" }, ...steps.flatMap((step, at) => [at > 0 && h("i", {}, " › "), step]));
}
