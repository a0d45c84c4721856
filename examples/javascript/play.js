// Usage: node play.js policy.onnx < steps.jsonl
// Each line is one step of an episode, such as {"observation": [0.1, 0.2], "reward": 0}. Prints each action.
import { readFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import { Policy } from "./policy.js";

const path = process.argv[2];
const guide = JSON.parse(await readFile(path.replace(/\.onnx$/i, ".json"), "utf8"));
const policy = await Policy.create(await readFile(path), guide);
await policy.check();

const step = policy.episode();
for await (const line of createInterface({ input: process.stdin })) {
  if (!line.trim()) continue;
  const outputs = Object.entries(await step(JSON.parse(line)));
  console.log(JSON.stringify(Object.fromEntries(outputs.filter(([name]) => name.startsWith("action")))));
}
