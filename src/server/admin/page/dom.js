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

/** @type {(node: Node) => boolean} */
const isInUse = (node) => node.contains(document.activeElement) || (!getSelection().isCollapsed && getSelection().containsNode(node, true));

/** @type {(old: Node, fresh: Node) => void} */
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old instanceof Text) return old.replaceData(0, old.length, fresh.data);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The content security policy forbids setting a style as an attribute.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patch(old, [...fresh.childNodes]);
}

/**
 * Gives `parent` these children by changing only what differs, so that scroll positions, the focus and a selection survive.
 * Elements are matched by `data-key`, or else by position. A listed request stays while its trace id is being copied.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function patch(parent, ...children) {
  const [fresh, keyOf] = [[...h("div", {}, children).childNodes], (node) => node.dataset?.key];
  const keys = new Set(fresh.map(keyOf));
  const [kept, gone] = [[], []];
  for (const node of parent.childNodes) (keyOf(node) == null || keys.has(keyOf(node)) ? kept : gone).push(node);
  for (const node of gone) if (!(node.matches(".request") && isInUse(node))) node.remove();
  for (const node of fresh) {
    const at = kept.findIndex((old, at) => keyOf(old) === keyOf(node) && old.nodeName === node.nodeName && (at === 0 || keyOf(node) != null));
    if (at !== 0) parent.insertBefore(at < 0 ? node : kept[at], kept[0] ?? null);
    if (at >= 0) update(kept.splice(at, 1)[0], node);
  }
  for (const node of kept) node.remove();
}

/** @type {(title: string, ...children: Child[]) => Element} */
export const card = (title, ...children) => h("section", { "data-key": title }, h("h2", {}, title), children);

/** @type {(text: Child) => Element} */
export const note = (text) => h("p", { class: "faint" }, text);

/** @type {(isBad: boolean, text: Child) => Element} */
export const flagged = (isBad, text) => h("span", { class: isBad && "bad" }, text);

/** @type {(headings: string[], rows: Child[][]) => Element} */
export function table(headings, rows) {
  const row = (tag, cells) => h("tr", {}, cells.map((cell) => h(tag, {}, cell)));
  return h("div", { class: "scroll", "data-key": "table" }, h("table", { class: "numbers" }, row("th", headings), rows.map((cells) => row("td", cells))));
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

/** @type {(counts: Record<string, number>) => number} */
export const sum = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

/** Has the browser save a file. @type {(name: string, content: Blob) => void} */
export function save(name, content) {
  const href = URL.createObjectURL(content);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

/** @type {(path: string, query?: Record<string, string>) => Promise<any>} */
export async function get(path, query = {}) {
  const response = await fetch(`${path}?${new URLSearchParams(query)}`, { signal: AbortSignal.timeout(5000) });
  if (!response.ok) throw new Error(response.status === 431 ? "the inputs are longer than 64 KiB" : `it answered ${response.status}`);
  return response.json();
}
