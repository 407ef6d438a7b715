// Are the targets met, and which phase is to blame?

import { lines, stack, waterfall } from "./charts.js";
import { card, flagged, h, note, number, table, time, words } from "./dom.js";

const TITLES = { ttft: "Time to first token", itl: "Time per token", total: "Total time" };
const PERCENTILES = ["p50", "p95", "p99"];

/** @type {(counts: Record<string, number>) => number} */
const sum = (counts) => Object.values(counts).reduce((sum, count) => sum + count, 0);

/** @type {(live: any) => Element} */
export function bottleneck({ bottleneck, phases_ms, requests, failures, cold_starts, cold_start_ms }) {
  const bars = (phases) => Object.entries(phases).map(([cause, ms]) => ({ name: words(cause), cause, ms }));
  const scale = Math.max(...Object.values(phases_ms).map(sum));
  const failed = sum(failures);
  return h("section", { id: "bottleneck", class: (bottleneck?.hurts || failed > requests / 20) && "hurts" },
    h("h2", {}, "Where the time goes"),
    bottleneck
      ? [h("p", {}, h("strong", {}, `${bottleneck.verdict}. `), bottleneck.evidence), note(`${bottleneck.hurts ? "What to try" : "To go faster"}: ${bottleneck.advice}`)]
      : h("p", {}, requests ? "No request in this view was answered." : "There are no requests in this view yet."),
    failed > requests / 20 && h("p", { class: "bad" }, `${number(failed)} of ${number(requests)} requests failed, were refused or were given up by their callers.`),
    scale > 0 && Object.entries(phases_ms).map(([name, phases]) => stack(name, bars(phases), scale)),
    cold_starts > 0 && h("p", { class: "key cold_start" },
      `${number(cold_starts)} requests met a cold start, and are left out of the other times.`,
      cold_start_ms && ` Those that were answered waited ${time(cold_start_ms.p50)} at p50, and ${time(cold_start_ms.p99)} at p99.`));
}

/** @type {(live: any) => Element} */
export function trends(live) {
  const latency = ([name, title]) => {
    const [times, target] = [live.times_ms[name], live.slo_ms[name]];
    const series = Object.fromEntries(PERCENTILES.map((at) => [at, (point) => point.times_ms[name]?.[at]]));
    const isMet = times?.p95 <= target;
    return card(title,
      h("p", { class: "figure" }, h("strong", {}, time(times?.p95)),
        times && target != null
          ? h("span", { class: isMet ? "good" : "bad" }, `p95 ${isMet ? "meets" : "misses"} ${time(target)}`)
          : h("span", { class: "faint" }, times ? "p95, with no target" : name === "total" ? "" : "needs streams")),
      h("p", { class: "legend" }, PERCENTILES.map((at, index) => h("span", { class: `key series-${index}` }, at === "p95" ? at : `${at} ${time(times?.[at])}`))),
      lines(title, live.points, series, time, target));
  };
  return h("div", { class: "quarters" }, Object.entries(TITLES).map(latency),
    card("Output tokens a second",
      h("p", { class: "figure" }, h("strong", {}, number(live.output_tokens_per_s))),
      h("p", { class: "legend" }, `${number(live.requests_per_s)} requests a second`),
      lines("Output tokens a second", live.points, { tokens: (point) => point.output_tokens_per_s }, number)));
}

/** @type {(live: any) => Element | false} */
export function groups({ groups }) {
  const times = (group, name) => {
    const [found, target] = [group.times_ms[name], group.slo_ms[name]];
    if (!found) return "–";
    return [`${time(found.p50)} · `, flagged(target != null && found.p95 > target, time(found.p95)), ` · ${time(found.p99)}`];
  };
  const row = (group) => [
    [group.pool || "(no pool)", group.tenant].filter(Boolean).join(" / "),
    number(group.requests),
    flagged(sum(group.failures) > 0, number(sum(group.failures))),
    ...Object.keys(TITLES).map((name) => times(group, name)),
    number(group.output_tokens_per_s),
    number(group.cold_starts),
  ];
  return groups.length > 0 && card("Pools and tenants: p50 · p95 · p99",
    table(["Pool / tenant", "Requests", "Failed", ...Object.values(TITLES), "Tokens/s", "Cold starts"], groups.map(row)));
}

/** @type {(live: any) => Element} */
export function requests({ slowest, failed, jaeger_url }) {
  const one = (request) => {
    const id = h("code", {}, request.trace_id);
    const about = [request.tenant, request.model, request.backend, `${request.age_s} s ago`].filter(Boolean);
    return h("div", { class: "request" },
      h("p", {}, h("strong", {}, time(request.total_ms)), about.map((part) => [" · ", h("bdi", {}, part)]),
        request.traced ? h("a", { href: `${jaeger_url}/trace/${request.trace_id}`, target: "_blank", rel: "noreferrer", title: "Open in Jaeger" }, id) : id),
      request.outcome !== "ok" && h("p", { class: "bad" }, `${request.outcome}: ${request.error ?? "the caller left before any of the answer"}`),
      waterfall(request));
  };
  const list = (title, requests) => card(title, requests.length ? requests.map(one) : note("There are none in this view."));
  return h("div", { class: "halves" }, list("Slowest requests", slowest), list("Recent failures", failed));
}
