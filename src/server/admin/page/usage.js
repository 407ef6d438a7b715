// The Usage tab: `GET /usage` as a table, and as a file.

import * as address from "./address.js";
import { card, h, note, save, table, words } from "./dom.js";

const MAX_ROWS = 500;
const COUNTS = ["requests", "input_tokens", "cached_tokens", "output_tokens", "cache_hits"];
const AMOUNTS = ["cost", "saved_cost"];
const WHOLE = new Intl.NumberFormat("en");
const [form, report] = ["usage-query", "usage-report"].map((id) => document.getElementById(id));
let asked = 0;

/** @type {(format: string) => Promise<Response>} */
async function ask(format) {
  const { from, to, tenant, token } = Object.fromEntries(new FormData(form));
  const query = new URLSearchParams({ from, to, tenant, by: new FormData(form).getAll("by").join(","), format });
  const headers = token.trim() ? { authorization: `Bearer ${token.trim()}` } : {};
  const response = await fetch(`usage?${query}`, { headers, signal: AbortSignal.timeout(60_000) });
  if (response.status === 401) form.elements.token.parentElement.hidden = false;
  if (response.status === 401 && !token.trim()) throw new Error("enter the policy's server.admin_token above");
  if (!response.ok) throw new Error(await response.text());
  return response;
}

/** @type {(failure: Error) => Element} */
const problem = (failure) => h("section", { class: "bad" }, `Usage cannot be shown: ${failure.message}`);

/** @type {(usage: any) => Element} */
function totals({ from, to, by, rows, total, kept_in }) {
  // Every amount has as many decimal places as the total needs, so that the columns line up.
  const places = total.cost >= 100 ? 2 : total.cost >= 1 ? 4 : 6;
  const money = new Intl.NumberFormat("en", { minimumFractionDigits: places, maximumFractionDigits: places });
  [form.elements.from.value, form.elements.to.value] = [from, to];
  const figures = (row) => [...COUNTS.map((name) => WHOLE.format(row[name])), ...AMOUNTS.map((name) => money.format(row[name]))];
  const ordered = by[0] === "day" ? rows : rows.toSorted((a, b) => b.cost - a.cost);
  const lines = ordered.slice(0, MAX_ROWS).map((row) => [...by.map((field) => h("div", { class: "name" }, row[field] ?? "–")), ...figures(row)]);
  const sum = [h("b", {}, "Total"), ...by.slice(1).map(() => ""), ...figures(total).map((figure) => h("b", {}, figure))];
  const heading = (name) => name[0].toUpperCase() + words(name).slice(1);
  const headings = [...by.map((field) => h("div", { class: "name" }, heading(field))), ...[...COUNTS, ...AMOUNTS].map(heading)];
  return card(`Usage from ${from} to ${to}, in UTC`,
    rows.length > 0 ? table(headings, [...lines, sum]) : note("Nothing was used on these days."),
    rows.length > MAX_ROWS && note(`These are ${MAX_ROWS} of ${WHOLE.format(rows.length)} rows. The total and the CSV have them all.`),
    kept_in === "memory" && note("These totals are in this gateway's memory, and begin again when it restarts. To keep them, set server.data_dir or store."));
}

/** Shows the report that the address names. */
export function open() {
  const saved = address.read("usage.");
  if (saved.size) {
    for (const name of ["from", "to", "tenant"]) form.elements[name].value = saved.get(name) ?? "";
    for (const box of form.elements.by) box.checked = saved.getAll("by").includes(box.value);
  }
  return show();
}

async function show() {
  const turn = ++asked;
  const usage = await ask("json").then((response) => response.json()).catch((failure) => failure);
  if (turn === asked) report.replaceChildren(usage instanceof Error ? problem(usage) : totals(usage));
}

async function download() {
  save(`usage_${form.elements.from.value}_${form.elements.to.value}.csv`, await (await ask("csv")).blob());
}

form.addEventListener("change", () => {
  address.write("usage.", [...new FormData(form)].filter(([name]) => name !== "token"));
  show();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  show();
});
form.elements.csv.addEventListener("click", () => download().catch((failure) => report.replaceChildren(problem(failure))));
