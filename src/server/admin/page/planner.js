// The planner's tab. The gateway makes the estimate, with the code of `sluicegate plan`.

import * as address from "./address.js";
import { stack } from "./charts.js";
import { card, get, h, note, patch, save, table, time, words } from "./dom.js";

const EXAMPLE = { input_tokens: 1024, output_tokens: 256, prefill_rate: 4500, decode_rate: 85, arrival_rate: 4, replicas: 2, slots: 8 };
const RATES = ["prefill_rate", "decode_rate"];
const [form, fieldsets, origin, actions, estimate] =
  ["inputs", "fields", "origin", "plan-actions", "estimate"].map((id) => document.getElementById(id));
/** The inputs whose values the page put in. All others were typed, and are never overwritten. */
let filled = new Set();
let [fields, getLive, result, hasFailed, asked] = [[], () => null, null, false, 0];

const given = () => [...new FormData(form)].filter(([, value]) => value.trim());
const changesLoad = (name) => fields.find((field) => field.name === name).changes_load;

/** Shows the inputs that the address has, or else the measured ones. @type {(live: () => any) => Promise<void>} */
export async function open(live) {
  getLive = live;
  if (!fields.length && !(await build())) return;
  const saved = address.read("plan.");
  for (const { name } of fields) form.elements[name].value = saved.get(name) ?? "";
  for (const [name] of given()) form.elements[name].closest("details").open = true;
  filled = new Set(saved.get("filled")?.split(" "));
  await (saved.size ? update() : fill());
}

/** Tries again if the gateway could not be reached. */
export async function recover() {
  if (hasFailed) await (fields.length ? update() : open(getLive));
}

/** @type {(failure: Error) => void} */
function fail(failure) {
  [hasFailed, result, actions.hidden] = [true, null, true];
  patch(estimate, card("Estimate", h("p", { class: "bad" }, `There is no estimate: ${failure.message}`)));
}

/** Builds the form, and returns whether it could. @type {() => Promise<boolean>} */
async function build() {
  fields = (await get("page/fields").catch(fail)) ?? [];
  const control = ({ name, choices }) => {
    if (choices.length) return h("select", { name }, ["", ...choices].map((choice) => h("option", {}, choice)));
    return h(["samples", "stages"].includes(name) ? "textarea" : "input", { name });
  };
  const label = (field) => h("label", {}, h("span", {}, words(field.name), h("small", {}, field.help)), control(field));
  const groups = [...new Set(fields.map((field) => field.group))];
  patch(fieldsets, groups.map((group, at) =>
    h("details", { open: at < 2 }, h("summary", {}, group), fields.filter((field) => field.group === group).map(label))));
  return fields.length > 0;
}

/** @type {(names: Iterable<string>) => void} */
function clear(names) {
  for (const name of [...names].filter((name) => form.elements[name])) {
    form.elements[name].value = "";
    filled.delete(name);
  }
}

function fill() {
  clear(filled);
  const [live, typed] = [getLive(), given().map(([name]) => name)];
  const values = { ...(live?.measured ?? EXAMPLE), ...(typed.some(changesLoad) && { measured_wait: null }) };
  const known = Object.keys(values).filter((name) => values[name] != null && form.elements[name]);
  filled = new Set(known.filter((name) => !typed.includes(name)));
  for (const name of filled) form.elements[name].value = values[name];
  const kept = known.filter((name) => typed.includes(name)).map(words);
  patch(origin,
    live?.measured ? `Filled in from the pool ${live.measured_pool}, at its present load and lengths. The rates hold only near those: fuller engines are slower, and short prompts understate the prefill rate.` : "Nothing has been measured yet, so this is an example.",
    live?.measured && RATES.some((name) => values[name] == null) && " Its requests were not streamed, so the rates are unknown.",
    kept.length > 0 && ` What you typed is kept: ${kept.join(", ")}.`);
  return update();
}

/** @type {(name: string) => Promise<void>} */
function edit(name) {
  filled.delete(name);
  if (changesLoad(name) && filled.has("measured_wait")) clear(["measured_wait"]);
  const stale = RATES.filter((rate) => filled.has(rate));
  if (["model", "hardware"].includes(name) && form.elements.model.value && form.elements.hardware.value && stale.length) {
    clear([...stale, ...(filled.has("kv_tokens") ? ["kv_tokens"] : [])]);
    patch(origin, `The model and the hardware now give the ${stale.map(words).join(" and the ")}.`);
  }
  return update();
}

async function update() {
  const [inputs, turn] = [given(), ++asked];
  address.write("plan.", [...inputs, ["filled", [...filled].join(" ")]]);
  const answer = await get("page/plan", inputs).catch((failure) => failure);
  if (turn !== asked) return;
  if (answer instanceof Error) return fail(answer);
  const { plan, findings, error } = answer;
  [hasFailed, result, actions.hidden] = [false, answer, Boolean(error)];
  for (const { name } of fields) form.elements[name].setAttribute("aria-invalid", Boolean(error?.startsWith(`${name}:`)));
  form.querySelector("[aria-invalid=true]")?.closest("details").setAttribute("open", "");
  if (error) return patch(estimate, card("Estimate", h("p", { class: "bad" }, error)));

  const row = (name, key) => [name, ...[plan[key], ...Object.values(plan.percentiles[key])].map(time)];
  const finding = ([topic, text]) => h("tr", { class: topic === "Caution" && "bad" }, h("th", { scope: "row" }, topic), h("td", {}, text));
  const quoted = (value) => (/^[\w./%-]+$/.test(value) ? value : `'${value.replaceAll("'", "'\\''")}'`);
  result.command = `sluicegate plan ${inputs.map(([name, value]) => `--${name.replaceAll("_", "-")} ${quoted(value.trim())}`).join(" ")}`;
  patch(actions.lastElementChild);
  patch(estimate,
    card("An analytical estimate, not a measurement",
      stack("mean", plan.phases.map((phase) => ({ ...phase, name: phase.cause === "stage" ? phase.name : words(phase.name) }))),
      plan.stable
        ? table(["", "Mean", "p50", "p95", "p99"], [row("Queue", "queue_ms"), row("First token", "ttft_ms"), row("Total", "total_ms")])
        : h("p", { class: "bad" }, "The queue grows without end, so it is not in this bar.")),
    card("Findings", h("table", {}, findings.map(finding))),
    card("The same, in a terminal", h("p", {}, h("code", {}, result.command))));
}

function clearAll() {
  clear(fields.map((field) => field.name));
  patch(origin);
  return update();
}

async function copy() {
  // A page that is not on loopback or HTTPS has no clipboard.
  const isCopied = await navigator.clipboard?.writeText(`${result.command}\n\n${result.text}\n`).then(() => true, () => false);
  patch(actions.lastElementChild, isCopied ? "Copied." : "The browser does not let this page copy. Select the text instead.");
}

const BUTTONS = {
  fill,
  clear: clearAll,
  copy,
  csv: () => save("plan.csv", new Blob([`${result.csv}\n`], { type: "text/csv" })),
  json: () => save("plan.json", new Blob([`${JSON.stringify(result.plan, null, 2)}\n`], { type: "application/json" })),
  print: () => print(),
};
for (const button of document.querySelectorAll("#plan-tab button")) button.addEventListener("click", BUTTONS[button.value]);
form.addEventListener("input", (event) => edit(event.target.name));
form.addEventListener("submit", (event) => event.preventDefault());
