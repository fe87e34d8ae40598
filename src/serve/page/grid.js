// Generations side by side: prompts down, checkpoints across.

/** @import {Column, Prompt, Run} from "./types.js" */
/** @import {View} from "./view.js" */
import { cell, hits, marked } from "./cell.js";
import { addColumn, removeColumn, slideColumn, togglePin, usable } from "./columns.js";
import { byId, fill, html, menu } from "./dom.js";
import { copiedShare, decoding, figuresOf, keyOf, optionalPercent, whole, withMargin } from "./format.js";
import { show } from "./view.js";

/** The column that the left and right arrows move, and the row that the others do. */
const active = { key: "", row: -1 };

/** @type {(direction: number) => void} */
let slideActive = () => {};

/** Another run may have the same words under other settings. @type {(prompt: Prompt, run: Run) => Prompt | undefined} */
const twinOf = (prompt, run) =>
  run.prompts.find(({ protocol }) => protocol === prompt.protocol) ?? run.prompts.find((other) => other.prompt === prompt.prompt && other.chat === prompt.chat);

/** @type {(run: Run, view: View, columns: Column[], column: Column) => HTMLElement} */
function columnHead(run, view, columns, column) {
  const { checkpoint, key, pinned } = column;
  const steps = usable(column.run).map(({ step }) => step);
  const roles = { first: steps[0], best: column.run.best_step, latest: steps.at(-1) };
  const tags = Object.entries(roles).filter(([, step]) => step === checkpoint.step);
  const set = column.run.sets[0];
  const { repetition, pass_rate: passed } = checkpoint.sheet ?? {};
  const shares = { loops: optionalPercent(repetition), copied: copiedShare(checkpoint), pass: optionalPercent(passed) };
  const health = Object.entries(shares).flatMap(([name, share]) => (share ? `${name} ${share}` : []));
  /** @type {(label: string, text: string, click: () => void, pressed?: boolean) => HTMLElement} */
  const action = (label, text, click, pressed) => html("button", { "aria-label": `${label} ${key}`, title: label, "aria-pressed": pressed?.toString(), click }, text);
  const slide = (/** @type {number} */ direction) => (active.key = slideColumn(run, view, columns, column, direction));
  if (key === active.key) slideActive = slide;
  const activate = (/** @type {MouseEvent} */ event) => {
    if (event.target instanceof HTMLButtonElement) return;
    active.key = key;
    drawGrid(run, view, columns);
  };
  return html(
    "th",
    { scope: "col", class: key === active.key ? "active" : undefined, "data-key": key, click: activate },
    html("div", { class: "title" }, html("span", {}, column.run.name !== run.name && html("bdi", {}, `${column.run.name} `), `step ${whole(checkpoint.step)}`), tags.map(([role]) => html("span", { class: `badge ${role === "best" ? "good" : ""}` }, role))),
    set && html("div", { class: "muted" }, `${set.name} ${withMargin(figuresOf(checkpoint, set.name), view.metric)}`),
    html("div", { class: "muted" }, health.join(" · ")),
    html(
      "div",
      { class: "actions" },
      action("Earlier", "‹", () => slide(-1)),
      action("Later", "›", () => slide(1)),
      action("Pin", pinned ? "pinned" : "pin", () => togglePin(view, column), pinned),
      action("Remove", "×", () => removeColumn(run, view, column)),
    ),
  );
}

/** @type {(prompt: Prompt, columns: Column[], query: string) => HTMLElement | undefined} */
function gridRow(prompt, columns, query) {
  const found = columns.map((column) => {
    const twin = twinOf(prompt, column.run);
    let other = twin && twin.protocol !== prompt.protocol ? "asked or marked another way" : "";
    if (twin && decoding(twin.settings) !== decoding(prompt.settings)) other = decoding(twin.settings);
    return { continuation: twin && column.generations[twin.protocol], other };
  });
  const texts = [prompt.id, prompt.prompt, ...found.map(({ continuation }) => continuation?.text ?? "")];
  if (query && !texts.some((text) => hits(text, query).length)) return undefined;
  if (prompt.retired && !found.some(({ continuation }) => continuation)) return undefined;
  const head = html(
    "th",
    { scope: "row" },
    html("p", { class: "muted" }, prompt.id),
    html("p", { class: "text", dir: "auto" }, marked({ text: prompt.prompt, repeated: [] }, query)),
    prompt.expected && html("p", { class: "muted" }, "expects ", html("bdi", {}, `“${prompt.expected}”`)),
    prompt.retired && html("p", { class: "muted" }, `No longer on the sheet (${decoding(prompt.settings)}).`),
  );
  return html("tr", {}, head, found.map(({ continuation, other }) => cell(prompt, continuation, query, other)));
}

/** @type {(run: Run, view: View, columns: Column[]) => void} */
export function drawGrid(run, view, columns) {
  if (!columns.some(({ key }) => key === active.key)) active.key = columns.at(-1)?.key ?? "";
  slideActive = () => {};
  const free = usable(run).filter(({ step }) => columns.every(({ key }) => key !== keyOf(run, step)));
  /** @type {[string, string][]} */
  const options = free.map(({ step }) => [String(step), `step ${whole(step)}`]);
  fill(
    "picker",
    menu("Add a column", [["", "Add a step…"], ...options], "", (step) => step && addColumn(run, view, Number(step))),
    view.step.length + view.pin.length > 0 && html("button", { click: () => show({ step: [], pin: [] }) }, "Reset"),
  );
  fill("decoding", run.prompts[0] && `${run.prompts.filter(({ retired }) => !retired).length} prompts; ${decoding(run.prompts[0].settings)}`);

  const borrowed = columns.flatMap((column) => column.run.prompts.filter((prompt) => !twinOf(prompt, run)));
  const prompts = [...run.prompts, ...new Map(borrowed.map((prompt) => [prompt.protocol, prompt])).values()];
  const rows = prompts.flatMap((prompt) => gridRow(prompt, columns, view.q) ?? []);
  const nothing = prompts.length ? "Nothing on show matches the search." : "There are no generations.";
  fill(
    "grid",
    html("thead", {}, html("tr", {}, html("th", { scope: "col" }, "Prompt"), columns.map((column) => columnHead(run, view, columns, column)))),
    html("tbody", {}, rows.length ? rows : html("tr", {}, html("td", { class: "empty", colspan: columns.length + 1 }, nothing))),
  );
  byId("grid").style.setProperty("--columns", String(columns.length));
  rows[active.row]?.classList.add("active");
}

/** Returns whether the key was one of the grid's. @type {(key: string) => boolean} */
export function gridKey(key) {
  const rows = [...byId("grid").querySelectorAll("tbody tr")];
  if (key === "ArrowLeft" || key === "ArrowRight") slideActive(key === "ArrowLeft" ? -1 : 1);
  else if (key === "ArrowUp" || key === "ArrowDown") {
    active.row = Math.max(-1, Math.min(rows.length - 1, active.row + (key === "ArrowUp" ? -1 : 1)));
    rows.forEach((row, index) => row.classList.toggle("active", index === active.row));
    rows[active.row]?.scrollIntoView({ block: "nearest" });
    return active.row >= 0;
  } else return false;
  return true;
}
