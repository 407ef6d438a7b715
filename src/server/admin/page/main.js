// Fetches what the page shows, and switches between its tabs.

import * as address from "./address.js";
import { get, h, patch } from "./dom.js";
import * as fleet from "./fleet.js";
import * as latency from "./latency.js";
import * as planner from "./planner.js";
import { problems } from "./problems.js";
import { requests } from "./requests.js";
import * as usage from "./usage.js";

const INTERVAL_MS = 2000;
const FILTERS = { pool: "", tenant: "", window: "300" };
const [form, stale, verdict, alerts, liveTab, version] =
  ["view", "stale", "verdict", "problems", "live-tab", "version"].map((id) => document.getElementById(id));
let [live, updated, asked] = [null, null, 0];

/** @type {(select: HTMLSelectElement, names: string[]) => void} */
function offer(select, names) {
  const known = new Set([...select.options].map((option) => option.value));
  select.append(...[...new Set(names)].filter((name) => !known.has(name)).map((name) => h("option", { value: name }, name)));
  select.parentElement.hidden = select.options.length < 2;
}

/** Says why the page is out of date, or with no `reason` that it no longer is. @type {(reason?: string) => void} */
function markStale(reason) {
  stale.hidden = !reason;
  patch(stale, reason && `${reason} ${updated ? `This is the state at ${updated.toLocaleTimeString()}.` : ""}`);
  document.body.classList.toggle("stale", Boolean(reason));
}

async function refresh() {
  const [view, turn] = [Object.fromEntries([...new FormData(form)].filter(([, value]) => value)), ++asked];
  const answers = await Promise.all([get("status"), get("page/live", view)]).catch((failure) => failure);
  if (turn !== asked) return;
  if (answers instanceof Error) return markStale(`The gateway cannot be reached (${answers.message}).`);
  const [status, tab] = [answers[0], address.current().tab];
  [live, updated] = [answers[1], new Date()];
  markStale(view.paused && "Updates are paused.");
  offer(form.elements.pool, Object.keys(status.pools));
  offer(form.elements.tenant, [...Object.keys(status.tenants), ...live.groups.map((group) => group.tenant)]);
  patch(version, `Sluicegate ${status.version} · ${updated.toLocaleString()}`);
  patch(verdict, latency.bottleneck(live));
  patch(alerts, problems(status, live, (tab === "live" && live.bottleneck?.evidence) || ""));
  patch(liveTab,
    latency.trends(live),
    latency.groups(live),
    fleet.backends(status, live, view),
    h("div", { class: "halves", "data-key": "accounts" }, fleet.budgets(status, live, view), fleet.caches(status)),
    fleet.batches(status, view),
    requests(live));
  if (tab === "plan") await planner.recover();
}

/** Shows the tab and the filters that the address names. */
async function navigate() {
  const [{ tab }, filters] = [address.current(), address.read("")];
  for (const [name, fallback] of Object.entries(FILTERS)) {
    const [select, value] = [form.elements[name], filters.get(name) ?? fallback];
    if (name !== "window") offer(select, [value]);
    select.value = value;
    select.value ||= fallback;
  }
  for (const name of address.TABS) document.getElementById(`${name}-tab`).hidden = name !== tab;
  [form.hidden, verdict.hidden] = [tab === "usage", tab !== "live"];
  address.linkTabs();
  await refresh();
  if (tab === "usage") await usage.open();
  if (tab === "plan") await planner.open(() => live);
}

form.addEventListener("change", () => {
  address.write("", [...new FormData(form)].filter(([name, value]) => name in FILTERS && value !== FILTERS[name]));
  refresh();
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", () => document.hidden || form.elements.paused.checked || refresh());
await navigate();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  if (!document.hidden && !form.elements.paused.checked) await refresh().catch((failure) => markStale(`The page cannot be drawn (${failure.message}). Reload it.`));
}
