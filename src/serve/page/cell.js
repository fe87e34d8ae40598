// One generation: the end of its prompt, then the continuation with its loops, copies and search hits marked.

/** @import {Continuation, Prompt} from "./types.js" */
import { html } from "./dom.js";

const PROMPT_TAIL = 80;

/** @type {(text: string, query: string) => RegExpExecArray[]} */
export const hits = (text, query) => (query ? [...text.matchAll(new RegExp(query.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"), "giu"))] : []);

/** Spans count code points. @type {(continuation: Pick<Continuation, "text" | "repeated" | "copied">, query: string) => (Node | string)[]} */
export function marked({ text, repeated, copied = [] }, query) {
  const characters = [...text];
  const kinds = characters.map(() => "");
  const count = (/** @type {string} */ part) => [...part].length;
  const found = hits(text, query).map((hit) => ({ start: count(text.slice(0, hit.index)), end: count(text.slice(0, hit.index) + hit[0]) }));
  for (const [kind, spans] of Object.entries({ loop: repeated, copied, hit: found })) {
    for (const { start, end } of spans) for (let at = start; at < end; at++) kinds[at] += ` ${kind}`;
  }
  const parts = [];
  for (let start = 0, end = 1; start < characters.length; end++) {
    if (kinds[end] === kinds[start]) continue;
    const run = characters.slice(start, end).join("");
    parts.push(kinds[start] ? html("mark", { class: kinds[start].trim() }, run) : run);
    start = end;
  }
  return parts;
}

/** @type {(prompt: Prompt, continuation: Continuation | undefined, query: string, remark: string) => HTMLElement} */
export function cell(prompt, continuation, query, remark) {
  if (!continuation) return html("td", { class: "muted" }, "Not generated.");
  if (continuation.skipped) return html("td", { class: "muted" }, `Skipped: ${continuation.skipped}.`);
  const characters = [...prompt.prompt];
  const tail = (characters.length > PROMPT_TAIL ? "…" : "") + characters.slice(-PROMPT_TAIL).join("");
  const { passed } = continuation;
  return html(
    "td",
    {},
    html(
      "p",
      { class: "text", dir: "auto" },
      !prompt.chat && html("span", { class: "prompt" }, tail + (continuation.space_before ? " " : "")),
      html("span", { class: "continuation" }, marked(continuation, query)),
      continuation.stopped && html("span", { class: "muted", title: "The model ended the text here" }, " ∎"),
    ),
    passed !== undefined && html("span", { class: `badge ${passed ? "good" : "bad"}` }, passed ? "pass" : "fail"),
    remark && html("span", { class: "badge warn" }, remark),
  );
}
