// The curves against training step.

/** @import {Metric, Run} from "./types.js" */
/** @import {Series} from "./series.js" */
/** @import {View} from "./view.js" */
import { byId, fill, html, svg } from "./dom.js";
import { decimal, METRICS, metricsOfRuns, percentScored, whole } from "./format.js";
import { mismatches, samplesOf, seriesOf } from "./series.js";
import { show } from "./view.js";

/** @typedef {{at: (value: number) => number, ticks: number[]}} Axis */

const EDGE = { left: 52, right: 14, top: 24, bottom: 28 };
const MAX_DOTTED = 60;

/** @type {(low: number, high: number, count: number, least: number) => number[]} */
function roundValues(low, high, count, least) {
  const power = 10 ** Math.floor(Math.log10((high - low) / count));
  const step = Math.max(least, [1, 2, 5].map((times) => times * power).find((size) => (high - low) / size <= count) ?? 10 * power);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

/** @type {(values: number[]) => [number, number]} */
const extent = (values) => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];

/** @type {(series: Series[], width: number) => Axis} */
function stepAxis(series, width) {
  const [first, last] = extent(series.flatMap((line) => line.dots.map((dot) => dot.step)));
  const [low, high] = first === last ? [Math.max(0, first - 1), last + 1] : [first, last];
  const at = (/** @type {number} */ step) => EDGE.left + 8 + ((step - low) / (high - low)) * (width - EDGE.left - EDGE.right - 16);
  return { at, ticks: roundValues(low, high, Math.max(5, width / 110), 1) };
}

/** Fitted to our own curves, and logarithmic where they span far. @type {(series: Series[], height: number, metric: Metric) => Axis} */
function valueAxis(series, height, metric) {
  const own = series.filter((line) => !line.faint && line.dots.some((dot) => dot.value !== null));
  const dots = (own.length ? own : series).flatMap((line) => line.dots).filter((dot) => dot.value !== null);
  const [least, most] = dots.length ? extent(dots.map((dot) => dot.value ?? 0)) : [0, 1];
  const logarithmic = least > 0 && (metric === "perplexity" ? most > 8 * least : most > 20 && most > 20 * least);
  const scale = logarithmic ? Math.log10 : (/** @type {number} */ value) => value;
  const [from, to] = dots.length && !logarithmic ? extent(dots.flatMap((dot) => [dot.low, dot.high])) : [scale(least), scale(most)];
  const room = 0.06 * (to - from) || 0.5;
  const [low, high] = [logarithmic || least < 0 ? from - room : Math.max(0, from - room), to + room];
  const at = (/** @type {number} */ value) => EDGE.top + ((high - scale(value)) / (high - low)) * (height - EDGE.top - EDGE.bottom);
  if (!logarithmic) return { at, ticks: roundValues(low, high, 8, 0) };
  const decades = roundValues(Math.floor(low), Math.ceil(high), 7, 1);
  const ticks = decades.flatMap((power) => (high - low > 3 ? [1] : [1, 2, 5]).map((times) => times * 10 ** power));
  return { at, ticks: ticks.filter((tick) => scale(tick) >= low && scale(tick) <= high) };
}

/** @type {(line: Series, x: Axis, y: Axis) => SVGElement} */
function curve(line, x, y) {
  const dots = line.dots.filter((dot) => dot.value !== null);
  /** @type {(step: number, value: number) => string} */
  const place = (step, value) => `${x.at(step).toFixed(1)},${Math.max(-1e4, Math.min(1e4, y.at(value) || 1e4)).toFixed(1)}`;
  const band = [...dots.map((dot) => place(dot.step, dot.high)), ...dots.map((dot) => place(dot.step, dot.low)).reverse()];
  // A loss that is not finite breaks the line, and is marked at the top.
  const path = line.dots.map(({ step, value }, index) =>
    value === null ? "" : `${typeof line.dots[index - 1]?.value === "number" ? "L" : "M"}${place(step, value)}`,
  );
  const marks = line.dots.map(({ step, value, share }) => {
    if (value === null) return svg("text", { class: "lost", x: x.at(step), y: EDGE.top + 12 }, "×");
    const isMarked = share < 1 || (!line.faint && line.dots.length <= MAX_DOTTED);
    return isMarked && svg("circle", { class: share < 1 ? "part" : undefined, cx: x.at(step), cy: y.at(value), r: 3 });
  });
  const body = svg("path", { d: path.join(""), "stroke-dasharray": line.dashes });
  const group = svg("g", { class: line.faint ? "curve faint" : "curve", "data-label": line.label }, !line.faint && svg("polygon", { points: band.join(" ") }), body, marks);
  group.style.color = line.colour;
  return group;
}

/** @type {(run: Run, x: Axis, width: number, height: number) => (SVGElement | false)[]} */
function landmarks({ best_step: best, alert_step: alert, verdict }, x, width, height) {
  /** @type {(kind: string, step: number, label: string, before: boolean) => SVGElement} */
  const mark = (kind, step, label, before) => {
    const at = x.at(step);
    const textX = before ? Math.max(at, 110) : Math.min(at, width - 150);
    const shade = kind === "alert" && svg("rect", { x: at, y: EDGE.top, width: width - EDGE.right - at, height: height - EDGE.top - EDGE.bottom });
    const text = svg("text", { x: textX + (before ? -4 : 4), y: EDGE.top - 9, "text-anchor": before ? "end" : "start" }, label);
    return svg("g", { class: `mark ${kind}` }, shade, svg("line", { x1: at, x2: at, y1: EDGE.top - 4, y2: height - EDGE.bottom }), text);
  };
  const crowded = best !== undefined && alert !== undefined && Math.min(x.at(alert), width - 150) < Math.max(x.at(best), 110);
  return [
    alert !== undefined && mark("alert", alert, crowded ? "" : `${verdict.replace("_", " ")} from ${whole(alert)}`, false),
    best !== undefined && mark("best", best, `best at ${whole(best)}`, true),
  ];
}

