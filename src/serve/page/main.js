// Draws the page, and draws it again when the view, the window or the data changes.

/** @import {Summary} from "./types.js" */
import { drawChart } from "./chart.js";
import { addColumn, loadColumns, splitKey } from "./columns.js";
import { drawComparison } from "./comparison.js";
import { byId, fill } from "./dom.js";
import { metricsOfRuns, moment } from "./format.js";
import { drawGrid, gridKey } from "./grid.js";
import { drawHeading, drawRuns, drawTable } from "./runs.js";
import { loadRun, loadRuns, report } from "./source.js";
import { drawTasks } from "./tasks.js";
import { chosenMetric, currentView, show } from "./view.js";

const POLL_MILLISECONDS = 2000;
const THEME = "stepwatch-theme";
const search = /** @type {HTMLInputElement} */ (byId("search"));

/** @type {Summary[]} */
let summaries = [];
/** Counts drawings, so that one that was overtaken while it loaded gives up. */
let drawings = 0;
/** What the page last showed in full: the runs' revisions, and the minute, for the times. */
let drawn = "";

async function draw() {
  const turn = ++drawings;
  const view = currentView();
  view.run = (summaries.find(({ name }) => name === view.run) ?? summaries.find(({ watched }) => watched) ?? summaries[0])?.name ?? "";
  const names = [view.run, ...view.with, ...view.pin.map((key) => splitKey(key)[0])];
  const loaded = await Promise.all(summaries.filter(({ name }) => names.includes(name)).map(loadRun));
  const runs = new Map(loaded.map((run) => [run.name, run]));
  const run = runs.get(view.run);
  const columns = run ? await loadColumns(runs, run, view) : [];
  if (turn !== drawings) return;

  drawRuns(summaries, view);
  [byId("run").hidden, byId("nothing").hidden] = [!run, Boolean(run)];
  if (!run) return;
  const overlaid = [...new Set([view.run, ...view.with])].flatMap((name) => runs.get(name) ?? []);
  const metrics = metricsOfRuns(overlaid);
  view.metric = metrics.find((metric) => metric === chosenMetric()) ?? metrics[0];
  if (document.activeElement !== search) search.value = view.q;
  drawHeading(run);
  drawChart(overlaid, view, (step) => addColumn(run, view, step));
  drawGrid(run, view, columns);
  drawTable(run, view);
  await Promise.all([drawComparison(overlaid, view, columns), drawTasks(overlaid, view)]);
}

function lostContact() {
  drawn = "";
  byId("contact").className = "badge bad";
  fill("contact", "no answer; trying again");
}

async function refresh() {
  summaries = await loadRuns();
  const state = `${summaries.map(({ revision }) => revision)} ${Math.floor(Date.now() / 60_000)}`;
  byId("contact").className = report ? "muted" : "badge good";
  fill("contact", report ? `report of ${moment(report.written)}` : "live");
  // Drawing again would close an open menu, or drop text that is being selected.
  const busy = drawn && (document.querySelector("select:hover:focus") || !document.getSelection()?.isCollapsed);
  if (state === drawn || busy) return;
  await draw();
  drawn = state;
}

async function poll() {
  await refresh().catch(lostContact);
  if (!report) setTimeout(poll, POLL_MILLISECONDS);
}

/** Storage may be forbidden, as in a mail program's preview. @type {(theme?: string) => void} */
function applyTheme(theme) {
  try {
    if (theme) localStorage.setItem(THEME, theme);
    theme ??= localStorage.getItem(THEME) ?? undefined;
  } catch {
    // The choice then lasts only as long as the page.
  }
  document.documentElement.dataset.theme = theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
}

const redraw = () => draw().catch(lostContact);
addEventListener("hashchange", redraw);
addEventListener("resize", redraw);
byId("details").addEventListener("toggle", redraw);
byId("theme").addEventListener("click", () => applyTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark"));
search.addEventListener("input", () => show({ q: search.value }));
addEventListener("keydown", (event) => {
  const typing = event.target === search || event.target instanceof HTMLSelectElement;
  if (event.key === "Escape") search.blur();
  if (typing || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey && event.key !== "/") return;
  if (event.key === "/") search.focus();
  if (event.key === "/" || gridKey(event.key)) event.preventDefault();
});
byId("details").toggleAttribute("open", Boolean(report));
applyTheme();
poll();
