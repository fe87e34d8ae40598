import assert from "node:assert/strict";
import { execSync } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import { after, before, test } from "node:test";
import { chromium } from "playwright-core";
import { example, repo, Scene, waitFor } from "./support.js";

const MARKUP = "</script><script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'> %STYLE%";
const COPIED = JSON.parse(fs.readFileSync(example.train, "utf8").split("\n")[0]).text.slice(0, 55);
const scene = new Scene();
let browser, address;

before(async () => {
  for (const step of [22, 44, 66, 88, 110, 132]) scene.save("out", step);
  for (const step of [22, 44]) scene.save("other", step);
  scene.save("<b>echo", 22);
  scene.write("echo.yaml", JSON.stringify([MARKUP, `🙂🙂 ${COPIED}`, "go on and on and on and on and on and on", "معلم امروز آمد"]));
  const echo = { dir: "<b>echo", tasks: [], prompts: "echo.yaml", max_new_tokens: 200, scorer: [process.execPath, repo("tests/node/echo-scorer.js")] };
  address = await scene.watch({ ...example, runs: [{ dir: "out" }, { dir: "other", val: example.train }, echo] });
  await Promise.all([scene.written("out", 6), scene.written("other", 2), scene.written("<b>echo", 1, false)]);
  const executablePath = process.env.CHROMIUM ?? execSync("command -v chromium", { encoding: "utf8" }).trim();
  browser = await chromium.launch({ executablePath });
});

after(async () => {
  await browser?.close();
  await scene.close();
});

/** Opens a page, and fails the test if it logs an error or asks anything of another origin. */
async function open(t, url, options = {}) {
  const page = await browser.newPage(options);
  const trouble = [];
  page.on("pageerror", (error) => trouble.push(error.message));
  page.on("console", (message) => message.type() === "error" && trouble.push(message.text()));
  page.on("request", (request) => new URL(request.url()).origin !== new URL(url).origin && trouble.push(request.url()));
  t.after(() => page.close().then(() => assert.deepEqual(trouble, [])));
  await page.goto(url);
  await page.waitForSelector("#grid tbody td");
  return page;
}

const columns = (page) => page.locator("#grid th[data-key]").evaluateAll((heads) => heads.map((head) => head.dataset.key).join(" "));
const showing = (page, keys) => waitFor(`columns ${keys}`, async () => (await columns(page)) === keys);
const curves = (page) => page.locator("#chart .curve").evaluateAll((all) => all.map((curve) => curve.dataset.label).sort());

async function drawsTheRun(page) {
  assert.match(await page.textContent("#heading"), /overfitting.*7\.6% above its best at step 88/);
  assert.deepEqual(await curves(page), ["train", "trainer's train", "trainer's val", "val"]);
  const heights = await page.locator('[data-label="val"] circle').evaluateAll((dots) => dots.map((dot) => dot.cy.baseVal.value));
  assert.deepEqual([heights.length, heights.indexOf(Math.max(...heights))], [6, 3], "the fourth point is drawn lowest");
  assert.deepEqual(await page.locator(".mark text").allTextContents(), ["overfitting from 132", "best at 88"]);
  assert.match(await page.textContent("#samples"), /40 documents, 3,313 tokens.*context 64/);
  await showing(page, "out@22 out@88 out@132");
  await page.getByText("out@132 is worse than out@88").waitFor();
  await page.getByRole("button", { name: "Bits per byte" }).click();
  await page.locator('[data-key="out@88"]').getByText("val 1.1916").waitFor();
  await page.selectOption("#picker select", "44");
  await showing(page, "out@22 out@44 out@88 out@132");
}

async function showsWhatFlipped(page) {
  const { gained, lost, b } = JSON.parse(scene.run("compare", "out@22", "out@132", "--task", "endings", "--json")).tasks.endings;
  assert.match(await page.textContent("#scores"), new RegExp(`step 22.*step 132.*endings.*n = 40, 0-shot.*${(100 * b.score).toFixed(1)}%`));
  await page.getByText(`${gained.count} gained, ${lost.count} lost`).click();
  assert.ok(gained.count > 0);
  assert.deepEqual(await page.locator("#flips td:first-child").allInnerTexts(), [...gained.items, ...lost.items].map(({ prompt }) => prompt));
}

