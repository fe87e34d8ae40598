// Tasks: their scores step by step, and the items that flipped between two checkpoints.

/** @import {Checkpoint, Flips, Run, TaskDifference, TaskFigures} from "./types.js" */
/** @import {View} from "./view.js" */
import { keyOptions } from "./columns.js";
import { byId, fill, html, menu } from "./dom.js";
import { decimal, keyOf, whole } from "./format.js";
import { loadComparison } from "./source.js";
import { show } from "./view.js";

/** The table has as many steps as fit: the latest, the first, and others evenly between. */
const WIDTHS = { names: 370, step: 135 };

/** @type {Record<string, string>} */
const ANSWER_TONES = { better: "good", worse: "bad" };

/** The comparison last asked for, so that a slow earlier answer does not replace it. */
let flipsAsked = "";

/** @type {(metric: string, value: number | null | undefined) => string} */
function spelt(metric, value) {
  if (typeof value !== "number") return decimal(value);
  return metric.startsWith("accuracy") ? `${(100 * value).toFixed(1)}%` : decimal(value, Math.abs(value) >= 10 ? 2 : 4);
}

/** @type {(metric: string, margin: number | undefined) => string} */
const plusMinus = (metric, margin) => (margin === undefined ? "" : ` ±${spelt(metric, margin).replace("%", "")}`);

/** @type {(figures: TaskFigures) => string[]} */
const metricsOf = (figures) => [figures.metric, ...Object.keys(figures).flatMap((key) => key.match(/^(.+)_margin$/)?.[1] ?? [])];

/** A lopsided interval, as near 0 and 100%, stands in for the margin. @type {(figures: TaskFigures, metric: string) => (Node | string)[]} */
function scoreCell(figures, metric) {
  const prefix = metric === figures.metric ? "" : `${metric}_`;
  const [value, margin, [low, high] = []] = [figures[metric], figures[`${prefix}margin`], figures[`${prefix}interval`]];
  const lopsided = Math.abs((low + high) / 2 - value) > 0.2 * margin;
  return [spelt(metric, value), html("p", { class: "muted" }, lopsided ? ` ${spelt(metric, low)} to ${spelt(metric, high)}` : plusMinus(metric, margin))];
}

/** @type {(n: number, shots: number | undefined, settings: string) => string} */
const basis = (n, shots, settings) => `n = ${whole(n)}${shots === undefined ? "" : `, ${shots}-shot`}; ${settings}`;

/** @type {(tested: Checkpoint[]) => void} */
function drawScores(tested) {
  const count = Math.min(tested.length, Math.max(1, Math.floor((byId("tasks").clientWidth - WIDTHS.names) / WIDTHS.step)));
  const spaced = Array.from({ length: count }, (_, index) => tested.at(-1 - Math.round((index * (tested.length - 1)) / Math.max(1, count - 1))));
  const all = tested.flatMap((checkpoint) => Object.entries(checkpoint.tasks ?? {}).map(([task, figures]) => ({ task, figures, checkpoint })));
  const latest = [...new Map(all.map((entry) => [entry.task, entry])).values()];
  const shown = tested.filter((one) => spaced.includes(one) || latest.some(({ checkpoint }) => checkpoint === one));
  const rows = latest.flatMap(({ task, figures }) =>
    metricsOf(figures).map((metric, index, metrics) => {
      const about = html("p", { class: "muted" }, basis(figures.n, figures.shots, figures.settings));
      const found = shown.map(({ tasks = {} }) => html("td", {}, Object.hasOwn(tasks, task) && scoreCell(tasks[task], metric)));
      return html("tr", {}, !index && html("th", { scope: "row", rowspan: metrics.length }, html("bdi", {}, task), about), html("td", {}, metric.replace("_", " ")), found);
    }),
  );
  const titles = ["Task", "Measure", ...shown.map(({ step }) => `step ${whole(step)}`)];
  fill("scores", html("thead", {}, html("tr", {}, titles.map((title) => html("th", { scope: "col" }, title)))), html("tbody", {}, rows));
}

/** @type {(title: string, flips: Flips | undefined, found: TaskDifference) => HTMLElement | false} */
function flipTable(title, flips, { a, b }) {
  if (!flips?.count) return false;
  const heads = [`${title}${flips.items.length < flips.count ? `, the first ${flips.items.length}` : ""}`, "Expected", a.name, b.name];
  const rows = flips.items.map((item) => html("tr", {}, [item.prompt, item.expected, item.a, item.b].map((text) => html("td", { class: "text", dir: "auto" }, text))));
  return html("table", {}, html("thead", {}, html("tr", {}, heads.map((head) => html("th", {}, head)))), html("tbody", {}, rows));
}

/** @type {(task: string, found: TaskDifference, open: boolean) => HTMLElement} */
function taskChange(task, found, open) {
  if (found.error) return html("p", { class: "note warn" }, found.error);
  const { metric, gained, lost } = found;
  const change = `${found.difference < 0 ? "−" : "+"}${spelt(metric, Math.abs(found.difference)).replace("%", "")}${plusMinus(metric, found.margin)}`;
  const counts = gained && lost ? `; ${gained.count} gained, ${lost.count} lost` : "";
  const summary = html(
    "summary",
    {},
    html("b", {}, html("bdi", {}, task)),
    ` ${spelt(metric, found.a.score)} to ${spelt(metric, found.b.score)} (${change}${counts}; p = ${found.adjusted_p_value.toFixed(3)}) `,
    html("span", { class: `badge ${ANSWER_TONES[found.answer] ?? ""}` }, found.answer.replace("_", " ")),
  );
  const lists = html("div", { class: "scroll" }, flipTable("Gained", gained, found), flipTable("Lost", lost, found));
  return html("details", { open, "data-task": task }, summary, html("p", { class: "muted" }, basis(found.n, found.shots, found.settings)), lists);
}

/** The sides are chosen from the overlaid runs' checkpoints that have tasks. @type {(runs: Run[], view: View) => Promise<void>} */
export async function drawTasks(runs, view) {
  const tested = runs.map((run) => run.checkpoints.filter(({ tasks }) => tasks));
  byId("tasks").hidden = !tested[0].length;
  if (!tested[0].length) return;
  drawScores(tested[0]);

  const keys = runs.map((run, index) => tested[index].map(({ step }) => keyOf(run, step)));
  const known = (/** @type {string} */ key) => (keys.flat().includes(key) ? key : "");
  const after = known(view.after) || keys[0][keys[0].length - 1];
  const before = known(view.before) || keys[1]?.at(-1) || keys[0][0];
  const options = keyOptions(keys.flat());
  const menus = [menu("Flips from", options, before, (key) => show({ before: key, after })), "to", menu("Flips to", options, after, (key) => show({ before, after: key }))];
  fill("flip-sides", options.length > 1 && ["What flipped from", ...menus]);
  const question = (flipsAsked = `${before}\n${after}`);
  if (before === after) return fill("flips");
  const opened = [...byId("flips").querySelectorAll("details[open]")].map((one) => one.getAttribute("data-task"));
  const parts = await loadComparison(before, after, runs.map((run) => run.revision).join()).then(
    ({ tasks = {} }) => Object.entries(tasks).map(([task, found]) => taskChange(task, found, opened.includes(task))),
    (error) => [html("p", { class: "note warn" }, error.message)],
  );
  if (flipsAsked === question) fill("flips", parts);
}
