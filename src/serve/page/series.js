// From runs to the lines of the chart.

/** @import {DataSet, Metric, Run} from "./types.js" */
import { figuresOf, percentScored, PREFERENCE_METRICS, reading, whole } from "./format.js";

/**
 * @typedef {{step: number, value: number | null, low: number, high: number, share: number}} Dot
 * @typedef {{label: string, colour: string, dashes: string, faint: boolean, dots: Dot[]}} Series
 */

const COLOURS = 6;
const DASHES = ["", "2 4", "10 3 2 3"];

/** @type {(run: Run, set: DataSet, metric: Metric) => Dot[]} */
function scored(run, set, metric) {
  return run.checkpoints.flatMap((checkpoint) => {
    const figures = figuresOf(checkpoint, set.name);
    const { value, margin = 0 } = reading(figures, metric);
    if (!figures || value === undefined) return [];
    const centre = value ?? NaN;
    // A perplexity's interval is that of the loss, so it is not symmetric.
    const [times, plus] = metric === "perplexity" ? [Math.exp(figures.loss_margin ?? 0), 0] : [1, margin];
    return [{ step: checkpoint.step, value, low: centre / times - plus, high: centre * times + plus, share: figures.share }];
  });
}

/** The trainer's losses are drawn only beside ours of the same kind. @type {(run: Run, split: string, metric: Metric) => Dot[]} */
function logged(run, split, metric) {
  const kinds = { cross_entropy: ["loss", "perplexity", "bpb"], dpo: ["preference_loss"], other: /** @type {string[]} */ ([]) };
  if (!(run.sets.length || run.objective === "cross_entropy" ? kinds[run.objective] : ["loss"]).includes(metric)) return [];
  return run.logged.flatMap((row) => {
    const [loss, bpb] = split === "train" ? [row.train_loss, undefined] : [row.val_loss, row.val_bpb];
    const value = metric === "bpb" ? bpb : metric === "perplexity" && typeof loss === "number" ? Math.exp(loss) : loss;
    return typeof value === "number" && Number.isFinite(value) ? [{ step: row.step, value, low: value, high: value, share: 1 }] : [];
  });
}

/** One run's colours tell its sets apart; several runs' colours tell the runs apart. @type {(runs: Run[], metric: Metric) => Series[]} */
export function seriesOf(runs, metric) {
  const lines = runs.flatMap((run, number) => {
    /** @type {(split: string, index: number, faint: boolean, dots: Dot[]) => Series} */
    const line = (split, index, faint, dots) => ({
      label: `${runs.length > 1 ? `${run.name} ` : ""}${faint ? "trainer's " : ""}${split}`,
      colour: runs.length === 1 && split === "train" ? "var(--train)" : `var(--line-${(runs.length > 1 ? number : index) % COLOURS})`,
      dashes: split === "train" ? "6 4" : DASHES[runs.length > 1 ? index % DASHES.length : 0],
      faint,
      dots,
    });
    return [
      ...run.sets.map((set, index) => line(set.name, index, false, scored(run, set, metric))),
      ...["val", "train"].map((split) => line(split, 0, true, logged(run, split, metric))),
    ];
  });
  return lines.filter((line) => line.dots.length);
}

/** Why overlaid curves cannot be read against each other. @type {(runs: Run[], metric: Metric) => string[]} */
export function mismatches([first, ...others], metric) {
  return others.flatMap((other) => {
    const names = `${first.name} and ${other.name}`;
    const pairs = first.sets.flatMap((set, index) => {
      const twin = other.sets.find(({ name }) => name === set.name) ?? (index === 0 ? other.sets[0] : undefined);
      return twin ? [[set, twin]] : [];
    });
    const differing = pairs.filter(([a, b]) => a.text_hash !== b.text_hash).map(([set]) => set.name);
    if (!pairs.length) return [`Not comparable: ${names} were not scored on any common text.`];
    if (differing.length) return [`Not comparable: ${names} were scored on different text (${differing.join(", ")}).`];
    if (pairs.some(([a, b]) => a.context !== b.context)) return [`${names} were scored with different context lengths.`];
    if (metric === "bpb" || pairs.every(([a, b]) => a.protocol === b.protocol)) return [];
    if (PREFERENCE_METRICS.includes(metric)) return [`Not comparable: ${names} differ in their reference, beta or tokens.`];
    return [`Not comparable per token: ${names} tokenize the text differently. Switch to bits per byte.`];
  });
}

/** The sample behind each of a run's curves. @type {(run: Run) => string[]} */
export function samplesOf(run) {
  return run.sets.flatMap((set) => {
    const scored = run.checkpoints.filter((checkpoint) => figuresOf(checkpoint, set.name));
    const latest = scored.findLast((checkpoint) => figuresOf(checkpoint, set.name)?.share === 1) ?? scored.at(-1);
    const figures = latest && figuresOf(latest, set.name);
    if (!figures) return [];
    const size = `${whole(figures.documents)} document${figures.documents === 1 ? "" : "s"}, ${whole(figures.tokens)} tokens, ${whole(figures.bytes)} bytes`;
    const part = figures.share < 1 ? ` (${percentScored(figures.share)} of the sample)` : "";
    return [`${set.name}: ${size} of ${set.path.split("/").pop()}${part}; context ${set.context}; ${latest.precision} on ${latest.device}`];
  });
}
