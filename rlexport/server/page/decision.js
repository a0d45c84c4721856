// An action, and what lay behind it as bars.

import { element, quiet, scale, short, spacedJson, toNumber } from "./dom.js";
import { boundsOf, flat, indexText, isBounded, isFloat, partAt, sizeOf, sortedLeaves } from "./spaces.js";

const MOST_BARS = 256;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const largest = (numbers) => numbers.reduce((most, number) => Math.max(most, number), -Infinity);

export function decisionNodes(policy, reply) {
  const text = spacedJson(reply.action, (_, item) => short(item));
  const numbers = [
    ["Value estimate", reply.value],
    ["Log-probability", reply.logp],
  ]
    .filter(([, number]) => number !== null)
    .map(([label, number]) => element("p", {}, quiet(label), element("output", {}, short(number))));
  return [
    element("p", { className: text.length > 18 ? "action long" : "action" }, text),
    ...distribution(policy, reply.action, reply.dist_inputs.map(toNumber)),
    element("div", { className: "numbers" }, ...numbers),
  ];
}

function distribution(policy, action, inputs) {
  const samples = "explore" in policy.spec.graphs;
  const leaves = sortedLeaves(policy.spec.action_space);
  const chosenFrom = policy.spec.folding?.action_space ?? policy.spec.action_space; // Inside any wrappers.
  const isChanged = JSON.stringify(chosenFrom) !== JSON.stringify(policy.spec.action_space);
  const width = (leaf) => (isFloat(leaf) ? sizeOf(leaf) * (samples ? 2 : 1) : sum(categories(leaf)));
  if (isChanged || sum(leaves.map(([leaf]) => width(leaf))) !== inputs.length) {
    return section("", "Distribution inputs", scoreRows(inputs, null)); // A layout of the model's own.
  }
  const scores = /Q|R2D2|APEX/i.test(policy.algorithm) ? "Q-values" : "Scores";
  return leaves.flatMap(([leaf, path]) => {
    const [name, chosen] = [path.join(" › "), flat(partAt(action, path))];
    if (isFloat(leaf)) return boxSection(leaf, name, chosen, inputs.splice(0, width(leaf)));
    return categories(leaf).flatMap((count, at) => {
      const pick = leaf.type === "Box" ? null : chosen[at]; // An integer Box's choice may have been shifted.
      const rows = (samples ? probabilityRows : scoreRows)(inputs.splice(0, count), pick);
      return section(name + indexText(leaf, at), samples ? "Probabilities" : scores, rows);
    });
  });
}

function categories(leaf) {
  if (leaf.type !== "Box") return leaf.nvec ?? [leaf.n];
  const count = largest(flat(leaf.high)) + largest(flat(leaf.low).map((low) => -low)) + 1;
  return Array(sizeOf(leaf)).fill(count);
}

function probabilityRows(logits, pick) {
  const peak = largest(logits);
  const weights = logits.map((logit) => Math.exp(logit - peak));
  const total = sum(weights);
  return weights.map((weight, at) => {
    const share = weight / total;
    return { label: at, from: 0, to: share, text: `${(share * 100).toFixed(1)}%`, chosen: at === pick };
  });
}

function scoreRows(scores, pick) {
  // A masked action's score would flatten all the others.
  const real = [0, ...scores.filter((score) => Math.abs(score) < 1e30)];
  const [low, high] = [-largest(real.map((score) => -score)), largest(real)];
  return scores.map((score, at) => {
    const [from, to] = [0, Math.abs(score) < 1e30 ? score : 0].map((end) => (end - low) / (high - low || 1));
    return { label: at, from, to, text: String(short(score)), chosen: at === pick };
  });
}

function boxSection(leaf, name, values, inputs) {
  const reach = largest([1, ...values.map(Math.abs)]);
  const rows = values.map((value, at) => {
    const bounds = boundsOf(leaf, at);
    const [low, high] = isBounded(bounds) ? bounds : [-reach, reach];
    const place = Math.min(1, Math.max(0, (value - low) / (high - low || 1)));
    const logStd = inputs[values.length + at];
    const note = logStd !== undefined && `Gaussian before scaling: ${short(inputs[at])} ± ${short(Math.exp(logStd))}`;
    return { label: indexText(leaf, at), from: place, to: place, text: short(value), chosen: true, bounds, note };
  });
  return section(name, "Continuous", rows);
}

function section(name, kind, rows) {
  const shown = rows.filter((row, at) => at < MOST_BARS || row.chosen);
  const rest = shown.length < rows.length && quiet(`and ${rows.length - shown.length} more`);
  return [
    element("h3", {}, name && element("span", {}, name), quiet(kind)),
    element("div", { className: "bars" }, ...shown.flatMap(bar), rest),
  ];
}

function bar({ label, from, to, text, chosen, bounds, note }) {
  const fill = element("span");
  fill.style.setProperty("--start", `${Math.min(from, to) * 100}%`);
  fill.style.width = `${Math.abs(to - from) * 100}%`;
  const track = element("div", { className: "track" }, fill);
  const cells = [element("span", { className: "label" }, label), bounds ? scale(track, ...bounds) : track];
  const row = element("div", { className: chosen ? "row chosen" : "row" }, ...cells, element("output", {}, text));
  return [row, note && element("p", { className: "quiet note" }, note)];
}
