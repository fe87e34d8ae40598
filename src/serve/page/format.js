// Numbers, times and verdicts as words.

/** @import {Checkpoint, Decoding, Figures, Metric, Run} from "./types.js" */
import { html } from "./dom.js";

/** @type {Record<Metric, string>} */
export const METRICS = { loss: "Loss", perplexity: "Perplexity", bpb: "Bits per byte" };

/** @type {Record<string, string>} */
const TONES = {
  diverged: "bad",
  overfitting: "bad",
  val_rising: "bad",
  failed: "bad",
  above_best: "warn",
  gap_widening: "warn",
  missed: "warn",
  improving: "good",
};

/** @type {(state: string) => HTMLElement} */
export const badge = (state) => html("span", { class: `badge ${TONES[state] ?? ""}` }, state.replace("_", " "));

/** @type {(count: number) => string} */
export const whole = (count) => count.toLocaleString("en");

/** @type {(bytes: number) => string} */
export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

/** @type {(share: number) => string} */
export const percent = (share) => `${Math.round(100 * share)}%`;

/** @type {(value: number | null | undefined, digits?: number) => string} */
export function decimal(value, digits = 4) {
  if (value === undefined) return "";
  if (value === null) return "not finite";
  return Math.abs(value) >= 1e6 ? value.toExponential(2) : value.toFixed(digits);
}

/** @type {(figures: Figures | undefined, metric: Metric) => string} */
export function withMargin(figures, metric) {
  const [digits, margin] = [metric === "perplexity" ? 2 : 4, figures?.[`${metric}_margin`]];
  return decimal(figures?.[metric], digits) + (margin === undefined ? "" : ` ±${decimal(margin, Math.min(digits, 3))}`);
}

/** @type {(checkpoint: Checkpoint, name: string) => Figures | undefined} */
export const figuresOf = (checkpoint, name) => (Object.hasOwn(checkpoint.splits, name) ? checkpoint.splits[name] : undefined);

/** @type {(settings: Decoding) => string} */
export const decoding = ({ max_new_tokens: tokens, temperature, seed, ignore_eos: ignoreEos }) =>
  `${temperature ? `temperature ${temperature}, seed ${seed}` : "greedy"}, ${ignoreEos ? "" : "up to "}${tokens} tokens`;

/** @type {(seconds: number) => string} */
export const moment = (seconds) => new Date(1000 * seconds).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** @type {(seconds: number) => string} */
export function ago(seconds) {
  const minutes = Math.floor((Date.now() / 1000 - seconds) / 60);
  if (minutes < 1) return "just now";
  return minutes < 120 ? `${minutes} min ago` : minutes < 2880 ? `${Math.floor(minutes / 60)} h ago` : moment(seconds);
}

/** @type {(run: Run, step: number) => string} */
export const keyOf = (run, step) => `${run.name}@${step}`;
