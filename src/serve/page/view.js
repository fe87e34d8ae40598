// What is on show. It lives in the address, so that a link keeps it and the back button works.

/** @import {Metric} from "./types.js" */
import { METRICS } from "./format.js";

/**
 * @typedef {object} View
 * @property {string} run
 * @property {string[]} with Runs laid over it.
 * @property {Metric} metric
 * @property {string[]} step The columns picked from this run; none means first, best and latest.
 * @property {string[]} pin Columns that stay when the run changes, as `run@step`.
 * @property {string} q The search.
 * @property {string} a The two sides of the comparison.
 * @property {string} b
 * @property {string} before The checkpoints between which flipped items are listed.
 * @property {string} after
 */

const addressed = () => new URLSearchParams(location.hash.slice(1) || location.search);

/** The metric that the address names, if it names one. @type {() => Metric | undefined} */
export function chosenMetric() {
  const metric = addressed().get("metric") ?? "";
  return Object.hasOwn(METRICS, metric) ? /** @type {Metric} */ (metric) : undefined;
}

/** @returns {View} */
export function currentView() {
  const given = addressed();
  const text = (/** @type {string} */ key) => given.get(key) ?? "";
  const metric = chosenMetric() ?? "loss";
  const [others, step, pin] = [given.getAll("with"), given.getAll("step"), given.getAll("pin")];
  // A link from Grafana names its dashboard's runs.
  const [first = "", ...more] = given.getAll("var-run");
  return { run: text("run") || first, with: [...others, ...more], metric, step, pin, q: text("q"), a: text("a"), b: text("b"), before: text("before"), after: text("after") };
}

/** @type {(changes: Partial<View>) => string} */
export function linkTo(changes) {
  const pairs = Object.entries({ ...currentView(), metric: chosenMetric() ?? "", ...changes }).flatMap(([key, value]) => [value].flat().map((one) => [key, one]));
  return `#${new URLSearchParams(pairs.filter(([, value]) => value))}`;
}

/** Changes the view without adding to the browser's history. @type {(changes: Partial<View>) => void} */
export const show = (changes) => location.replace(linkTo(changes));

/** @type {(list: string[], item: string) => string[]} */
export const toggled = (list, item) => (list.includes(item) ? list.filter((other) => other !== item) : [...list, item]);
