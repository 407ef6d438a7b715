// The planner's tab. The gateway makes the estimate, with the code of `sluicegate plan`.

import { stack } from "./charts.js";
import { card, get, h, note, table, time, words } from "./dom.js";

const EXAMPLE = { input_tokens: 1024, output_tokens: 256, prefill_rate: 4500, decode_rate: 85, arrival_rate: 4, replicas: 2, slots: 8 };
const [form, estimate] = ["inputs", "estimate"].map((id) => document.getElementById(id));
const origin = note("");
let asked = 0;

/** Builds the form the first time. @type {(live: () => any) => Promise<void>} */
export async function open(live) {
  const fields = await get("page/fields");
  if (form.childElementCount) return;
  const control = ({ name, choices }) => {
    if (choices.length) return h("select", { name }, ["", ...choices].map((choice) => h("option", {}, choice)));
    return h(["samples", "stages"].includes(name) ? "textarea" : "input", { name });
  };
  const label = (field) => h("label", {}, h("span", {}, words(field.name), h("small", {}, field.help)), control(field));
  const groups = [...new Set(fields.map((field) => field.group))];
  const button = h("button", { type: "button" }, "Fill in from live measurements");
  form.append(h("p", {}, button), origin, ...groups.map((group, at) =>
    h("details", { open: at < 2 }, h("summary", {}, group), fields.filter((field) => field.group === group).map(label))));
  button.addEventListener("click", () => fill(live()));
  form.addEventListener("input", update);
  form.addEventListener("submit", (event) => event.preventDefault());
  await fill(live());
}

/** @type {(live: any) => Promise<void>} */
function fill(live) {
  for (const [name, value] of Object.entries(live?.measured ?? EXAMPLE)) form.elements[name].value = value ?? "";
  origin.textContent = live?.measured ? `Filled in from the pool ${live.measured_pool}, at its present load. Fuller engines are slower.` : "Nothing has been measured yet, so this is an example.";
  return update();
}

async function update() {
  const [given, turn] = [[...new FormData(form)].filter(([, value]) => value.trim()), ++asked];
  const { plan, findings, error } = await get("page/plan", given).catch((failure) => ({ error: `No estimate: ${failure.message}` }));
  if (turn !== asked) return;
  for (const control of form.elements) control.setAttribute("aria-invalid", Boolean(error?.startsWith(`${control.name}:`)));
  form.querySelector("[aria-invalid=true]")?.closest("details").setAttribute("open", "");
  if (error) return estimate.replaceChildren(card("Estimate", h("p", { class: "bad" }, error)));

  const row = (name, key) => [name, ...[plan[key], ...Object.values(plan.percentiles[key])].map(time)];
  const quoted = (value) => (/^[\w./%-]+$/.test(value) ? value : `'${value.replaceAll("'", "'\\''")}'`);
  estimate.replaceChildren(
    card("An analytical estimate, not a measurement",
      stack("mean", plan.phases.map((phase) => ({ ...phase, name: phase.cause === "stage" ? phase.name : words(phase.name) }))),
      plan.stable
        ? table(["", "Mean", "p50", "p95", "p99"], [row("Queue", "queue_ms"), row("First token", "ttft_ms"), row("Total", "total_ms")])
        : h("p", { class: "bad" }, "The queue grows without end, so it is not in this bar.")),
    card("Findings", h("table", {}, findings.map(([topic, finding]) => h("tr", {}, h("th", { scope: "row" }, topic), h("td", {}, finding))))),
    card("The same, in a terminal",
      h("p", {}, h("code", {}, "sluicegate plan", given.map(([name, value]) => ` --${name.replaceAll("_", "-")} ${quoted(value.trim())}`)))));
}
