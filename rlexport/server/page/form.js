// The form for one agent: the fields that its observation space makes, its last reward and its action mask.

import { element, quiet, scale, short } from "./dom.js";
import { FieldError, field, numberField, parseNumber } from "./fields.js";
import { draw, layoutOf, readPicture } from "./images.js";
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
const MOST_MASKED = 256;
// How far a slider goes to each side where the space has no bounds.
const REACH = 3;

export class AgentForm {
  /** `agent` is null but in a multi-agent step. */
  constructor(agent, policy) {
    Object.assign(this, { agent, policy, prefix: agent === null ? "" : `${agent}: ` });
    this.acts = element("input", { type: "checkbox", checked: true });
    this.reward = numberField(`${this.prefix}Last reward`, 0);
    const label = element("label", { className: "reward" }, "Last reward", this.reward.input);
    this.rewardRow = element("div", { hidden: true }, label, this.reward.message);
    this.leaves = element("div");
    const title = agent !== null && element("h2", {}, element("label", {}, this.acts, agent), quiet(policy.name));
    this.node = element("div", { className: "agent" }, title, this.leaves, this.rewardRow, this.maskChoice());
    this.fill(policy.observation);
  }

  fill(observation) {
    const nodes = [];
    this.fields = [];
    this.parts = mapLeaves(this.policy.spec.observation_space, (leaf, path) => {
      const name = path.join(" › ");
      const make = sizeOf(leaf) > MOST_FIELDS ? jsonField : numberFields;
      const part = make(leaf, this.prefix + (name || "observation"), partAt(observation, path));
      nodes.push(element("h3", {}, name && element("span", {}, name), quiet(describe(leaf))), ...part.nodes);
      this.fields.push(...part.fields);
      return part;
    });
    this.leaves.replaceChildren(...nodes);
  }

  /** Take over what was typed for the same agent and space, as when the version changes. */
  takeOver(earlier) {
    const key = (form) => JSON.stringify([form.agent, form.policy.spec.observation_space]);
    const same = earlier.find((form) => key(form) === key(this));
    same?.fields.forEach(({ input }, at) => {
      this.fields[at].input.value = input.value;
      this.fields[at].input.oninput?.();
    });
    if (same?.allowed.length === this.allowed.length && same.mask()) {
      this.allowed.forEach((box, at) => (box.checked = same.allowed[at].checked));
      this.node.querySelector("details").open = true;
    }
  }

  /** Mark each field that is wrong, and give their errors. */
  check() {
    const fields = [...(this.acts.checked ? this.fields : []), ...(this.rewardRow.hidden ? [] : [this.reward])];
    return fields.map(({ read }) => read()).filter((value) => value instanceof FieldError);
  }

  observation() {
    return mapLeaves(this.policy.spec.observation_space, (_, path) => partAt(this.parts, path).read());
  }

  mask() {
    return this.allowed.every((box) => box.checked) ? undefined : this.allowed.map((box) => Number(box.checked));
  }

  maskChoice() {
    const space = this.policy.spec.action_space;
    const counts = this.policy.takesMask ? (space.nvec ?? [space.n]) : [];
    this.allowed = [];
    if (!counts.length || counts.reduce((sum, count) => sum + count) > MOST_MASKED) return null;
    const rows = counts.map((count, at) => {
      const index = indexText(space, at);
      const boxes = Array.from({ length: count }, (_, action) => {
        const ariaLabel = `${this.prefix}Allow action${index} ${action}`;
        this.allowed.push(element("input", { type: "checkbox", checked: true, ariaLabel }));
        return element("label", {}, this.allowed.at(-1), action);
      });
      return element("p", { className: "mask" }, index && quiet(index), ...boxes);
    });
    return element("details", {}, element("summary", {}, "Action mask"), ...rows);
  }
}

function describe(leaf) {
  if (leaf.type === "Discrete") return `Discrete, ${boundsOf(leaf).join(" to ")}`;
  return [leaf.type, shapeOf(leaf).join(" × "), leaf.dtype].filter(Boolean).join(", ");
}

