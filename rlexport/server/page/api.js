// Calling the server. A browser that was given the API key sends it along by itself.

import { spacedJson } from "./dom.js";

// Relative to the page, so that it works under a proxy's prefix, and without any password in its address.
const address = (path) => new URL(path, location.origin + location.pathname);

// A longer body goes through standard input, since systems limit an argument's length.
const LONGEST_ARGUMENT = 30_000;

// Loading a version for a request may take this long.
const PATIENCE_MS = 35_000;

export class NoAnswer extends Error {}

async function call(url, options, patience = PATIENCE_MS) {
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(patience) }).catch(() => {
    throw new NoAnswer("The server does not answer.");
  });
  const reply = await response.json().catch(() => null);
  if (!response.ok || !reply) throw new Error(reply?.error ?? `The server answered with status ${response.status}.`);
  return reply;
}

export const get = (path, query, patience) =>
  call(Object.assign(address(path), { search: new URLSearchParams(query) }), {}, patience);

export const act = (body) =>
  call(address("act"), { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export function curlCommand(body, needsKey) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  // Escaped, a name can't hide part of the command or send a control character to the terminal.
  const json = spacedJson(body).replaceAll(
    /[^ -~]/g,
    (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
  const key = needsKey ? ' -H "Authorization: Bearer $RLEXPORT_API_KEY"' : "";
  const data = json.length > LONGEST_ARGUMENT ? `@- <<'JSON'\n${json}\nJSON` : quote(json);
  return `curl ${quote(address("act").href)} -H 'Content-Type: application/json'${key} \\\n  -d ${data}`;
}
