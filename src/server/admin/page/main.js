// Fetches what the page shows, and switches between its tabs.

import { get, h } from "./dom.js";
import * as fleet from "./fleet.js";
import * as latency from "./latency.js";
import * as planner from "./planner.js";
import * as usage from "./usage.js";

const INTERVAL_MS = 2000;
const TABS = ["live", "usage", "plan"];
const [form, alerts, liveTab, version] = ["view", "problems", "live-tab", "version"].map((id) => document.getElementById(id));
let [live, asked] = [null, 0];

/** @type {(select: HTMLSelectElement, names: string[]) => void} */
function offer(select, names) {
  const known = new Set([...select.options].map((option) => option.value));
  select.append(...[...new Set(names)].filter((name) => !known.has(name)).map((name) => h("option", { value: name }, name)));
  select.parentElement.hidden = select.options.length < 2;
}

/** @type {(problems: string[]) => void} */
function warn(problems) {
  if (alerts.textContent === problems.join("")) return;
  alerts.replaceChildren(...problems.map((problem) => h("section", { class: "bad" }, problem)));
}

async function refresh() {
  const [view, turn] = [Object.fromEntries([...new FormData(form)].filter(([, value]) => value)), ++asked];
  const answers = await Promise.all([get("status"), get("page/live", view)]).catch((failure) => failure);
  if (turn !== asked) return;
  if (answers instanceof Error) return warn([`The gateway cannot be reached, so this is out of date: ${answers.message}`]);
  const status = answers[0];
  live = answers[1];
  warn(fleet.problems(status));
  offer(form.elements.pool, Object.keys(status.pools));
  offer(form.elements.tenant, live.groups.map((group) => group.tenant));
  version.textContent = `Sluicegate ${status.version} · ${new Date().toLocaleString()}`;
  liveTab.replaceChildren(h("div", {},
    latency.bottleneck(live),
    latency.trends(live),
    latency.groups(live),
    fleet.backends(status, view),
    h("div", { class: "halves" }, fleet.budgets(status, live, view), fleet.caches(status)),
    fleet.batches(status, view),
    latency.requests(live)));
}

function showTab() {
  const shown = TABS.find((name) => location.hash === `#${name}`) ?? "live";
  for (const name of TABS) document.getElementById(`${name}-tab`).hidden = name !== shown;
  for (const link of document.querySelectorAll("nav a")) link.setAttribute("aria-current", link.hash === `#${shown}`);
  form.hidden = shown === "usage";
  if (shown === "usage") usage.show();
  if (shown === "plan") planner.open(() => live).catch((failure) => warn([`The planner cannot be loaded: ${failure.message}`]));
}

form.addEventListener("change", refresh);
addEventListener("hashchange", showTab);
await refresh();
showTab();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  // Drawing again would lose a trace id that is being copied, or the link that has the focus.
  const isInUse = (!getSelection().isCollapsed && liveTab.contains(getSelection().anchorNode)) || liveTab.querySelector(":focus-visible");
  if (!document.hidden && !form.elements.paused.checked && !isInUse) await refresh();
}
