// The form that an observation space makes.

import { element, quiet, scale, short } from "./dom.js";
import {
  boundsOf,
  flat,
  indexText,
  isBounded,
  isFloat,
  mapLeaves,
  partAt,
  reshape,
  shapeOf,
  sizeOf,
} from "./spaces.js";

// A leaf with more numbers than this is edited as JSON.
const MOST_FIELDS = 24;
// How far a slider goes to each side where the space has no bounds.
const REACH = 3;

/** Fill the container, and give a function that reads the observation from it. */
export function buildForm(container, space, observation) {
  const sections = [];
  const readers = mapLeaves(space, (leaf, path) => {
    const name = path.join(" › ");
    const make = sizeOf(leaf) > MOST_FIELDS ? jsonField : numberFields;
    const { nodes, read } = make(leaf, name || "observation", partAt(observation, path));
    sections.push(element("h3", {}, name && element("span", {}, name), quiet(describe(leaf))), ...nodes);
    return read;
  });
  container.replaceChildren(...sections);
  return () => mapLeaves(space, (_, path) => partAt(readers, path)());
}

function describe(leaf) {
  if (leaf.type === "Discrete") return `Discrete, ${boundsOf(leaf).join(" to ")}`;
  return [leaf.type, shapeOf(leaf).join(" × "), leaf.dtype].filter(Boolean).join(", ");
}

function numberFields(leaf, name, value) {
  const step = isFloat(leaf) ? "any" : 1;
  const inputs = [];
  const nodes = flat(value).map((number, at) => {
    const index = indexText(leaf, at);
    const input = element("input", { type: "number", step, value: short(number), ariaLabel: name + index });
    inputs.push(input);
    const label = element("span", { className: "label" }, index);
    return element("div", { className: "row" }, label, slider(input, boundsOf(leaf, at)), input);
  });
  return {
    nodes,
    read: () =>
      reshape(
        inputs.map((input) => readNumber(input, input.ariaLabel)),
        shapeOf(leaf),
      ),
  };
}

/** The number beside it takes any value, and does the same for the keyboard and for screen readers. */
function slider(input, [low, high]) {
  const min = isBounded([low, 0]) ? low : (isBounded([0, high]) ? high : REACH) - 2 * REACH;
  const max = isBounded([0, high]) ? high : min + 2 * REACH;
  const { step, value } = input;
  const range = element("input", { type: "range", min, max, step, value, tabIndex: -1, ariaHidden: true });
  range.oninput = () => (input.value = short(range.valueAsNumber));
  input.oninput = () => (range.value = input.value);
  return scale(range, low, high);
}

function jsonField(_, name, value) {
  const text = JSON.stringify(value, (_, item) => short(item));
  const input = element("textarea", { value: text, rows: 6, spellcheck: false, ariaLabel: name });
  function read() {
    try {
      return JSON.parse(input.value);
    } catch (error) {
      throw new Error(`${name} is no JSON: ${error.message}`);
    }
  }
  return { nodes: [input], read };
}

export function readNumber(input, name) {
  if (!Number.isFinite(input.valueAsNumber)) throw new Error(`${name} needs a number.`);
  return input.valueAsNumber;
}
