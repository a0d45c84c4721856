// Building elements. Text goes in as text nodes only, so a name from a checkpoint is never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const quiet = (text) => element("span", { className: "quiet" }, text);

/** A slider or a track between its bounds. */
export function scale(node, low, high) {
  const end = (bound) => (Math.abs(bound) > 1e38 ? (bound < 0 ? "-∞" : "∞") : Number(bound.toPrecision(3)));
  return element("div", { className: "scale" }, quiet(end(low)), node, quiet(end(high)));
}

/** Four digits. The server writes what JSON has no number for as "inf", "-inf" and "nan". */
export function short(value) {
  if (typeof value !== "number" || (Number.isInteger(value) && Math.abs(value) < 1e15)) return value;
  return Number(value.toPrecision(4));
}

export const toNumber = (value) => ({ inf: Infinity, "-inf": -Infinity })[value] ?? Number(value);

/** JSON on one line, with spaces at which it can wrap. */
export const spacedJson = (value, replacer) =>
  JSON.stringify(value, replacer, 1).replaceAll(/(,?)\n */g, (_, comma) => comma && ", ");
