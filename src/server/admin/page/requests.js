// Single requests, each with its waterfall: those still open, the slowest, the recovered and the failed.

import { waterfall } from "./charts.js";
import { card, flagged, h, note, number, time } from "./dom.js";

const NEXT_STEPS = { retry: "Retried", resume: "Resumed", fallback: "Fell back", hedge: "A hedge answered" };

/** Which backends failed and why, and how it ended. @type {(request: any) => string[]} */
function failures({ failed_attempts, outcome, error }) {
  const attempts = failed_attempts.map(({ backend, code, error, followed_by }) =>
    `${backend ? `${backend} failed with ` : ""}${code}: ${error}${followed_by in NEXT_STEPS ? ` → ${NEXT_STEPS[followed_by]}` : ""}`);
  const isSaid = outcome === "ok" || outcome === "in_flight" || failed_attempts.at(-1)?.error === error;
  return isSaid ? attempts : [...attempts, `${outcome}: ${error ?? "the caller left"}`];
}

/** @type {(request: any, jaegerUrl: string) => Element} */
function one(request, jaegerUrl) {
  const { trace_id, ttft_ms, missed, outcome } = request;
  const [id, isOpen] = [h("code", {}, trace_id), outcome === "in_flight"];
  const about = [request.tenant, request.model, request.backend, !isOpen && `${request.age_s} s ago`].filter(Boolean);
  const firstToken = ttft_ms != null ? `first token ${time(ttft_ms)}` : (isOpen || missed.includes("ttft")) && "no token";
  // A caller may give many requests one trace id.
  return h("div", { class: "request", "data-key": `${trace_id} ${isOpen ? "" : request.total_ms}` },
    h("p", {}, h("strong", {}, flagged(missed.includes("total"), time(request.total_ms) + (isOpen ? " so far" : ""))),
      firstToken && [" · ", h("strong", {}, flagged(missed.includes("ttft"), firstToken))],
      about.map((part) => [" · ", h("bdi", {}, part)])),
    h("p", {}, request.traced ? h("a", { href: `${jaegerUrl}/trace/${trace_id}`, target: "_blank", rel: "noreferrer", title: "Open in Jaeger" }, id) : id),
    failures(request).map((failure) => h("p", { class: "bad" }, failure)),
    waterfall(request));
}

/** @type {(live: any) => Element} */
export function requests(live) {
  const list = (title, requests, count) => card(title,
    count > requests.length && note(`${requests.length} of ${number(count)}`),
    requests.length ? requests.map((request) => one(request, live.jaeger_url)) : note("There are none in this view."));
  return h("div", { class: "halves", "data-key": "requests" },
    list("Still open, longest wait first", live.waiting, live.open),
    list("Recent failures", live.failed),
    list("Slowest first tokens", live.slowest_first_tokens),
    list("Slowest requests", live.slowest),
    list("Recently resumed", live.resumed, live.resumes),
    list("Recently retried", live.retried, live.retries));
}
