// Are the targets met, and which phase is to blame?

import { lines, stack } from "./charts.js";
import { card, flagged, h, note, number, sum, table, time, words } from "./dom.js";

const TITLES = { ttft: "Time to first token", itl: "Time per token", total: "Total time" };
const PERCENTILES = ["p50", "p95", "p99"];
/** Targets are to hold at p95, so this share of requests may miss one. As many may fail. */
const TOLERANCE = 0.05;
/** Under these verdicts, the times of the requests that were answered say nothing about the service. */
const NOT_SERVING = ["outage", "stalled", "failures", "cold_start"];

/** @type {(traffic: any) => boolean} */
const isFailing = ({ failures, requests }) => sum(failures) > TOLERANCE * requests;

/** @type {(counts: {met: number, missed: number, overdue: number}) => boolean} */
const isMissed = (counts) => counts.missed + counts.overdue > TOLERANCE * sum(counts);

/** @type {(live: any) => Element} */
export function bottleneck(live) {
  const { bottleneck, phases_ms, requests, failures, cold_starts, cold_start_ms } = live;
  const bars = (phases) => Object.entries(phases).map(([cause, ms]) => ({ name: words(cause), cause, ms }));
  const [scale, targets] = [Math.max(...Object.values(phases_ms).map(sum)), Object.values(live.slo)];
  const isWell = targets.some(({ met }) => met) && !targets.some(({ overdue }) => overdue) && !live.unusable_backends.length;
  return h("section", { id: "bottleneck", class: bottleneck?.hurts || isFailing(live) ? "hurts" : isWell && "well" },
    h("h2", {}, "Where the time goes"),
    bottleneck
      ? [h("p", {}, h("strong", {}, `${bottleneck.verdict}. `), bottleneck.evidence), note(`${bottleneck.hurts ? "What to try" : "To go faster"}: ${bottleneck.advice}`)]
      : h("p", {}, requests ? "No request in this view was answered." : "There are no requests in this view yet."),
    isFailing(live) && h("p", { class: "bad" }, `${number(sum(failures))} of ${number(requests)} requests failed, were refused or were given up by their callers.`),
    scale > 0 && !["outage", "stalled"].includes(bottleneck?.cause) && Object.entries(phases_ms).map(([name, phases]) => stack(name, bars(phases), scale)),
    cold_starts > 0 && cold_start_ms && h("p", { class: "key cold_start" },
      `${number(cold_starts)} requests met a cold start. The wait was ${time(cold_start_ms.p50)} at p50, and ${time(cold_start_ms.p99)} at p99.`));
}

/** The class and the words that say whether one target holds. @type {(live: any, name: string) => [string, string]} */
function judge(live, name) {
  const [counts, target, p95] = [live.slo[name], live.slo_ms[name], live.times_ms[name]?.p95];
  // Pools and tenants may have targets of their own, against which their requests are judged.
  const against = target != null && p95 > target === isMissed(counts) ? time(target) : "the targets";
  if (isMissed(counts)) return ["bad", `p95 misses ${against}`];
  if (counts.overdue) return ["bad", `p95, with ${number(counts.overdue)} past the target now`];
  if (p95 == null) return ["faint", name === "total" || !live.times_ms.total ? "" : "needs streams"];
  if (isFailing(live) || (live.bottleneck?.hurts && NOT_SERVING.includes(live.bottleneck.cause))) return ["faint", "p95 of those answered"];
  return counts.met ? ["good", `p95 meets ${against}`] : ["faint", "p95, with no target"];
}

/** @type {(live: any) => Element} */
export function trends(live) {
  const latency = ([name, title]) => {
    const [times, counts, [kind, verdict]] = [live.times_ms[name], live.slo[name], judge(live, name)];
    const series = Object.fromEntries(PERCENTILES.map((at) => [at, (point) => point.times_ms[name]?.[at]]));
    return card(title,
      h("p", { class: "figure" }, h("strong", {}, time(times?.p95)), h("span", { class: kind }, verdict)),
      h("p", { class: "legend" }, PERCENTILES.map((at, index) => h("span", { class: `key series-${index}` }, at === "p95" ? at : `${at} ${time(times?.[at])}`))),
      lines(title, live.points, series, time, live.slo_ms[name]),
      sum(counts) > 0 && h("p", { class: "legend" }, `${number(counts.met)} met, ${number(counts.missed)} missed, ${number(counts.overdue)} open and overdue`));
  };
  return h("div", { class: "quarters", "data-key": "trends" }, Object.entries(TITLES).map(latency),
    card("Output tokens a second",
      h("p", { class: "figure" }, h("strong", {}, number(live.output_tokens_per_s))),
      h("p", { class: "legend" }, `${number(live.requests_per_s)} requests a second`),
      lines("Output tokens a second", live.points, { tokens: (point) => point.output_tokens_per_s }, number)));
}

/** @type {(live: any) => Element | false} */
export function groups({ groups }) {
  const times = (group, name) => {
    const found = group.times_ms[name];
    return found ? [`${time(found.p50)} · `, flagged(isMissed(group.slo[name]), time(found.p95)), ` · ${time(found.p99)}`] : "–";
  };
  const row = (group) => [
    [group.pool || "(no pool)", group.tenant].filter(Boolean).join(" / "),
    number(group.requests),
    number(group.open),
    flagged(sum(group.failures) > 0, number(sum(group.failures))),
    ...Object.keys(TITLES).map((name) => times(group, name)),
    number(group.output_tokens_per_s),
    number(group.cold_starts),
  ];
  return groups.length > 0 && card("Pools and tenants: p50 · p95 · p99",
    table(["Pool / tenant", "Finished", "Open", "Failed", ...Object.values(TITLES), "Tokens/s", "Cold starts"], groups.map(row)));
}
