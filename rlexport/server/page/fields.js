// The inputs for numbers. What is typed is taken as it was meant, or the field says why not.

import { element, short } from "./dom.js";

const NUMBER = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
const MAYBE_THOUSANDS = /^[+-]?[1-9]\d{0,2},\d{3}$/;

/** It has been shown at its field. */
export class FieldError extends Error {
  constructor(message, input) {
    super(message);
    this.input = input;
  }
}

/** An input with a place for its message. `parse` gives [value, any note] for the text, or throws. */
export function field(input, parse) {
  const message = element("p", { className: "message", hidden: true });
  function say(text, isError) {
    Object.assign(message, { textContent: text ?? "", hidden: !text, role: isError ? "alert" : "note" });
    input.ariaInvalid = String(isError);
  }
  function read() {
    try {
      const [value, note] = parse(input.value);
      say(note, false);
      return value;
    } catch (error) {
      say(`${input.ariaLabel} ${error.message}`, true);
      return new FieldError(message.textContent, input);
    }
  }
  return { input, message, read };
}

/** `check` takes the number, and gives any note or throws. A browser's own number input drops what it can't read. */
export function numberField(name, value, check = () => {}) {
  const properties = { value: short(value), ariaLabel: name, autocomplete: "off", spellcheck: false };
  return field(element("input", { type: "text", ...properties }), (text) => {
    const number = parseNumber(text);
    return [number, check(number)];
  });
}

export function parseNumber(typed) {
  const text = typed.trim().replaceAll(/[−–‐‑]/g, "-");
  if (MAYBE_THOUSANDS.test(text)) throw new Error(`may mean ${text.replace(",", ".")} or ${text.replace(",", "")}. Type one.`);
  const number = NUMBER.test(text) ? Number(text.replace(",", ".")) : NaN;
  if (!Number.isFinite(number)) throw new Error("needs a number, such as -0.03.");
  return number;
}
