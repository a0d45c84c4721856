// Spaces in the form that spec.json gives them.

import { toNumber } from "./dom.js";

// Environments write "no bound" as float32's largest number and the like.
const NO_REAL_BOUND = 1e6;

/** The space's dicts and lists around `visit(leaf, path)`. */
export function mapLeaves(space, visit, path = []) {
  if (space.type === "Tuple") return space.spaces.map((item, at) => mapLeaves(item, visit, [...path, at]));
  if (space.type !== "Dict") return visit(space, path);
  const entries = Object.entries(space.spaces);
  return Object.fromEntries(entries.map(([key, item]) => [key, mapLeaves(item, visit, [...path, key])]));
}

/** Each [leaf, path], in the order of `dist_inputs`: a Dict's keys sorted as Python sorts them. */
export function sortedLeaves(space, path = []) {
  if (!space.spaces) return [[space, path]];
  const points = (key) => [...key].map((char) => char.codePointAt(0).toString(16).padStart(6, "0")).join("");
  const keys =
    space.type === "Tuple"
      ? [...space.spaces.keys()]
      : Object.keys(space.spaces).sort((a, b) => (points(a) < points(b) ? -1 : 1));
  return keys.flatMap((key) => sortedLeaves(space.spaces[key], [...path, key]));
}

export const partAt = (value, path) => path.reduce((part, key) => part[key], value);
export const flat = (value) => [value].flat(Infinity);
export const shapeOf = (leaf) => leaf.shape ?? (leaf.nvec ? [leaf.nvec.length] : []);
export const sizeOf = (leaf) => shapeOf(leaf).reduce((product, size) => product * size, 1);
export const isFloat = (leaf) => leaf.type === "Box" && leaf.dtype.startsWith("float");
export const isBounded = ([low, high]) => low > -NO_REAL_BOUND && high < NO_REAL_BOUND;

/** The least and the greatest value of the leaf's number at a flat index. */
export function boundsOf(leaf, at) {
  if (leaf.type === "Discrete") return [leaf.start, leaf.start + leaf.n - 1];
  if (leaf.type === "MultiDiscrete") return [0, leaf.nvec[at] - 1];
  if (leaf.type === "MultiBinary") return [0, 1];
  return [leaf.low, leaf.high].map((bound) => toNumber(Array.isArray(bound) ? bound[at] : bound));
}

export function reshape(numbers, shape) {
  if (!shape.length) return numbers[0];
  const size = numbers.length / shape[0];
  return Array.from({ length: shape[0] }, (_, at) =>
    reshape(numbers.slice(at * size, (at + 1) * size), shape.slice(1)),
  );
}

/** A flat index as it is written for this leaf, such as "[1, 2]". */
export function indexText(leaf, at) {
  const index = [];
  for (const size of [...shapeOf(leaf)].reverse()) {
    index.unshift(at % size);
    at = Math.floor(at / size);
  }
  return index.length ? `[${index.join(", ")}]` : "";
}
