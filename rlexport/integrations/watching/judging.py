"""Evaluating an artifact's policies, and picking the one number that decides."""

import dataclasses
from typing import Any

import msgspec

from rlexport.exporter.reading.locate import RETURNS, full_name
from rlexport.formats.artifact import Artifact, read_spec
from rlexport.formats.errors import Error, brief, listing
from rlexport.integrations.evaluation.arenas import open_arena
from rlexport.integrations.evaluation.evaluate import run
from rlexport.integrations.evaluation.fitting import misfits, read_pair
from rlexport.integrations.evaluation.options import Options
from rlexport.integrations.evaluation.results import Evaluation
from rlexport.integrations.portable.games import SOLO
from rlexport.integrations.watching.ledger import Ledger
from rlexport.integrations.watching.plan import Plan, digest

# Named figures by policy. Those of all of a multi-agent environment's agents together are under TEAM.
Figures = dict[str, dict[str, float]]
TEAM = ""
_POLICY_RETURNS = (
    "env_runners/module_episode_returns_mean",
    "env_runners/policy_reward_mean",
    "policy_reward_mean",
)


class Judge:
    def __init__(self, plan: Plan, ledger: Ledger) -> None:
        """Makes the environment once, so that a wrong name is told before any checkpoint exists."""
        self._plan, self._ledger, self._key = plan, ledger, plan.evaluation_key()
        self._sketch: dict[str, Any] = {}
        if options := plan.evaluation:
            with open_arena(options) as arena:
                self._sketch = arena.sketch(bool(options.agents))
        own_metric = plan.metric in (None, "return", "length") or str(plan.metric).startswith("info/")
        self.asks_tune = not (options and own_metric)

    def spaces(self) -> dict[str, Any] | None:
        """The environment's, as `convert` takes them."""
        pair = read_pair(self._sketch["spaces"].get(SOLO)) if self._sketch else None
        return dict(zip(("observation", "action"), msgspec.to_builtins(pair), strict=True)) if pair else None

    def figures(self, artifact: Artifact) -> Figures:
        """Population Based Training copies checkpoints, so they are remembered by the artifact's id."""
        if not (options := self._plan.evaluation):
            return {}
        key = digest(artifact.id, self._key)
        known: Figures | None = self._ledger.get("evaluation", key)
        if known is None:
            known = self._evaluate(artifact, options)
            self._ledger.put("evaluation", key, known)
        return known

    def score(self, figures: Figures, tune: dict[str, float]) -> tuple[str, float]:
        """The deciding metric's name and value."""
        if self.asks_tune:
            name = self._tune_name(tune)
            return name, tune[name]
        policy, name = self._plan.policy, self._plan.metric or "return"
        if policy is None:
            policy = TEAM if TEAM in figures or len(figures) > 1 else next(iter(figures))
        if policy not in figures:
            choices = listing(filter(None, figures))
            raise Error("bad-argument", f"--policy must say whose {name} decides: one of {choices}.")
        if name not in figures[policy]:
            raise Error(
                "not-found", f"There is no metric {brief(name)}, only {listing(figures[policy], 20)}."
            )
        return name, figures[policy][name]

    def _tune_name(self, tune: dict[str, float]) -> str:
        metric, policy = self._plan.metric, self._plan.policy
        if metric not in (None, "return"):
            return full_name(str(metric), set(tune))
        names = [f"{prefix}/{policy}" for prefix in _POLICY_RETURNS] if policy else RETURNS
        if name := next(filter(tune.__contains__, names), None):
            return name
        raise Error(
            "not-found", f"Tune's result has no finite {listing(names)}. Choose a --metric, or give an --env."
        )

    def _evaluate(self, artifact: Artifact, options: Options) -> Figures:
        if self._sketch["teams"]:
            result = run(artifact, options)
            return {TEAM: _named(result), **{name: _named(part) for name, part in result.policies.items()}}
        policies, spaces = read_spec(artifact.path).policies, read_pair(self._sketch["spaces"][SOLO])
        fitting = [
            name
            for name, item in policies.items()
            if item.env_wrappers or not (spaces and misfits(spaces, item))
        ]
        # Where none fits, evaluating says why.
        return {
            name: _named(run(artifact, dataclasses.replace(options, policy=name)))
            for name in fitting or policies
        }


def _named(result: Evaluation) -> dict[str, float]:
    figures = {"return": result.mean_return, "length": result.mean_length}
    if result.ci95:
        figures["return/ci95_low"], figures["return/ci95_high"] = result.ci95
    for field, values in result.info.items():
        figures[f"info/{field}"], figures[f"info/{field}/last"] = values["mean"], values["last"]
    return figures
