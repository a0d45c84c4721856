"""Evaluating an artifact's policies, and picking the one number that decides."""

import dataclasses
from typing import Any

import msgspec

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.rllib.tune.locate import RETURNS, full_name
from rlexport.formats.artifact import Artifact, read_spec
from rlexport.isolation.guest.envs.adapters import SINGLE_AGENT
from rlexport.storage.stores import place_of
from rlexport.workflows.evaluation.evaluate import run
from rlexport.workflows.evaluation.options import EvaluationOptions
from rlexport.workflows.evaluation.policy_mapping import policy_mismatches, read_pair
from rlexport.workflows.evaluation.results import Evaluation
from rlexport.workflows.evaluation.rollout import open_vector_env
from rlexport.workflows.watch.options import WatchOptions, digest
from rlexport.workflows.watch.state_store import StateStore

# Named metrics by policy. Those of all of a multi-agent environment's agents together are under ALL_AGENTS.
Metrics = dict[str, dict[str, float]]
ALL_AGENTS = ""
_POLICY_RETURNS = (
    "env_runners/module_episode_returns_mean",
    "env_runners/policy_reward_mean",
    "policy_reward_mean",
)


class Evaluator:
    def __init__(self, options: WatchOptions, store: StateStore) -> None:
        """Make the environment once, so that a wrong name is told before any checkpoint exists."""
        self._options, self._store, self._key = options, store, options.evaluation_key()
        self._env_spec: dict[str, Any] = {}
        self._plays = options.evaluation.env is not None
        if self._plays:
            with open_vector_env(options.evaluation) as vector_env:
                self._env_spec = vector_env.env_spec(bool(options.evaluation.agents))
        own_metric = options.metric in (None, "return", "length") or str(options.metric).startswith("info/")
        self.asks_tune = not (self._plays and own_metric)

    def spaces(self) -> dict[str, Any] | None:
        """Return the environment's spaces, as `convert` takes them."""
        pair = read_pair(self._env_spec["spaces"].get(SINGLE_AGENT)) if self._env_spec else None
        return dict(zip(("observation", "action"), msgspec.to_builtins(pair), strict=True)) if pair else None

    def metrics(self, artifact: Artifact) -> Metrics:
        """Evaluate an artifact's policies.

        Population Based Training copies checkpoints, so the result is remembered by the artifact's id.
        """
        if not self._plays:
            return {}
        key = digest(artifact.id, self._key)
        known: Metrics | None = self._store.get("evaluation", key)
        if known is None:
            known = self._evaluate(artifact, self._options.evaluation)
            self._store.put("evaluation", key, known)
        return known

    def score(self, metrics: Metrics, tune: dict[str, float]) -> tuple[str, float]:
        """Return the deciding metric's name and value."""
        if self.asks_tune:
            name = self._tune_name(tune)
            return name, tune[name]
        policy, name = self._options.policy, self._options.metric or "return"
        if policy is None:
            policy = ALL_AGENTS if ALL_AGENTS in metrics or len(metrics) > 1 else next(iter(metrics))
        if policy not in metrics:
            choices = listing(filter(None, metrics))
            raise Error("bad-argument", f"--policy must say whose {name} decides: one of {choices}.")
        if name not in metrics[policy]:
            raise Error(
                "not-found", f"There is no metric {brief(name)}, only {listing(metrics[policy], 20)}."
            )
        return name, metrics[policy][name]

    def _tune_name(self, tune: dict[str, float]) -> str:
        metric, policy = self._options.metric, self._options.policy
        if metric not in (None, "return"):
            return full_name(str(metric), set(tune))
        names = [f"{prefix}/{policy}" for prefix in _POLICY_RETURNS] if policy else RETURNS
        if name := next(filter(tune.__contains__, names), None):
            return name
        raise Error(
            "not-found", f"Tune's result has no finite {listing(names)}. Choose a --metric, or give an --env."
        )

    def _evaluate(self, artifact: Artifact, options: EvaluationOptions) -> Metrics:
        if self._env_spec["multi_agent"]:
            result = run(artifact, options)
            return {
                ALL_AGENTS: _named(result),
                **{name: _named(part) for name, part in result.policies.items()},
            }
        policies, spaces = (
            read_spec(place_of(artifact, "Watching")).policies,
            read_pair(self._env_spec["spaces"][SINGLE_AGENT]),
        )
        fitting = [
            name
            for name, item in policies.items()
            if item.env_wrappers or item.folding or not (spaces and policy_mismatches(spaces, item))
        ]
        # Where none fits, evaluating says why.
        return {
            name: _named(run(artifact, dataclasses.replace(options, policy=name)))
            for name in fitting or policies
        }


def _named(result: Evaluation) -> dict[str, float]:
    metrics = {"return": result.mean_return, "length": result.mean_length}
    if result.ci95:
        metrics["return/ci95_low"], metrics["return/ci95_high"] = result.ci95
    for field, values in result.info.items():
        metrics[f"info/{field}"], metrics[f"info/{field}/last"] = values["mean"], values["last"]
    return metrics
