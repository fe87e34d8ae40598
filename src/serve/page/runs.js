// The list of runs, and the heading and table of the one on show.

/** @import {Checkpoint, Run, Summary} from "./types.js" */
/** @import {View} from "./view.js" */
import { byId, fill, html } from "./dom.js";
import { ago, badge, copiedShare, decimal, figuresOf, METRICS, moment, optionalPercent, percentScored, PREFERENCE_METRICS, size, underway, whole, withMargin } from "./format.js";
import { report } from "./source.js";
import { linkTo, show, toggled } from "./view.js";

/** @type {(run: Summary) => string} */
function progress(run) {
  if (run.stuck) return "stuck";
  if (run.displaced) return "earlier experiment";
  return !run.finished || run.backlog ? `${run.backlog} waiting` : "finished";
}

/** @type {(run: Summary) => string} */
function standing(run) {
  const saved = run.last_checkpoint_at;
  return [
    run.best_step !== undefined && `best at step ${whole(run.best_step)}`,
    progress(run),
    run.part_scored > 0 && `${whole(run.part_scored)} part scored`,
    saved !== undefined && `last saved ${report ? moment(saved) : ago(saved)}`,
    !run.watched && !report && "not watched",
    run.kept.length > 0 && `${size(run.kept.reduce((sum, copy) => sum + copy.bytes, 0))} kept`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** @type {(runs: Summary[], view: View) => void} */
export function drawRuns(runs, view) {
  const item = (/** @type {Summary} */ run) => {
    const current = run.name === view.run;
    const href = linkTo({ run: run.name, step: [], a: "", b: "", before: "", after: "", with: view.with.filter((name) => name !== run.name) });
    const overlay = html("input", {
      type: "checkbox",
      "aria-label": `Overlay ${run.name}`,
      checked: view.with.includes(run.name),
      change: () => show({ with: toggled(view.with, run.name) }),
    });
    return html(
      "li",
      { class: current ? "current" : undefined },
      html("a", { href, "aria-current": current && "page" }, html("bdi", {}, run.name), badge(run.verdict)),
      html("p", { class: "why" }, run.reason),
      html("p", { class: "muted" }, standing(run)),
      !current && html("label", { class: "muted" }, overlay, "overlay"),
    );
  };
  fill("runs", runs.map(item));
}

/** The best, and the other copies that stay. @type {(run: Run) => HTMLElement[]} */
function whereabouts(run) {
  /** @type {(what: string, path: string, bytes?: number) => HTMLElement} */
  const line = (what, path, bytes) =>
    html("p", { class: "muted" }, `${what} at `, html("code", {}, path), bytes !== undefined && ` (${size(bytes)})`);
  const best = run.kept.find((copy) => copy.path === run.best_path);
  const others = run.kept.filter((copy) => copy !== best && copy.role !== "held");
  return [
    ...(run.best_path ? [line("The best checkpoint is", run.best_path, best?.bytes)] : []),
    ...others.map((copy) => line(`Step ${whole(copy.step)} is kept`, copy.path, copy.bytes)),
  ];
}

/** @type {(run: Run) => void} */
export function drawHeading(run) {
  document.title = `${run.name}: ${run.verdict.replace("_", " ")} · stepwatch`;
  const failed = run.checkpoints.findLast((checkpoint) => checkpoint.error);
  const errors = [run.error, failed && `Step ${whole(failed.step)} failed: ${failed.error}`];
  fill(
    "heading",
    html("h1", {}, html("bdi", {}, run.name), badge(run.verdict), run.by_trainer_log && html("span", { class: "badge" }, "by the trainer's log")),
    html("p", { class: "reason" }, `${run.reason[0].toUpperCase()}${run.reason.slice(1)}.`),
    whereabouts(run),
    report ? [] : run.underway.map((work) => html("p", { class: "muted underway" }, underway(work))),
    errors.map((error) => error && html("p", { class: "note bad" }, error)),
    run.notes.map((note) => html("p", { class: "note" }, note)),
  );
}

/** Drawn only while it is open, since it may have thousands of rows. @type {(run: Run, view: View) => void} */
export function drawTable(run, view) {
  if (!byId("details").hasAttribute("open")) return fill("table");
  /** @type {[string, (checkpoint: Checkpoint) => Node | string][]} */
  const all = [["Step", (one) => whole(one.step)], ["Verdict", (one) => badge(one.verdict ?? one.state)]];
  for (const { name } of run.sets) {
    for (const metric of [...PREFERENCE_METRICS, PREFERENCE_METRICS.includes(view.metric) ? "loss" : view.metric]) {
      all.push([`${name}: ${METRICS[metric].toLowerCase()}`, (one) => withMargin(figuresOf(one, name), metric)]);
    }
    all.push([`${name}: tokens`, (one) => figuresOf(one, name)?.tokens.toLocaleString("en") ?? ""]);
    const shareOf = (/** @type {Checkpoint} */ one) => figuresOf(one, name)?.share;
    if (run.checkpoints.some((one) => (shareOf(one) ?? 1) < 1)) {
      all.push([`${name}: share`, (one) => (shareOf(one) === undefined ? "" : percentScored(shareOf(one) ?? 1))]);
    }
  }
  all.push(
    ["Trainer's val loss", (one) => decimal(one.trainer?.val_loss)],
    ["In loops", (one) => optionalPercent(one.sheet?.repetition)],
    ["Copied", copiedShare],
    ["Passed", (one) => optionalPercent(one.sheet?.pass_rate)],
    ["Computed on", (one) => (one.device ? `${one.device}, ${one.precision}` : "")],
    ["Error", (one) => one.error ?? ""],
  );
  const fields = all.filter(([, cell]) => run.checkpoints.some(cell));
  fill(
    "table",
    html("thead", {}, html("tr", {}, fields.map(([name]) => html("th", {}, name)))),
    html("tbody", {}, run.checkpoints.map((one) => html("tr", {}, fields.map(([, cell]) => html("td", {}, cell(one)))))),
  );
}