async function showsTextAsText(page) {
  await page.getByRole("link", { name: "<b>echo" }).click();
  await showing(page, "<b>echo@22");
  assert.equal(await page.locator(".continuation").first().textContent(), MARKUP);
  assert.equal(await page.locator("#grid script, #grid img, #runs b").count(), 0);
  assert.equal(await page.evaluate(() => window.hacked), undefined);
  assert.equal((await page.locator("#grid mark.copied").textContent()).trim(), COPIED.trim());
  assert.equal(await page.locator("#grid mark.loop").textContent(), " on and on and on and on and on");
  const directions = await page.locator("#grid td .text").evaluateAll((all) => all.map((text) => getComputedStyle(text).direction));
  assert.deepEqual(directions, ["ltr", "ltr", "ltr", "rtl"]);
}

test("the page draws a run and shows model output as text", async (t) => {
  const page = await open(t, `http://${address}/?var-run=out`);
  await drawsTheRun(page);
  await showsWhatFlipped(page);
  await showsTextAsText(page);
});

test("the report does the same from one file", async (t) => {
  scene.run("report", "--out", "run.html");
  const page = await open(t, `file://${scene.path("run.html")}#run=out`, { offline: true });
  await drawsTheRun(page);
  await showsWhatFlipped(page);
  assert.match(await page.textContent("#table"), /3,313.*cpu, f32/);
  await showsTextAsText(page);
});

test("columns are moved, removed and pinned across runs, and a link keeps them", async (t) => {
  const page = await open(t, `http://${address}/#run=out`);
  await page.keyboard.press("ArrowLeft");
  await showing(page, "out@22 out@88 out@110");
  await page.getByLabel("Remove out@22").click();
  await showing(page, "out@88 out@110");
  await page.getByLabel("Pin out@88").click();
  await page.getByText("pinned", { exact: true }).waitFor();
  await page.getByRole("link", { name: "other" }).click();
  await showing(page, "out@88 other@22 other@44");
  await page.getByLabel("Overlay out").check();
  await page.getByText("Not comparable: other and out were scored on different text (val)").waitFor();
  assert.ok((await curves(page)).includes("out val"));
  await page.keyboard.press("/");
  await page.keyboard.type("PÊCHEUR RÉPARE");
  await waitFor("the search", async () => (await page.locator("#grid tbody th mark.hit").allTextContents()).join() === "pêcheur répare");

  const again = await open(t, page.url());
  assert.equal(await again.textContent("#grid"), await page.textContent("#grid"));
  assert.ok((await again.locator("#grid tbody tr").count()) < 7);
});

test("it works under a proxy's prefix, on a narrow screen and in the dark", async (t) => {
  const proxy = http.createServer((request, response) => {
    if (!request.url.startsWith("/lab/watch")) return response.writeHead(404).end();
    const target = `http://${address}/${request.url.replace(/^\/lab\/watch\/?/, "")}`;
    http.get(target, (answer) => answer.pipe(response.writeHead(answer.statusCode, answer.headers)));
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  const page = await open(t, `http://127.0.0.1:${proxy.address().port}/lab/watch#run=out`, { viewport: { width: 380, height: 800 }, colorScheme: "dark" });
  t.after(() => proxy.close());
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 380);
  const background = () => page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  assert.equal(await background(), "rgb(16, 18, 22)");
  await page.click("#theme");
  assert.equal(await background(), "rgb(244, 245, 247)");
});

test("a new checkpoint appears without a reload", async (t) => {
  const page = await open(t, `http://${address}/#run=out`);
  scene.save("out", 154);
  await showing(page, "out@22 out@88 out@154");
  assert.equal(await page.locator('[data-label="val"] circle').count(), 7);
  assert.ok((await page.locator("#grid td .badge").allTextContents()).includes("pass"));
});
