// The form that an observation space makes.

import { element, quiet, short } from "./dom.js";
import { boundsOf, flat, indexText, isBounded, isFloat, mapLeaves, partAt, reshape, shapeOf, sizeOf } from "./spaces.js";

// A leaf with more numbers than this is edited as JSON.
const MOST_FIELDS = 24;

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
  const fields = flat(value).map((number, at) => {
    const [index, [min, max]] = [indexText(leaf, at), boundsOf(leaf, at)];
    const input = element("input", { type: "number", step, value: short(number), ariaLabel: name + index });
    let range = quiet(`${min > -1e38 ? short(min) : "−∞"} to ${max < 1e38 ? short(max) : "∞"}`);
    if (isBounded([min, max])) {
      const title = `${short(min)} to ${short(max)}`;
      // The number beside it does the same for the keyboard and for screen readers.
      range = element("input", { type: "range", min, max, step, value: number, title, tabIndex: -1, ariaHidden: true });
      range.oninput = () => (input.value = short(range.valueAsNumber));
      input.oninput = () => (range.value = input.value);
    }
    return { input, row: element("div", { className: "row" }, element("span", { className: "label" }, index), range, input) };
  });
  const read = () => reshape(fields.map(({ input }) => readNumber(input, input.ariaLabel)), shapeOf(leaf));
  return { nodes: fields.map(({ row }) => row), read };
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
