// Where the data comes from: the daemon, or the report file itself.

/** @import {Checkpoint, Comparison, Generations, Run, Summary} from "./types.js" */
import { byId } from "./dom.js";

/** @type {{written: number, answers: Record<string, unknown>} | null} */
export const report = JSON.parse(byId("report").textContent ?? "null");

/** Answers that are still good, each with the version of the data that it came from. @type {Map<string, [unknown, Promise<any>]>} */
const remembered = new Map();
const MAX_REMEMBERED = 300;

/** @type {(kind: string, parameters: Record<string, string>) => Promise<any>} */
async function ask(kind, parameters) {
  if (report) {
    const answer = report.answers[[kind, ...Object.values(parameters)].join("\n")];
    if (answer === undefined) throw new Error("This is not in the report; ask the daemon's page or the command line.");
    return answer;
  }
  // A reverse proxy may serve the page under any prefix, with or without a closing slash.
  const base = location.origin + location.pathname.replace(/\/?$/, "/");
  const response = await fetch(`${base}api/${kind}?${new URLSearchParams(parameters)}`);
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

/** @type {(kind: string, parameters: Record<string, string>, version: unknown) => Promise<any>} */
function recall(kind, parameters, version) {
  const key = JSON.stringify([kind, parameters]);
  const known = remembered.get(key);
  const answer = known && known[0] === version ? known[1] : ask(kind, parameters);
  remembered.delete(key);
  remembered.set(key, [version, answer]);
  answer.catch(() => remembered.delete(key));
  if (remembered.size > MAX_REMEMBERED) remembered.delete(remembered.keys().next().value ?? "");
  return answer;
}

/** @type {() => Promise<Summary[]>} */
export const loadRuns = () => ask("runs", {});

/** @type {(summary: Summary) => Promise<Run>} */
export const loadRun = ({ name, revision }) => recall("run", { name }, revision);

/** @type {(run: Run, checkpoint: Checkpoint) => Promise<Generations>} */
export const loadGenerations = (run, { id }) => recall("generations", { name: run.name, checkpoint: String(id) }, run.revision);

/** @type {(a: string, b: string, version: unknown) => Promise<Comparison>} */
export async function loadComparison(a, b, version) {
  const answer = await recall("compare", { a, b }, version);
  if (answer.error) throw new Error(answer.error);
  return answer;
}
