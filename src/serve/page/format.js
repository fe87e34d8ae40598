// Numbers, times and verdicts as words.

/** @import {Checkpoint, DataSet, Decoding, Figures, Metric, Run, Slowness, Underway} from "./types.js" */
import { html } from "./dom.js";

/** @type {Record<Metric, string>} */
export const METRICS = { loss: "Loss", perplexity: "Perplexity", bpb: "Bits per byte", preference_loss: "Preference loss", accuracy: "Accuracy", reward_margin: "Reward margin" };

/** @type {Metric[]} */
export const PREFERENCE_METRICS = ["preference_loss", "accuracy", "reward_margin"];

/** Those that these runs have. The first is the one that decides the first run's verdict. @type {(runs: Run[]) => Metric[]} */
export function metricsOfRuns(runs) {
  /** @type {Metric[]} */
  const usual = ["loss", "perplexity", "bpb"];
  /** @type {(run: Run, set: DataSet) => boolean} */
  const hasPairs = (run, set) => run.checkpoints.some((one) => figuresOf(one, set.name)?.preference);
  if (runs[0].sets.length && hasPairs(runs[0], runs[0].sets[0])) return [...PREFERENCE_METRICS, ...usual];
  return runs.some((run) => run.sets.some((set) => hasPairs(run, set))) ? [...usual, ...PREFERENCE_METRICS] : usual;
}

/** @type {(figures: Figures | undefined, metric: Metric) => {value?: number | null, margin?: number}} */
export function reading(figures, metric) {
  if (metric === "preference_loss") return { value: figures?.preference?.loss, margin: figures?.preference?.loss_margin };
  if (metric === "accuracy" || metric === "reward_margin") return { value: figures?.preference?.[metric] };
  return { value: figures?.[metric], margin: figures?.[`${metric}_margin`] };
}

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

/** Never 0 or 100 unless it is. @type {(share: number) => string} */
export function percentScored(share) {
  if (share < 0.0095) return `${Math.max(0.1, 100 * share).toFixed(1)}%`;
  return percent(share < 1 ? Math.min(share, 0.99) : 1);
}

/** @type {(share: number | undefined) => string} */
export const optionalPercent = (share) => (share === undefined ? "" : percent(share));

/** With what the search left out, if anything. @type {(checkpoint: Checkpoint) => string} */
export function copiedShare({ sheet }) {
  const { copied, copied_gap: gap } = sheet ?? {};
  if (!gap) return optionalPercent(copied);
  const part = gap.searched < 0.001 ? "under 0.1%" : percentScored(gap.searched);
  const why = { too_short: "too short to tell", out_of_time: `${part} of the training data searched`, unreadable: `${part} of the training data readable` };
  return `${copied === undefined ? "unknown" : `at least ${percent(copied)}`} (${why[gap.reason]})`;
}

/** @type {Record<Slowness, string>} */
const SLOWNESS = {
  starved: "starved, since no core is idle",
  streamed: "streamed, since the model does not fit in the memory that it may use",
  gpu_taken: "on the CPU, since the GPU is taken",
};

/** @type {(work: Underway) => string} */
export function underway({ step, doing, progress, due_at: due, slow }) {
  const parts = [`Step ${whole(step)}: ${doing}`];
  if (progress !== undefined) parts.push(`${percent(progress)} of the way to its next result`);
  if (due !== undefined) parts.push(`due at ${new Date(1000 * due).toLocaleTimeString()}`);
  return `${[parts.join(", "), ...slow.map((why) => SLOWNESS[why])].join("; ")}.`;
}

/** @type {(value: number | null | undefined, digits?: number) => string} */
export function decimal(value, digits = 4) {
  if (value === undefined) return "";
  if (value === null) return "not finite";
  return Math.abs(value) >= 1e6 ? value.toExponential(2) : value.toFixed(digits);
}

/** @type {(figures: Figures | undefined, metric: Metric) => string} */
export function withMargin(figures, metric) {
  const [digits, { value, margin }] = [metric === "perplexity" ? 2 : 4, reading(figures, metric)];
  return decimal(value, digits) + (margin === undefined ? "" : ` ±${decimal(margin, Math.min(digits, 3))}`);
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
