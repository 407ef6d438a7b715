// What is wrong with the gateway or its backends, whichever tab and filters are chosen.

import { h } from "./dom.js";
import { withPrefill } from "./fleet.js";

/** `verdict` is the evidence that leads the page, which is not repeated. @type {(status: any, live: any, verdict: string) => Element[]} */
export function problems(status, live, verdict) {
  const about = (topic, problem) => (problem ? [`${topic}: ${problem}`] : []);
  return [
    ...(["stalled", "failures"].includes(live.bottleneck?.cause) && !verdict ? about(live.bottleneck.verdict, live.bottleneck.evidence) : []),
    ...live.unusable_backends.filter((problem) => !verdict.includes(problem)),
    ...(status.stage === "serving" ? [] : [`The gateway is shutting down (${status.stage}).`]),
    ...about("The policy was not reloaded", status.reloads.problem),
    ...about("These changes to the policy need a restart", status.reloads.needs_restart.join(", ")),
    ...about("The store", status.store?.problem),
    ...status.issuers.flatMap(({ issuer, problem }) => about(`The keys of ${issuer}`, problem)),
    ...about("Budgets and usage are not being saved", status.usage?.problem),
    ...about("A webhook", status.batches?.webhooks.problem),
    ...about("The collector", status.telemetry.collector_problem),
    ...about("The recording", status.telemetry.recording_problem),
    ...withPrefill(Object.entries(status.pools)).flatMap(([name, pool]) => about(`Discovery for ${name}`, pool.discovery?.problem)),
    ...about("Warnings about the policy", status.warnings.join("\n")),
  ].map((problem) => h("section", { class: "bad" }, problem));
}
