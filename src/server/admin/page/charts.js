// Lines over time, stacked bars and waterfalls.

import { h, svg, time, words } from "./dom.js";

const [LEFT, WIDTH, BOTTOM, HEIGHT] = [48, 226, 118, 108];

/** @typedef {{name: string, cause: string, ms: number, start_ms?: number}} Bar */

/** The least round number of which three reach `highest`. @type {(highest: number) => number} */
function stepFor(highest) {
  const unit = 10 ** Math.floor(Math.log10(highest / 3));
  return unit * [1, 2, 2.5, 4, 5, 10].find((step) => 3 * step * unit >= highest * 0.999);
}

/**
 * @param {string} title
 * @param {{age_s: number}[]} points oldest first
 * @param {Record<string, (point: any) => number | undefined>} series
 * @param {(value: number) => string} format
 * @param {number | null} [target]
 */
export function lines(title, points, series, format, target) {
  const all = Object.entries(series);
  const highest = Math.max(target ?? 0, ...points.flatMap((point) => all.map(([, of]) => of(point) ?? 0)));
  const step = stepFor(highest || 3);
  const span = Math.max(1, Math.ceil((points[0]?.age_s ?? 0) / 60)) * 60;
  const x = (point) => LEFT + WIDTH * (1 - point.age_s / span);
  const y = (value) => BOTTOM - (HEIGHT * value) / (3 * step);
  const rule = (kind, value) => svg("path", { class: kind, d: `M${LEFT} ${y(value)}h${WIDTH}` });
  const label = (x, y, anchor, text, kind) => svg("text", { x, y, "text-anchor": anchor, class: kind }, text);
  // A point with no value breaks its line, and one that stands alone is a dot.
  const path = (of) =>
    points.map((point, at) => {
      if (of(point) == null) return "";
      return `${at > 0 && of(points[at - 1]) != null ? "L" : "M"}${x(point)} ${y(of(point))}h0`;
    });
  const hover = (point) =>
    svg("rect", { class: "hover", x: x(point) - 3, y: BOTTOM - HEIGHT, width: 6, height: HEIGHT },
      svg("title", {}, `${Math.round(point.age_s)} s ago: `, all.map(([name, of]) => `${name} ${format(of(point))}`).join(", ")));
  return svg("svg", { class: "chart", viewBox: "0 0 276 136", role: "img", "aria-label": `${title}, over time` },
    [0, 1, 2, 3].map((line) => [rule("grid", line * step), label(LEFT - 5, y(line * step) + 4, "end", line ? format(line * step) : "0")]),
    label(LEFT, BOTTOM + 15, "start", `${span / 60} min ago`),
    label(LEFT + WIDTH, BOTTOM + 15, "end", "now"),
    target != null && [rule("target", target), label(LEFT + 3, y(target) + 12, "start", "target", "bad")],
    all.map(([, of], at) => svg("path", { class: `line series-${at}`, d: path(of).join("") })).reverse(),
    points.map(hover));
}

/** @type {(bars: Bar[], scale: number, mark?: Element | false) => Element} */
function track(bars, scale, mark) {
  let end = 0;
  return h("div", { class: "track" }, bars.map((bar) => {
    const start = bar.start_ms ?? end;
    end = start + bar.ms;
    const style = { left: `${(100 * start) / scale}%`, width: `${(100 * bar.ms) / scale}%` };
    return h("span", { class: bar.cause, title: `${bar.name}: ${time(bar.ms)}`, style });
  }), mark);
}

/** Phases end to end, with `scale` milliseconds to the full width. @type {(name: string, bars: Bar[], scale?: number) => Element[]} */
export function stack(name, bars, scale) {
  const total = bars.reduce((sum, bar) => sum + bar.ms, 0);
  const key = (bar) => h("span", { class: `key ${bar.cause}` }, `${bar.name} ${time(bar.ms)}`);
  return [
    h("div", { class: "stack" }, h("span", { class: "faint" }, name), track(bars, scale ?? total), h("strong", {}, time(total))),
    h("p", { class: "legend" }, bars.filter((bar) => bar.ms >= total / 1000).map(key)),
  ];
}

/** One line for each span, less those too short to see, with a mark at the first token. @type {(request: any) => Element[]} */
export function waterfall({ bars, total_ms, ttft_ms }) {
  const mark = () => ttft_ms != null && h("i", { title: `First token: ${time(ttft_ms)}`, style: { left: `${(100 * ttft_ms) / (total_ms || 1)}%` } });
  return bars.filter((bar) => bar.ms >= total_ms / 200).map((bar) => {
    const name = ["retries", "kv_memory", "cold_start"].includes(bar.cause) ? `${bar.span} (${words(bar.cause)})` : bar.span;
    return h("div", { class: "step" }, h("span", {}, name), track([{ ...bar, name: words(bar.cause) }], total_ms || 1, mark()), h("span", {}, time(bar.ms)));
  });
}
