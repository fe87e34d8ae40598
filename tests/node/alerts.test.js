import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import { after, before, test } from "node:test";
import { JSDOM } from "jsdom";
import YAML from "yaml";
import { example, freePort, repo, Scene, waitFor } from "./support.js";

const read = (name) => YAML.parse(fs.readFileSync(repo(`grafana/${name}`), "utf8"));
const scene = new Scene();
const received = [];
const webhook = http.createServer(async (request, response) => {
  received.push(...(await new Response(request).json()).alerts);
  response.end();
});
let daemon, prometheus;

async function query(expr) {
  const answer = await (await fetch(`http://${prometheus}/api/v1/query?${new URLSearchParams({ query: expr })}`)).json();
  assert.equal(answer.status, "success", `${expr}: ${answer.error}`);
  return answer.data.result;
}

/** Saves a checkpoint, and waits until Prometheus has seen its result. */
async function arrive(run, step, count) {
  scene.save(run, step);
  await scene.written(run, count);
  await waitFor(`a scrape of step ${step}`, async () => (await query(`stepwatch_evaluated_step{run="${run}"} == ${step}`)).length);
}

before(async () => {
  await once(webhook.listen(0, "127.0.0.1"), "listening");
  daemon = await scene.watch({ ...example, runs: [{ dir: "healthy" }, { dir: "out" }] });
  const alertmanager = `127.0.0.1:${await freePort()}`;
  prometheus = `127.0.0.1:${await freePort()}`;

  // The shipped files, with only their addresses and waits changed.
  const [scraping, routing] = [read("prometheus/prometheus.yaml"), read("prometheus/alertmanager.yaml")];
  scraping.global = { scrape_interval: "1s", evaluation_interval: "1s" };
  scraping.rule_files = scraping.rule_files.map((name) => repo(`grafana/prometheus/${name}`));
  scraping.scrape_configs[0].static_configs[0].targets = [daemon];
  scraping.alerting.alertmanagers[0].static_configs[0].targets = [alertmanager];
  routing.route.group_wait = "0s";
  routing.receivers[0].webhook_configs = [{ url: `http://127.0.0.1:${webhook.address().port}/` }];
  scene.write("prometheus.yaml", YAML.stringify(scraping));
  scene.write("alertmanager.yaml", YAML.stringify(routing));
  scene.start("prometheus-alertmanager", "--config.file=alertmanager.yaml", "--storage.path=alerts", `--web.listen-address=${alertmanager}`, "--cluster.listen-address=");
  scene.start("prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=series", `--web.listen-address=${prometheus}`);
  for (const server of [alertmanager, prometheus]) {
    await waitFor(server, () => fetch(`http://${server}/-/ready`).then((answer) => answer.ok, () => false));
  }
});

after(async () => {
  webhook.close();
  await scene.close();
});

test("promtool and amtool accept the shipped files", () => {
  const cwd = repo("grafana/prometheus");
  const check = (program, ...words) => assert.match(execFileSync(program, words, { cwd, encoding: "utf8" }), /SUCCESS/);
  check("promtool", "check", "config", "prometheus.yaml");
  check("promtool", "check", "rules", "rules.yaml");
  check("promtool", "test", "rules", "rules.test.yaml");
  check("amtool", "check-config", "alertmanager.yaml");
});

test("only the run that overfits reaches the webhook, with its numbers", async () => {
  for (const [index, step] of [22, 44, 66, 88].entries()) await arrive("healthy", step, index + 1);
  for (const [index, step] of [22, 44, 66, 88, 110].entries()) await arrive("out", step, index + 1);
  assert.deepEqual(received, []);
  await arrive("out", 132, 6);
  await waitFor("the alert", () => received.length);
  assert.deepEqual(received.map(({ labels }) => [labels.alertname, labels.run]), [["StepwatchOverfitting", "out"]]);
  // PyTorch's losses are 2.793358 and 2.595179.
  assert.match(received[0].annotations.description, /2\.7934 at step 132; its best was 2\.5952 at step 88\..*go back to step 88/);
  assert.equal(received[0].annotations.page, `http://${daemon}/#run=out`);
  assert.deepEqual(await query('ALERTS{run="healthy",alertstate="firing"}'), []);
});

