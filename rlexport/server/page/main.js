// The list of models, and choosing what to try. The address holds the choice.

import { NoAnswer, get } from "./api.js";
import { byId, element, quiet } from "./dom.js";
import { AgentForm } from "./form.js";
import { Trial } from "./trial.js";

const REFRESH_MS = 3000;
const LIST_PATIENCE_MS = 4000;
const MOST_AGENTS = 8; // For each policy.
const ALL_AGENTS = "*"; // The other values in the list of policies begin with "=".
let models = [];
let chosen = null; // The model's name, the version's label and artifact, and the value in the list of policies.
let trial = null;

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

const isLabelled = ({ version, artifact }) => version !== artifact;
const labelOf = (version) => (isLabelled(version) ? `version ${version.version}` : version.artifact.slice(0, 8));
const isSame = (one, other) => one.version === other.version && one.artifact === other.artifact;

/** What now lies where this version did. `--overwrite` puts another artifact there. */
const inPlaceOf = (model, version) =>
  isLabelled(version) ? model.versions.find((item) => item.version === version.version) : model.versions[0];

function standingOf(model, version) {
  const share = inPlaceOf(model, version) === version && model.shares[version.version];
  if (share) return share < 1 ? `${Math.round(share * 1000) / 10}%` : model.pinned ? "pinned" : "serving";
  return inPlaceOf(model, version) !== version ? "replaced" : version.loaded ? "loaded" : "on disk";
}

function listModels() {
  const [nav, focused] = [byId("models"), document.activeElement?.name];
  const button = (model, version) => {
    const properties = {
      name: JSON.stringify([model.name, version.version, version.artifact]),
      ariaCurrent: String(chosen?.model === model.name && isSame(chosen, version)),
      onclick: async () => {
        await choose(model, version, chosen?.model === model.name ? chosen.policy : undefined);
        byId("title").scrollIntoView({ block: "nearest" });
      },
    };
    return element("button", properties, element("span", {}, labelOf(version)), quiet(standingOf(model, version)));
  };
  const number = (version) => (isLabelled(version) ? version.version.replace(/^v/i, "") : "");
  const newestFirst = (a, b) => number(b).localeCompare(number(a), "en", { numeric: true });
  nav.replaceChildren(
    ...models.flatMap((model) => [
      element("h3", {}, model.name),
      ...[...model.versions].sort(newestFirst).map((version) => button(model, version)),
    ]),
  );
  [...nav.children].find((node) => focused && node.name === focused)?.focus({ preventScroll: true });
}

async function choose(model, version, wanted) {
  const follows = inPlaceOf(model, version) === version;
  const choice = (chosen = { ...version, model: model.name, policy: wanted, follows });
  const [earlier, focused] = [trial?.target.model === model.name ? trial.forms : [], document.activeElement];
  trial?.leave();
  byId("policy").inert = true;
  listModels();
  try {
    const target = { model: model.name, version: version.artifact };
    const forms = await formsFor(target, wanted);
    if (choice !== chosen) return;
    for (const form of forms) form.takeOver(earlier);
    chosen.policy = forms[0].agent === null ? `=${forms[0].policy.name}` : ALL_AGENTS;
    notify("");
    describe(model, version, forms);
    trial = new Trial(target, forms);
    Object.assign(byId("policy"), { hidden: false, inert: false });
    if (byId("policy").contains(focused)) focused.focus({ preventScroll: true });
    const which = chosen.policy === ALL_AGENTS ? { agents: "all" } : { policy: forms[0].policy.name };
    history.replaceState(null, "", `${location.href.split("#")[0]}#${new URLSearchParams({ model: model.name, version: version.version, ...which })}`);
  } catch (error) {
    if (choice !== chosen) return;
    chosen.isUnanswered = error instanceof NoAnswer;
    byId("policy").hidden = true;
    notify(error.message);
  }
}