/** @type {(line: Series) => SVGElement} */
function swatch(line) {
  const sample = svg("svg", { width: 22, height: 8, class: line.faint ? "curve faint" : "curve" }, svg("path", { d: "M0,4H22", "stroke-dasharray": line.dashes }));
  sample.style.color = line.colour;
  return sample;
}

/** @type {(series: Series[], step: number, metric: Metric) => (HTMLElement | undefined)[]} */
function readings(series, step, metric) {
  const digits = metric === "perplexity" ? 2 : 4;
  return series.map((line) => {
    const dot = line.dots.find((one) => one.step === step);
    const margin = dot && dot.high > dot.low ? ` ±${decimal((dot.high - dot.low) / 2, Math.min(digits, 3))}` : "";
    const label = dot && dot.share < 1 ? `${line.label}, on ${percentScored(dot.share)}` : line.label;
    return dot && html("div", {}, swatch(line), html("span", {}, label), html("b", {}, decimal(dot.value, digits) + margin));
  });
}

/** `pick` is given the step of a checkpoint that is clicked. @type {(runs: Run[], view: View, pick: (step: number) => void) => void} */
export function drawChart(runs, view, pick) {
  const [series, run] = [seriesOf(runs, view.metric), runs[0]];
  const button = (/** @type {Metric} */ metric) =>
    html("button", { "aria-label": METRICS[metric], "aria-pressed": String(metric === view.metric), click: () => show({ metric }) }, METRICS[metric]);
  fill("metrics", metricsOfRuns(runs).map(button));
  fill("legend", series.map((line) => html("span", {}, swatch(line), line.label)));
  fill("mismatches", mismatches(runs, view.metric).map((why) => html("p", { class: "note warn" }, why)));
  const samples = runs.flatMap((one) => samplesOf(one).map((sample) => `${runs.length > 1 ? `${one.name} ` : ""}${sample}`));
  if (series.some((line) => line.dots.some((dot) => dot.share < 1))) {
    samples.push("A hollow point is scored on part of the sample so far, and placed by the text that it shares with a deeper one.");
  }
  fill("samples", samples.map((sample) => html("li", {}, sample)));
  if (!series.length) return fill("chart", html("p", { class: "empty" }, "There is nothing to draw yet."));

  const width = byId("chart").clientWidth;
  const height = Math.round(Math.min(330, Math.max(220, width * 0.45)));
  const [x, y] = [stepAxis(series, width), valueAxis(series, height, view.metric)];
  const [tip, cursor] = [html("div", { class: "tip", hidden: true }), svg("line", { class: "cursor", y1: EDGE.top, y2: height - EDGE.bottom })];
  const steps = runs.flatMap((one) => one.checkpoints.map((checkpoint) => checkpoint.step));
  const nearest = (/** @type {MouseEvent} */ event) => {
    const pointer = event.clientX - byId("chart").getBoundingClientRect().left;
    return steps.reduce((a, b) => (Math.abs(x.at(b) - pointer) < Math.abs(x.at(a) - pointer) ? b : a));
  };
  const hover = (/** @type {MouseEvent} */ event) => {
    const step = nearest(event);
    tip.replaceChildren(html("div", {}, html("b", {}, `Step ${whole(step)}`)), ...readings(series, step, view.metric).flatMap((row) => row ?? []));
    tip.hidden = false;
    tip.style.left = `${Math.max(0, x.at(step) > width / 2 ? x.at(step) - tip.offsetWidth - 12 : x.at(step) + 12)}px`;
    for (const end of ["x1", "x2"]) cursor.setAttribute(end, String(x.at(step)));
  };
  const label = (/** @type {number} */ tick) => (tick >= 1e5 ? tick.toExponential(0) : String(Number(tick.toPrecision(6))));
  const plot = { x: 0, y: EDGE.top, width, height: height - EDGE.top - EDGE.bottom };
  const picture = svg(
    "svg",
    { width, height, role: "img", "aria-label": `${METRICS[view.metric]} against training step` },
    y.ticks.map((tick) => svg("line", { class: "rule", x1: EDGE.left, x2: width - EDGE.right, y1: y.at(tick), y2: y.at(tick) })),
    y.ticks.map((tick) => svg("text", { x: EDGE.left - 8, y: y.at(tick) + 4, "text-anchor": "end" }, label(tick))),
    x.ticks.map((tick) => svg("text", { x: x.at(tick), y: height - 8, "text-anchor": x.at(tick) > width - 30 ? "end" : "middle" }, whole(tick))),
    svg("text", { x: 2, y: height - 8 }, "step"),
    landmarks(run, x, width, height),
    svg("svg", { ...plot, viewBox: Object.values(plot).join(" ") }, [...series].reverse().map((line) => curve(line, x, y))),
    cursor,
  );
  const listeners = { pointermove: hover, pointerleave: () => (tip.hidden = true), click: (/** @type {MouseEvent} */ event) => pick(nearest(event)) };
  fill("chart", html("div", listeners, picture, tip));
}
