// The state of backends, budgets and caches.

import { card, flagged, h, note, number, percent, table } from "./dom.js";

const MAX_ROWS = 100;

/** @type {(rows: any[][]) => Element | false} */
const more = (rows) => rows.length > MAX_ROWS && note(`${rows.length - MAX_ROWS} more are in /status.`);

/** Each pool, followed by its prefill engines as a pool of their own. @type {(pools: [string, any][]) => [string, any][]} */
export const withPrefill = (pools) => pools.flatMap(([name, pool]) => [[name, pool], ...(pool.prefill ? [[`${name}/prefill`, pool.prefill]] : [])]);

/** @type {(status: any, live: any, view: {pool?: string}) => Element} */
export function backends(status, live, view) {
  const health = ({ cordoned, health, url }) => (cordoned ? "cordoned" : health === "up" && live.stalled_backends.includes(url) ? "stalled" : health);
  const pools = withPrefill(Object.entries(status.pools).filter(([name]) => !view.pool || name === view.pool));
  const rows = pools.flatMap(([name, pool]) => pool.backends.map((backend) => [
    [`${name} / ${backend.url}`, backend.problem && h("p", { class: "bad" }, backend.problem)],
    (backend.engine ?? "–") + (backend.ranks.length ? `, ${backend.ranks.length}\u00a0ranks` : ""),
    h("span", { class: health(backend) === "up" ? "good" : "bad" }, health(backend)),
    flagged(backend.breaker !== "closed", backend.breaker),
    `${backend.in_flight} of ${backend.limit}`,
    number(backend.resident_sessions),
    backend.kv_capacity_tokens ? percent(backend.working_set_tokens, backend.kv_capacity_tokens) : "–",
    number(backend.attempts),
    flagged(backend.failures > 0, number(backend.failures)),
    percent(backend.delivered_cached_tokens, backend.prompt_tokens),
  ]));
  return card("Backends, with counts since the start",
    table(["Pool / backend", "Engine", "Health", "Breaker", "Load of limit", "Sessions", "Working set of KV memory", "Attempts", "Failures", "Prefix hits"], rows.slice(0, MAX_ROWS)),
    more(rows),
    note(pools.map(([name, pool]) => `${name}: ${pool.queued} queued, ${pool.held_sessions} sessions held`).join(" · ")));
}

/** @type {(status: any, live: any, view: {pool?: string, tenant?: string}) => Element} */
export function budgets(status, live, view) {
  const accounts = [["All callers", status.limits], ...Object.entries(status.tenants).filter(([name]) => !view.tenant || name === view.tenant)];
  const left = (count) => (count == null ? "no limit" : flagged(count < 1, number(count)));
  const spending = ({ cost = {} }) => Object.entries(cost).map(([period, { spent, limit }]) =>
    h("div", {}, flagged(spent >= limit, `${number(spent)} of ${number(limit)} this ${period}`)));
  const scopes = ([name, account]) => [[name, account], ...[account.models, account.pools].flatMap((inner = {}) =>
    Object.entries(inner).map(([scope, limits]) => [`${name} / ${scope}`, limits]))];
  const listed = accounts.flatMap(scopes);
  const hasCost = listed.some(([, account]) => account.cost);
  const rows = listed.map(([name, account]) =>
    [name, account.in_flight, left(account.requests_remaining), left(account.tokens_remaining), ...(hasCost ? [spending(account)] : [])]);
  const byCode = (failures) => Object.entries(failures).map(([code, count]) => `${code}\u00a0${number(count)}`).join(", ");
  const unrouted = byCode(live.unrouted_failures);
  return card("Budgets and refusals",
    table(["", "In flight", "Requests left", "Tokens left", ...(hasCost ? ["Spent"] : [])], rows.slice(0, MAX_ROWS)),
    more(rows),
    note(`Refused or failed ${view.pool ? "in this pool" : "in this view"}: ${byCode(live.failures) || "none"}`),
    unrouted && h("p", { class: "bad" }, `Refused before a pool was chosen: ${unrouted}`));
}

/** @type {(status: any) => Element} */
export function caches({ cache, pools }) {
  const asked = Object.values(cache?.requests ?? {}).reduce((sum, count) => sum + count, 0);
  const layer = (name, result, isOn) =>
    isOn ? [name, number(cache.requests[result]), percent(cache.requests[result], asked), number(cache.saved_tokens[result])] : [name, "off", "", ""];
  const total = (count) => withPrefill(Object.entries(pools)).flatMap(([, pool]) => pool.backends).reduce((sum, backend) => sum + backend[count], 0);
  return card("Caches, since the start",
    table(["Layer", "Requests", "Hit rate", "Tokens saved"], [
      layer("Exact", "hit", cache),
      layer("Coalescing", "collapsed", cache),
      layer("Semantic", "semantic_hit", cache?.semantic),
      ["Engines' prefix caches", "", percent(total("delivered_cached_tokens"), total("prompt_tokens")), number(total("delivered_cached_tokens"))],
    ]),
    cache?.semantic?.problem && h("p", { class: "bad" }, cache.semantic.problem),
    cache?.semantic?.mode === "shadow" && note(`In shadow mode, ${number(cache.semantic.shadow_hits)} requests would have hit.`));
}

/** @type {(status: any, view: {tenant?: string}) => Element | null} */
export function batches({ batches }, view) {
  if (!batches) return null;
  const state = (batch) => (batch.waiting_for ? "waiting" : batch.running ? "running" : batch.total ? "waiting its turn" : "validating");
  const rows = batches.open.filter((batch) => !view.tenant || batch.tenant === view.tenant).map((batch) => [
    [[batch.id, batch.tenant].filter(Boolean).join(" / "), batch.waiting_for && note(batch.waiting_for.replaceAll("`", ""))],
    [h("progress", { max: batch.total || 1, value: batch.completed + batch.failed }), `\u00a0${percent(batch.completed + batch.failed, batch.total)}`],
    number(batch.total),
    flagged(batch.failed > 0, number(batch.failed)),
    state(batch),
  ]);
  const ended = Object.entries(batches.ended.batch ?? {}).map(([status, count]) => `${number(count)} ${status}`);
  return card("Batches",
    rows.length > 0 && table(["Batch / tenant", "Done", "Lines", "Failed", "State"], rows.slice(0, MAX_ROWS)),
    more(rows),
    note(`${number(batches.open_batches)} open. Ended since the start: ${ended.join(", ") || "none"}. Background responses open: ${number(batches.open_responses)}. ` +
      `Storage is ${percent(batches.stored_bytes, batches.max_size)} full.`));
}