test("promtool accepts the metrics", async () => {
  const input = await (await fetch(`http://${daemon}/metrics`)).text();
  assert.match(input, /stepwatch_generation_copied_ratio/);
  assert.equal(execFileSync("promtool", ["check", "metrics"], { input, encoding: "utf8" }), "");
});

test("every dashboard query returns data, and each trend gets an ascending number as its x", async () => {
  const { window } = new JSDOM("", { url: "http://localhost" });
  Object.assign(globalThis, { window, document: window.document });
  globalThis.navigator ??= window.navigator;
  const grafana = createRequire(import.meta.url)("@grafana/data");
  const transformers = new Map(Object.values(grafana.standardTransformers).map((one) => [one.id, { id: one.id, name: one.name, transformation: async () => one }]));
  grafana.standardTransformersRegistry.setInit(() => [...transformers.values()]);

  const dashboard = read("dashboards/stepwatch.json");
  assert.ok((await query(dashboard.templating.list[0].query.match(/\((\w+),/)[1])).length);
  for (const panel of dashboard.panels) {
    assert.equal(panel.datasource.uid, read("provisioning/datasources/stepwatch.yaml").datasources[0].uid);
    for (const { expr } of panel.targets) {
      const rows = await query(expr.replaceAll("$run", "(healthy|out)"));
      assert.ok(rows.length, `${panel.title}: ${expr}`);
      if (!panel.transformations) continue;
      const labels = Object.keys(rows[0].metric).map((name) => ({ name, type: "string", values: rows.map(({ metric }) => metric[name]) }));
      const [time, value] = [0, 1].map((part) => rows.map((row) => Number(row.value[part])));
      const frame = grafana.toDataFrame({ fields: [{ name: "Time", type: "time", values: time }, ...labels, { name: "Value", type: "number", values: value }] });
      const [shaped] = await new Promise((next) => grafana.transformDataFrame(panel.transformations, [frame]).subscribe(next));
      const [x, ...lines] = shaped.fields;
      if (panel.type === "table") {
        const row = x.values.findIndex((task) => task.startsWith("out · endings · accuracy · all 40 items"));
        const { accuracy, interval } = JSON.parse(scene.run("status", "out", "--json")).runs[0].checkpoints.at(-1).tasks.endings;
        const figures = { score: accuracy, low: interval[0], high: interval[1], n: 40, shots: 0, step: 132 };
        assert.deepEqual(lines.map((line) => [line.name, line.values[row]]), Object.entries(figures));
        continue;
      }
      assert.deepEqual([x.name, x.type, x.values], [panel.options.xField, "number", [22, 44, 66, 88, 110, 132]], panel.title);
      assert.ok(lines.length >= 2 && lines.every((line) => line.type === "number" && line.values.every((y) => y === null || Number.isFinite(y))));
    }
  }
});

test("Grafana's rules are Prometheus's, and their queries run", async () => {
  const [ours, theirs] = ["prometheus/rules.yaml", "provisioning/alerting/stepwatch.yaml"].map((name) => read(name).groups[0].rules);
  const metricIn = (text) => text.match(/stepwatch_\w+/)[0];
  const spelt = (annotations, figure) => Object.values(annotations).map((text) => text.replace(/\{\{ (with|if) .*?\{\{ end \}\}/g, figure));
  const format = (template) => template.match(/%\.\df/)[0];
  assert.deepEqual(
    theirs.map((rule) => {
      const source = (template) => rule.data.find(({ refId }) => template.includes(`$values.${refId}.`)).model.expr;
      return [rule.title, rule.data[0].model.expr, rule.for, rule.labels, spelt(rule.annotations, (one) => metricIn(source(one)) + format(one))];
    }),
    ours.map((rule) => [rule.alert, `count without () (${rule.expr})`, rule.for, rule.labels, spelt(rule.annotations, (one) => metricIn(one) + format(one))]),
  );
  for (const { refId, model } of theirs.flatMap((rule) => rule.data).filter(({ model }) => model.expr)) {
    const rows = await query(model.expr);
    if (refId !== "A") assert.equal(rows.length, 2, model.expr);
  }
  assert.deepEqual((await query(theirs[0].data[0].model.expr)).map(({ metric, value }) => [metric.run, value[1]]), [["out", "1"]]);
});
