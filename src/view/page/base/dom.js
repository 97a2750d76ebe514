// Makes elements. A string always becomes text, never markup.

/** @typedef {Node | string | null | false} Child */
/** @typedef {Record<string, string | number | null>} Attributes */

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/** Replaces an element's children. @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  element.replaceChildren(...children.filter((child) => child !== null && child !== false));
}

/** @template {keyof HTMLElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export function h(tag, attributes = {}, ...children) {
  return filled(document.createElement(tag), attributes, children);
}

/** @template {keyof SVGElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes = {}, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** @param {Attributes} attributes @param {() => void} action @param {Child[]} children */
export function button(attributes, action, ...children) {
  const element = h("button", { type: "button", ...attributes }, ...children);
  element.addEventListener("click", action);
  return element;
}

/** A coloured bar that takes this share of its parent's width. @param {string} kind @param {number} share */
export function meter(kind, share) {
  const element = h("span", { class: `meter ${kind}` });
  element.style.width = `${100 * share}%`;
  return element;
}

/** @param {Child[]} children */
export function hint(...children) {
  return h("p", { class: "hint" }, ...children);
}

/** @param {unknown} error */
export function failure(error) {
  return h("p", { class: "warning", role: "alert" }, error instanceof Error ? error.message : String(error));
}

/** An element that says it is loading until `content` arrives and fills it. @param {Promise<Child[]>} content */
export function placeholder(content) {
  const element = h("div", { "aria-busy": "true" }, hint("Reading the recording…"));
  content
    .catch((error) => [failure(error)])
    .then((children) => {
      fill(element, ...children);
      element.removeAttribute("aria-busy");
    });
  return element;
}

const tooltip = h("div", { class: "tooltip", role: "tooltip", hidden: "" });

/** Shows these lines beside the pointer. @param {MouseEvent} event @param {string[]} lines */
export function showTip(event, lines) {
  fill(tooltip, ...lines.map((line) => h("div", {}, line)));
  tooltip.hidden = lines.length === 0;
  document.body.append(tooltip);
  const isLow = event.clientY + tooltip.offsetHeight + 24 > innerHeight;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 24))}px`;
  tooltip.style.top = `${isLow ? event.clientY - tooltip.offsetHeight - 12 : event.clientY + 16}px`;
}

export function hideTip() {
  tooltip.hidden = true;
}
