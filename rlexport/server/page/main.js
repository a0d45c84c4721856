// The list of models, and choosing what to try.

import { get } from "./api.js";
import { byId, element, quiet } from "./dom.js";
import { Trial } from "./trial.js";

const REFRESH_MS = 3000;
let models = [];
let chosen = null; // The model's name and the version's label.
let trial = null;

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

function listModels() {
  const button = (model, version, at) => {
    const isChosen = chosen?.model === model.name && chosen.version === version.version;
    const standing = at === 0 ? (model.pinned ? "pinned" : "serving") : version.loaded ? "loaded" : "on disk";
    const properties = { ariaCurrent: String(isChosen), onclick: () => choose(model, version) };
    return element("button", properties, element("span", {}, labelOf(version)), quiet(standing));
  };
  byId("models").replaceChildren(
    ...models.flatMap((model) => [
      element("h3", {}, model.name),
      ...model.versions.map((version, at) => button(model, version, at)),
    ]),
  );
}

const labelOf = ({ version, artifact }) => (version === artifact ? artifact.slice(0, 8) : `version ${version}`);

async function choose(model, version, policyName) {
  const choice = (chosen = { model: model.name, version: version.version });
  trial?.leave();
  byId("policy").inert = true;
  listModels();
  try {
    const policy = await get("page/policy", policyName === undefined ? choice : { ...choice, policy: policyName });
    if (choice !== chosen) return;
    notify("");
    describe(model, version, policy);
    // The version is always named, so that the page never shows another's answer after an update.
    const names = { ...(models.length > 1 && { model: model.name }), version: version.version };
    if (policy.names.length > 1) names.policy = policy.name;
    trial = new Trial({ ...choice, policy: policy.name }, names, policy);
    Object.assign(byId("policy"), { hidden: false, inert: false });
  } catch (error) {
    if (choice !== chosen) return;
    byId("policy").hidden = true;
    notify(error.message);
  }
}

function describe(model, version, policy) {
  document.title = `${model.name} · rlexport`;
  byId("title").textContent = model.name;
  byId("subtitle").textContent = [policy.algorithm, labelOf(version), policy.runsOn].join(" · ");
  byId("policy-choice").hidden = policy.names.length < 2;
  byId("policies").replaceChildren(...policy.names.map((name) => new Option(name, name, false, name === policy.name)));
  byId("policies").onchange = (event) => choose(model, version, event.target.value);
  const isWarning = ([label]) => label === "assumption" || label === "deviation";
  byId("warnings").replaceChildren(
    ...policy.facts
      .filter(isWarning)
      .map(([label, text]) => element("p", { className: "notice" }, element("strong", {}, `${label}: `), text)),
  );
  byId("facts").replaceChildren(
    ...policy.facts
      .filter((fact) => !isWarning(fact))
      .flatMap(([label, text]) => [element("dt", {}, label), element("dd", {}, text)]),
  );
}

async function follow() {
  try {
    const found = document.hidden && chosen ? models : (await get("models")).models;
    if (JSON.stringify(found) !== JSON.stringify(models)) {
      models = found;
      listModels();
    }
    if (!models.length) notify("No model is loaded yet. One will appear here when the server finds it.");
    else if (!chosen) await choose(models[0], models[0].versions[0]);
    else if (!byId("policy").hidden) notify("");
  } catch (error) {
    notify(error.message);
  }
  setTimeout(follow, REFRESH_MS);
}

byId("copy").onclick = () => {
  getSelection().selectAllChildren(byId("curl")); // Plain HTTP beyond this machine has no clipboard.
  navigator.clipboard?.writeText(byId("curl").textContent).catch(() => {});
};
follow();
