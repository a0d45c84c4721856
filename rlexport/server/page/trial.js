// Trying one policy, or all of them in a multi-agent step: the forms, the episode and the latest answer.

import { NoAnswer, act, curlCommand, get } from "./api.js";
import { decisionNodes } from "./decision.js";
import { byId, element, quiet } from "./dom.js";
import { FieldError } from "./fields.js";

export class Trial {
  /** `target` has the model and the artifact's id, so that no other artifact ever answers. */
  constructor(target, forms) {
    Object.assign(this, { target, forms, isMultiAgent: forms[0].agent !== null, turn: 0 });
    this.stateful = forms.some(({ policy }) => policy.stateful);
    byId("fields").replaceChildren(...forms.map(({ node }) => node));
    byId("act").textContent = this.stateful ? "Step" : "Act";
    byId("reset").hidden = !this.stateful;
    byId("explore-choice").hidden = !forms.every(({ policy }) => "explore" in policy.spec.graphs);
    byId("explore").checked = false;
    byId("form").onsubmit = (event) => {
      event.preventDefault();
      this.press();
    };
    byId("form").oninput = () => this.changed();
    byId("reset").onclick = () => this.reset();
    byId("random").onclick = () => this.randomize();
    this.reset();
  }

  /** Replies that are still on their way will be dropped. */
  leave() {
    this.turn += 1;
    this.left = true;
  }

  async randomize() {
    try {
      for (const form of this.forms) {
        const { observation } = await get("page/policy", { ...this.target, policy: form.policy.name });
        if (this.left) return;
        form.fill(observation);
      }
      this.changed();
    } catch (error) {
      this.show(error);
    }
  }

  reset() {
    this.turn += 1;
    this.waiting = []; // The presses of Step that have no answer yet.
    this.moveTo(null, 0);
    this.show();
    if (this.stateful) byId("decision").append(quiet("This policy remembers earlier steps. Press Step to begin an episode."));
    this.changed();
  }

  moveTo(state, steps) {
    Object.assign(this, { state, steps });
    const waiting = this.waiting.length ? `, ${this.waiting.length} waiting` : "";
    byId("step").textContent = this.stateful && (steps || waiting) ? `Step ${steps}${waiting}` : "";
    for (const form of this.forms) form.rewardRow.hidden = !(form.policy.usesReward && (steps || waiting));
  }

  /** A step moves the episode on, so only a policy with no memory follows the form at once. */
  changed() {
    if (!this.stateful) return this.ask();
    try {
      const step = this.read();
      if (!this.steps) this.request(step);
    } catch {
      // The field says what is wrong.
    }
  }

  async press() {
    const error = await (this.stateful ? this.step() : this.ask());
    if (error) (error.input?.parentElement ?? byId("error")).scrollIntoView({ block: "center" });
    error?.input?.focus({ preventScroll: true });
  }

  /** What the forms hold now, as the fields of a request. */
  read() {
    const [error] = this.forms.flatMap((form) => form.check());
    if (error) throw error;
    const acting = this.forms.filter((form) => form.acts.checked);
    const rewardOf = (form) => (form.rewardRow.hidden ? undefined : form.reward.read());
    // With a seed, the command gives the same sample again.
    const exploring = byId("explore").checked && { explore: true, seed: Math.floor(Math.random() * 1e9) };
    if (!this.isMultiAgent) {
      const [form] = acting;
      const policy = form.policy.names.length > 1 ? form.policy.name : undefined;
      return { policy, observation: form.observation(), reward: rewardOf(form), action_mask: form.mask(), ...exploring };
    }
    const byAgent = (forms, valueOf) => {
      const entries = forms.map((form) => [form.agent, valueOf(form)]).filter(([, value]) => value !== undefined);
      return entries.length ? Object.fromEntries(entries) : undefined;
    };
    return {
      policy: byAgent(acting, (form) => form.policy.name),
      observations: byAgent(acting, (form) => form.observation()) ?? {},
      rewards: byAgent(this.forms, rewardOf),
      action_masks: byAgent(acting, (form) => form.mask()),
      ...exploring,
    };
  }

  request(step) {
    const body = { ...this.target, ...step, include: ["dist_inputs", "value", "logp"] };
    if (this.stateful) body[this.isMultiAgent ? "states" : "state"] = this.state;
    byId("curl").textContent = curlCommand(body, this.forms[0].policy.needsKey);
    return body;
  }

  /** For a policy with no memory. Only the latest answer counts. Gives any error. */
  async ask() {
    const turn = ++this.turn;
    try {
      const reply = await act(this.request(this.read()));
      if (turn === this.turn) this.show(null, this.nodesOf(reply));
    } catch (error) {
      if (turn === this.turn) return this.show(error);
    }
  }

  /** Each press is a step, taken after those before it. Gives any error. */
  async step() {
    const [turn, waiting] = [this.turn, this.waiting];
    try {
      if (waiting.push(this.read()) > 1) return this.moveTo(this.state, this.steps);
    } catch (error) {
      return this.show(error);
    }
    try {
      while (waiting.length) {
        this.moveTo(this.state, this.steps);
        const reply = await act(this.request(waiting[0]));
        if (turn !== this.turn) return;
        waiting.shift();
        this.moveTo(reply.state ?? reply.states, this.steps + 1);
        this.show(null, this.nodesOf(reply));
      }
    } catch (error) {
      if (turn !== this.turn) return;
      const count = waiting.splice(0).length;
      this.moveTo(this.state, this.steps);
      return this.show(new Error(`${error.message} ${count > 1 ? `${count} steps were` : "The step was"} not taken.`));
    }
  }

  nodesOf(reply) {
    if (!this.isMultiAgent) return decisionNodes(this.forms[0].policy, reply);
    return this.forms
      .filter(({ agent }) => Object.hasOwn(reply.actions, agent))
      .map(({ agent, policy }) => {
        const [action, dist_inputs, value, logp] = ["actions", "dist_inputs", "values", "logps"].map((key) => reply[key][agent]);
        const nodes = decisionNodes(policy, { action, dist_inputs, value, logp });
        return element("div", { className: "agent" }, element("h2", {}, agent), ...nodes);
      });
  }

  show(error = null, nodes = []) {
    const isAtField = error instanceof FieldError;
    Object.assign(byId("error"), { hidden: !error || isAtField, textContent: isAtField ? "" : (error?.message ?? "") });
    byId("decision").replaceChildren(...nodes);
    if (!this.isMultiAgent) byId("decision").querySelector(".action")?.setAttribute("id", "action");
    this.isUnanswered = error instanceof NoAnswer;
    return error;
  }
}
