// Run by `cargo test -- --ignored`, which names the binary in $STEPWATCH.
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import net from "node:net";
import os from "node:os";
import path from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

export const repo = (name) => path.join(import.meta.dirname, "../..", name);

export async function waitFor(what, look) {
  for (const deadline = Date.now() + 120_000; Date.now() < deadline; await sleep(100)) {
    const found = await look();
    if (found) return found;
  }
  throw new Error(`gave up waiting for ${what}`);
}

export async function freePort() {
  const server = net.createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  await new Promise((closed) => server.close(closed));
  return port;
}

/** A scratch folder, and the processes started in it. */
export class Scene {
  folder = fs.mkdtempSync(path.join(os.tmpdir(), "stepwatch-"));
  children = [];

  path = (name) => path.join(this.folder, name);
  write = (name, text) => fs.writeFileSync(this.path(name), text);
  save = (run, step) => fs.cpSync(repo(`examples/overfit/run/checkpoint-${step}`), this.path(`${run}/checkpoint-${step}`), { recursive: true });
  run = (...words) => execFileSync(process.env.STEPWATCH, [...words, "--state", "state"], { cwd: this.folder, encoding: "utf8" });

  start(program, ...words) {
    const child = spawn(program, words, { cwd: this.folder, stdio: ["ignore", "ignore", "pipe"] });
    child.log = "";
    child.stderr.on("data", (part) => (child.log += part));
    this.children.push(child);
    return child;
  }

  /** Resolves to the daemon's address. */
  watch(config) {
    this.write("watch.yaml", JSON.stringify(config));
    const daemon = this.start(process.env.STEPWATCH, "watch", "--config", "watch.yaml", "--state", "state", "--listen", "127.0.0.1:0", "--cpu-share", "0");
    return waitFor("the daemon to listen", () => {
      if (daemon.exitCode !== null) throw new Error(daemon.log);
      return daemon.log.match(/http:\/\/([^/]+)/)?.[1];
    });
  }

  /** Waits until a run has this many checkpoints with generations, and with tasks if it is `tested`. */
  written(name, count, tested = true) {
    const checkpoints = () => JSON.parse(this.run("status", name, "--json")).runs[0].checkpoints;
    return waitFor(`${count} checkpoints of ${name}`, () => checkpoints().filter((one) => one.sheet && (one.tasks || !tested)).length === count);
  }

  async close() {
    await Promise.all(this.children.filter((child) => child.kill()).map((child) => once(child, "exit")));
    fs.rmSync(this.folder, { recursive: true });
  }
}

export const example = {
  val: repo("examples/overfit/val.jsonl"),
  train: repo("examples/overfit/train.jsonl"),
  prompts: repo("examples/overfit/prompts.yaml"),
  tasks: [repo("examples/overfit/endings.yaml")],
};
