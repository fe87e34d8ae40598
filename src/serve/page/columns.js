// Which checkpoints stand side by side, and the ways to change that.

/** @import {Checkpoint, Column, Run} from "./types.js" */
/** @import {View} from "./view.js" */
import { keyOf, whole } from "./format.js";
import { loadGenerations } from "./source.js";
import { show, toggled } from "./view.js";

/** Stands for no steps at all, since an empty list means the usual three. */
const NO_STEPS = "none";

/** @type {(run: Run) => Checkpoint[]} */
export const usable = (run) => run.checkpoints.filter((one) => one.sheet ?? (!run.prompts.length && one.state === "evaluated"));

/** @type {(run: Run, view: View) => number[]} */
function pickedSteps(run, view) {
  const steps = usable(run).map((checkpoint) => checkpoint.step);
  const wanted = view.step.length ? view.step.map(Number) : [steps[0], run.best_step, steps.at(-1)];
  return steps.filter((step) => wanted.includes(step));
}

/** @type {(key: string) => [string, number]} */
export const splitKey = (key) => [key.slice(0, key.lastIndexOf("@")), Number(key.slice(key.lastIndexOf("@") + 1))];

/** @type {(keys: string[]) => [string, string][]} */
export const keyOptions = (keys) => keys.map((key) => [key, `${splitKey(key)[0]}, step ${whole(splitKey(key)[1])}`]);

/** The pinned columns, then those picked from the run on show. @type {(runs: Map<string, Run>, run: Run, view: View) => Promise<Column[]>} */
export function loadColumns(runs, run, view) {
  const keys = new Set([...view.pin, ...pickedSteps(run, view).map((step) => keyOf(run, step))]);
  const found = [...keys].flatMap((key) => {
    const [name, step] = splitKey(key);
    const owner = runs.get(name);
    const checkpoint = owner?.checkpoints.find((one) => one.step === step);
    return owner && checkpoint ? [{ key, run: owner, checkpoint, pinned: view.pin.includes(key) }] : [];
  });
  return Promise.all(found.map(async (column) => ({ ...column, generations: await loadGenerations(column.run, column.checkpoint) })));
}

/** @type {(run: Run, view: View, without: number | null, added: number | null) => string[]} */
function repicked(run, view, without, added) {
  const steps = [...pickedSteps(run, view).filter((step) => step !== without), ...(added === null ? [] : [added])];
  return steps.length ? [...new Set(steps)].map(String) : [NO_STEPS];
}

/** @type {(run: Run, view: View, step: number) => void} */
export const addColumn = (run, view, step) => show({ step: repicked(run, view, null, step) });

/** @type {(run: Run, view: View, column: Column) => void} */
export function removeColumn(run, view, column) {
  const step = column.run.name === run.name ? repicked(run, view, column.checkpoint.step, null) : view.step;
  show({ step, pin: view.pin.filter((key) => key !== column.key) });
}

/** @type {(view: View, column: Column) => void} */
export const togglePin = (view, column) => show({ pin: toggled(view.pin, column.key) });

/**
 * Moves a column to the next checkpoint that is not on show already, and returns its new key.
 * @type {(run: Run, view: View, columns: Column[], column: Column, direction: number) => string}
 */
export function slideColumn(run, view, columns, column, direction) {
  const free = usable(column.run).filter(({ step }) => columns.every(({ key }) => key !== keyOf(column.run, step)));
  const from = column.checkpoint.step;
  const next = direction > 0 ? free.find(({ step }) => step > from) : free.findLast(({ step }) => step < from);
  if (!next) return column.key;
  const key = keyOf(column.run, next.step);
  const step = column.run.name === run.name ? repicked(run, view, from, column.pinned ? null : next.step) : view.step;
  show({ step, pin: view.pin.map((pin) => (pin === column.key ? key : pin)) });
  return key;
}
