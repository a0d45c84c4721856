// Trying one policy: its form, its episode and the latest answer.

import { act, curlCommand, get } from "./api.js";
import { decisionNodes } from "./decision.js";
import { byId, quiet } from "./dom.js";
import { buildForm, readNumber } from "./form.js";

export class Trial {
  /** `target` has the model, the version and the policy. `names` has those that a request needs. */
  constructor(target, names, policy) {
    Object.assign(this, { target, names, policy, turn: 0 });
    byId("act").textContent = policy.stateful ? "Step" : "Act";
    byId("reset").hidden = !policy.stateful;
    byId("explore-choice").hidden = !("explore" in policy.spec.graphs);
    byId("explore").checked = false;
    byId("form").onsubmit = (event) => {
      event.preventDefault();
      this.ask();
    };
    byId("form").oninput = () => this.changed();
    byId("reset").onclick = () => this.reset();
    byId("random").onclick = () => this.randomize();
    this.fill(policy.observation);
    this.reset();
  }

  /** Replies that are still on their way will be dropped. */
  leave() {
    this.turn += 1;
    this.left = true;
  }

  fill(observation) {
    this.readObservation = buildForm(byId("fields"), this.policy.spec.observation_space, observation);
  }

  async randomize() {
    try {
      const { observation } = await get("page/policy", this.target);
      if (this.left) return;
      this.fill(observation);
      this.changed();
    } catch (error) {
      this.show(error);
    }
  }

  reset() {
    this.turn += 1;
    this.moveTo(null, 0);
    this.show();
    if (!this.policy.stateful) return this.ask();
    byId("decision").append(quiet("This policy remembers earlier steps. Press Step to begin an episode."));
    this.changed();
  }

  moveTo(state, steps) {
    Object.assign(this, { state, steps });
    byId("step").textContent = this.policy.stateful && steps ? `Step ${steps}` : "";
    byId("reward-choice").hidden = !(this.policy.usesReward && steps);
  }

  /** A step moves the episode on, so only a policy with no memory follows the form at once. */
  changed() {
    if (!this.policy.stateful) return this.ask();
    try {
      if (!this.steps) this.request();
    } catch {
      // Step will say what is wrong.
    }
  }

  request() {
    const body = { ...this.names, observation: this.readObservation() };
    if (this.policy.stateful) body.state = this.state;
    if (this.policy.usesReward && this.steps) body.reward = readNumber(byId("reward"), "The last reward");
    if (byId("explore").checked) body.explore = true;
    body.include = ["dist_inputs", "value", "logp"];
    byId("curl").textContent = curlCommand(body, this.policy.needsKey);
    return body;
  }

  async ask() {
    const turn = ++this.turn;
    try {
      const reply = await act(this.request());
      if (turn !== this.turn) return;
      this.moveTo(reply.state, this.steps + 1);
      this.show(null, decisionNodes(this.policy, reply));
    } catch (error) {
      if (turn === this.turn) this.show(error);
    }
  }

  show(error = null, nodes = []) {
    Object.assign(byId("error"), { hidden: !error, textContent: error?.message ?? "" });
    byId("decision").replaceChildren(...nodes);
  }
}