/** Where the version lacks the wanted policy, its first. */
async function formsFor(target, wanted) {
  const first = await get("page/policy", target);
  const load = (name) => (name === first.name ? first : get("page/policy", { ...target, policy: name }));
  if (wanted !== ALL_AGENTS) {
    return [new AgentForm(null, await load(first.names.find((name) => `=${name}` === wanted) ?? first.name))];
  }
  const policies = await Promise.all(first.names.map(load));
  const paired = new Set(policies.flatMap((policy) => policy.spec.agents ?? []));
  return policies.flatMap((policy) => {
    const agents = policy.spec.agents?.length ? policy.spec.agents : [policy.name].filter((name) => !paired.has(name));
    return agents.slice(0, MOST_AGENTS).map((agent) => new AgentForm(agent, policy));
  });
}

function describe(model, version, forms) {
  const { policy } = forms[0];
  document.title = `${model.name} · rlexport`;
  byId("title").textContent = model.name;
  const names = [policy.algorithm, labelOf(version), isLabelled(version) && version.artifact.slice(0, 8), policy.runsOn];
  byId("subtitle").textContent = names.filter(Boolean).join(" · ");
  byId("policy-choice").hidden = policy.names.length < 2 && chosen.policy !== ALL_AGENTS;
  const options = [...policy.names.map((name) => new Option(name, `=${name}`)), new Option("All agents", ALL_AGENTS)];
  byId("policies").replaceChildren(...options);
  byId("policies").value = chosen.policy;
  byId("policies").onchange = (event) => choose(model, version, event.target.value);
  const facts = [...new Map(forms.flatMap((form) => form.policy.facts).map((fact) => [String(fact), fact])).values()];
  const isWarning = ([label]) => label === "assumption" || label === "deviation";
  byId("warnings").replaceChildren(
    ...facts
      .filter(isWarning)
      .map(([label, text]) => element("p", { className: "notice" }, element("strong", {}, `${label}: `), text)),
  );
  byId("facts").replaceChildren(
    ...facts
      .filter((fact) => !isWarning(fact))
      .flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]),
  );
}

async function chooseFromAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const model = models.find(({ name }) => name === asked.get("model"));
  const version = model?.versions.find((item) => [item.version, item.artifact].includes(asked.get("version")));
  const policy = asked.has("agents") ? ALL_AGENTS : asked.has("policy") ? `=${asked.get("policy")}` : undefined;
  await choose(model ?? models[0], version ?? (model ?? models[0]).versions[0], policy);
  const isMissing = (asked.has("model") && !model) || (asked.has("version") && !version) || (policy && policy !== chosen.policy);
  if (isMissing && !byId("policy").hidden) notify((chosen.note = "What the address named is not served, so this is the default."));
}

/** Move on where the chosen artifact was replaced or has gone, but not in the middle of an episode. */
async function keepUp() {
  const model = models.find(({ name }) => name === chosen.model);
  if (!model) return notify(`The model ${chosen.model} is no longer served.`);
  const own = model.versions.find((version) => isSame(version, chosen));
  const next = (chosen.follows || !own ? inPlaceOf(model, chosen) : own) ?? model.versions[0];
  if (chosen.isUnanswered || (next !== own && !(trial?.stateful && trial.steps))) return choose(model, next, chosen.policy);
  if (byId("policy").hidden) return;
  notify(next === own ? (chosen.note ?? "") : "This artifact was replaced. Reset the episode to go on with the new one.");
  if (trial.isUnanswered) trial.changed();
}

async function follow() {
  try {
    const found = document.hidden && chosen ? models : (await get("models", {}, LIST_PATIENCE_MS)).models;
    if (JSON.stringify(found) !== JSON.stringify(models)) {
      models = found;
      listModels();
    }
    if (!models.length) notify("No model is loaded yet. One will appear here when the server finds it.");
    else await (chosen ? keepUp() : chooseFromAddress());
  } catch (error) {
    notify(error.message);
  }
  setTimeout(follow, REFRESH_MS);
}

addEventListener("hashchange", () => models.length && chooseFromAddress());
byId("copy").onclick = () => {
  getSelection().selectAllChildren(byId("curl")); // Plain HTTP beyond this machine has no clipboard.
  navigator.clipboard?.writeText(byId("curl").textContent).catch(() => {});
};
follow();
