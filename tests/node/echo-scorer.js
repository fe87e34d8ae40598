// A scorer whose model says its prompt back, so that a test chooses what is generated.
import readline from "node:readline";

for await (const line of readline.createInterface({ input: process.stdin })) {
  const { windows, prompts } = JSON.parse(line);
  const nats = windows?.map((window) => window.slice(1).map(() => 1));
  console.log(JSON.stringify({ nats, tokens: prompts?.map(({ tokens }) => tokens.slice(1)) }));
}
