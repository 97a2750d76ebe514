// One picture of a request that went through several services: a bar for each, within the wait of its caller.

/** @import { Explained, Stall } from "./types.d.ts" */
import { h, hint } from "./base/dom.js";
import { duration } from "./base/text.js";

/** @param {Stall} stall */
export function hopPicture(stall) {
  const from = Math.min(0, ...stall.hops.map((hop) => hop.sent));
  const to = Math.max(
    stall.duration,
    ...stall.hops.map((hop) => Math.max(hop.sent + hop.awaited, hop.arrived + hop.duration)),
  );
  const bar = (/** @type {string} */ kind, /** @type {number} */ start, /** @type {number} */ length) => {
    const element = h("span", { class: kind });
    element.style.left = `${(100 * (start - from)) / (to - from)}%`;
    element.style.width = `${(100 * length) / (to - from)}%`;
    return element;
  };
  const row = (/** @type {Explained} */ request, /** @type {number} */ depth, /** @type {HTMLElement[]} */ bars) => {
    const name = h("td", { class: "cause" }, request.service);
    name.style.paddingLeft = `${depth}em`;
    const chief = request.parts.find((part) => part.cause === request.cause);
    return h(
      "tr",
      {},
      name,
      h("td", { class: "number" }, h("b", {}, duration(request.duration))),
      h("td", {}, h("div", { class: "track" }, ...bars)),
      h("td", { class: "cause faint" }, `mostly ${chief?.label ?? ""}`),
    );
  };
  /** @param {number | null} at @returns {number} */
  const depthOf = (at) => (at === null ? 0 : 1 + depthOf(stall.hops[at]?.parent ?? null));
  return h(
    "div",
    { class: "hops" },
    h(
      "table",
      {},
      row(stall, 0, [bar(`served ${stall.cause}`, 0, stall.duration)]),
      ...stall.hops.map((hop, at) =>
        row(hop, depthOf(at), [
          bar("awaited", hop.sent, hop.awaited),
          bar(`served ${hop.cause}`, hop.arrived, hop.duration),
        ]),
      ),
    ),
    hint(
      "A line is the caller's wait, and the request is drawn in its middle. A bar has the colour of its chief cause.",
    ),
  );
}
