// Builds elements. A string always becomes a text node, so nothing that a caller sent can become markup.

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */

/** @type {(element: Element, attributes: Record<string, unknown>, children: Child[]) => Element} */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** @type {(tag: string, attributes?: Record<string, unknown>, ...children: Child[]) => Element} */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {typeof h} */
export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(title: string, ...children: Child[]) => Element} */
export const card = (title, ...children) => h("section", {}, h("h2", {}, title), children);

/** @type {(text: Child) => Element} */
export const note = (text) => h("p", { class: "faint" }, text);

/** @type {(isBad: boolean, text: Child) => Element} */
export const flagged = (isBad, text) => h("span", { class: isBad && "bad" }, text);

/** @type {(headings: string[], rows: Child[][]) => Element} */
export function table(headings, rows) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("div", { class: "scroll" }, h("table", { class: "numbers" }, row("th", headings), rows.map((cells) => row("td", cells))));
}

const FIGURES = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @type {(value: number | null | undefined) => string} */
export const number = (value) => (value == null ? "–" : FIGURES.format(value));

/** @type {(ms: number | null | undefined) => string} */
export function time(ms) {
  if (ms == null) return "–";
  if (ms >= 120_000) return `${number(ms / 60_000)}\u00a0min`;
  return ms >= 999.5 ? `${number(ms / 1000)}\u00a0s` : `${number(Math.round(ms * 100) / 100)}\u00a0ms`;
}

/** @type {(part: number, whole: number) => string} */
export const percent = (part, whole) => (whole > 0 ? `${Math.round((100 * part) / whole)}%` : "–");

/** @type {(name: string) => string} */
export const words = (name) => name.replaceAll("_", " ");

/** @type {(path: string, query?: Record<string, string>) => Promise<any>} */
export async function get(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(10_000) });
  if (!response.ok) throw new Error(response.status === 431 ? "the inputs are longer than 64 KiB" : `it answered ${response.status}`);
  return response.json();
}
