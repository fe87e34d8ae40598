// Two checkpoints compared on the same text.

/** @import {Column, Mover, Run} from "./types.js" */
/** @import {View} from "./view.js" */
import { keyOptions } from "./columns.js";
import { byId, fill, html, menu } from "./dom.js";
import { keyOf } from "./format.js";
import { loadComparison } from "./source.js";
import { show } from "./view.js";

/** The comparison last asked for, so that a slow earlier answer does not replace it. */
let asked = "";

/** @type {(title: string, movers: Mover[]) => HTMLElement | false} */
function moverList(title, movers) {
  const item = (/** @type {Mover} */ { text, difference }) =>
    html("li", {}, html("b", {}, `${difference > 0 ? "+" : "−"}${Math.abs(difference).toFixed(3)}`), html("span", { dir: "auto" }, text));
  return movers.length > 0 && html("div", {}, html("h3", {}, title), html("ul", {}, movers.map(item)));
}

/** The sides are chosen from the grid's columns and the overlaid runs' best. @type {(runs: Run[], view: View, columns: Column[]) => Promise<void>} */
export async function drawComparison(runs, view, columns) {
  const bests = runs.flatMap((run) => (run.best_step === undefined ? [] : keyOf(run, run.best_step)));
  const keys = [...new Set([...columns.map(({ key }) => key), ...bests, view.a, view.b])].filter(Boolean);
  const b = view.b || bests[1] || columns.at(-1)?.key;
  const a = view.a || [...bests, ...keys].find((key) => key !== b);
  byId("compare").hidden = !a || !b || !runs[0].sets.length;
  if (!a || !b || !runs[0].sets.length) return;

  const options = keyOptions(keys);
  fill("sides", menu("Compare", options, b, (key) => show({ a, b: key })), "against", menu("Against", options, a, (key) => show({ a: key, b })));
  const question = (asked = `${a}\n${b}`);
  const parts = await loadComparison(a, b, runs.map((run) => run.revision).join()).then(
    (found) => !found.summary ? [html("p", { class: "note warn" }, found.loss_error)] : [
      html("p", { class: "reason" }, found.summary),
      html("p", { class: "muted" }, found.method),
      html("div", { class: "movers" }, moverList("Got most worse, in bits per byte", found.most_worse), moverList("Got most better", found.most_better)),
    ],
    (error) => [html("p", { class: "note warn" }, error.message)],
  );
  if (asked === question) fill("comparison", parts);
}