/** Throw for a number that the leaf can't hold. One outside a Box is answered, so it only gets a note. */
function checkNumber(leaf, at, number) {
  const [low, high] = boundsOf(leaf, at);
  if (!isFloat(leaf) && !Number.isSafeInteger(number)) throw new Error("needs a whole number of up to 15 digits.");
  if (leaf.dtype !== "float64" && !Number.isFinite(Math.fround(number))) throw new Error("is too large.");
  if (Math.fround(number) >= Math.fround(low) && Math.fround(number) <= Math.fround(high)) return null;
  if (leaf.type !== "Box") throw new Error(`must be from ${low} to ${high}.`);
  return `${number} is outside the space, which goes from ${short(low)} to ${short(high)}.`;
}

function numberFields(leaf, name, value) {
  const fields = flat(value).map((number, at) =>
    numberField(name + indexText(leaf, at), number, (typed) => checkNumber(leaf, at, typed)),
  );
  const nodes = fields.flatMap(({ input, message }, at) => {
    const label = element("span", { className: "label" }, indexText(leaf, at));
    return [element("div", { className: "row" }, label, slider(input, leaf, at), input), message];
  });
  const numbers = () => fields.map(({ read }) => read());
  return { nodes, fields, read: () => reshape(numbers(), shapeOf(leaf)) };
}

/** The number beside it takes any value, and does the same for the keyboard and for screen readers. */
function slider(input, leaf, at) {
  const [low, high] = boundsOf(leaf, at);
  const min = isBounded([low, 0]) ? low : (isBounded([0, high]) ? high : REACH) - 2 * REACH;
  const max = isBounded([0, high]) ? high : min + 2 * REACH;
  const [step, value] = [isFloat(leaf) ? "any" : 1, input.value];
  const range = element("input", { type: "range", min, max, step, value, tabIndex: -1, ariaHidden: true });
  range.oninput = () => (input.value = short(range.valueAsNumber));
  input.oninput = () => {
    try {
      range.value = parseNumber(input.value);
    } catch {
      // The field says what is wrong.
    }
  };
  return scale(range, low, high);
}

function jsonField(leaf, name, value) {
  const text = JSON.stringify(value, (_, item) => short(item));
  const input = element("textarea", { value: text, rows: 6, spellcheck: false, ariaLabel: name });
  const layout = layoutOf(leaf);
  const canvas = layout && element("canvas", { role: "img", ariaLabel: `${name} as a picture` });
  const json = field(input, (typed) => {
    const parsed = parseArray(typed, shapeOf(leaf));
    if (canvas) draw(canvas, layout, parsed);
    return [parsed, flat(parsed).reduce((note, number, at) => checkNumber(leaf, at, number) ?? note, null)];
  });
  const picture = layout ? [canvas, ...pictureChoice(leaf, name, input)] : [];
  return { nodes: [...picture, input, json.message], fields: [json], read: json.read };
}

function parseArray(text, shape) {
  const fits = (part, [size, ...rest]) =>
    size === undefined
      ? typeof part === "number"
      : Array.isArray(part) && part.length === size && part.every((item) => fits(item, rest));
  let parsed;
  try {
    parsed = JSON.parse(text.replaceAll("−", "-"), (_, item) => (typeof item === "boolean" ? Number(item) : item));
  } catch (error) {
    throw new Error(`is no JSON: ${error.message}`);
  }
  if (!fits(parsed, shape)) throw new Error(`needs lists of numbers in the shape ${shape.join(" × ")}.`);
  return parsed;
}

function pictureChoice(leaf, name, target) {
  const chooser = element("input", { type: "file", accept: "image/*", ariaLabel: `Upload a picture for ${name}` });
  const message = element("p", { className: "message", hidden: true });
  chooser.onchange = async () => {
    if (!chooser.files.length) return;
    try {
      const [observation, note] = await readPicture(chooser.files[0], leaf);
      Object.assign(message, { textContent: note, hidden: false, role: "note" });
      target.value = JSON.stringify(observation);
      target.dispatchEvent(new Event("input", { bubbles: true }));
    } catch {
      Object.assign(message, { textContent: "This file is no picture that the browser reads.", hidden: false, role: "alert" });
    }
  };
  return [chooser, message];
}
