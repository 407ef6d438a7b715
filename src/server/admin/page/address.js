// Keeps the tab and the forms in the address, as `#tab?pool=chat&plan.slots=8`, so that a link or a reload shows the same view.

export const TABS = ["live", "usage", "plan"];

/** @type {() => {tab: string, query: URLSearchParams}} */
export function current() {
  const [, name, query] = location.hash.match(/^#?([^?]*)\??(.*)$/s);
  return { tab: TABS.includes(name) ? name : TABS[0], query: new URLSearchParams(query) };
}

/** @type {(name: string) => string} */
const prefixOf = (name) => name.slice(0, name.indexOf(".") + 1);

/** One form's values. `prefix` is empty, or ends in a dot. @type {(prefix: string) => URLSearchParams} */
export function read(prefix) {
  const own = [...current().query].filter(([name]) => prefixOf(name) === prefix);
  return new URLSearchParams(own.map(([name, value]) => [name.slice(prefix.length), value]));
}

/** Replaces one form's values, leaving out the empty ones. @type {(prefix: string, values: Iterable<[string, string]>) => void} */
export function write(prefix, values) {
  const { tab, query } = current();
  const others = [...query].filter(([name]) => prefixOf(name) !== prefix);
  const own = [...values].filter(([, value]) => value.trim()).map(([name, value]) => [prefix + name, value]);
  const all = String(new URLSearchParams([...others, ...own]));
  history.replaceState(null, "", `#${tab}${all && `?${all}`}`);
  linkTabs();
}

/** Makes the links to the other tabs carry the same values. */
export function linkTabs() {
  const { tab, query } = current();
  for (const link of document.querySelectorAll("nav a")) {
    link.hash = link.dataset.tab + (query.size ? `?${query}` : "");
    link.setAttribute("aria-current", link.dataset.tab === tab);
  }
}
