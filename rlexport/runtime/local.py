"""`load`, and the policies and episodes that run in this process."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle, decode_tensors, read_bundle, read_spec
from rlexport.formats.spaces import Array
from rlexport.formats.spec import SPEC_FILE, WEIGHTS_FILE
from rlexport.runtime.agents import AgentPolicies, Agents, AgentsStep, by_agent, decode_agents, encode_agents
from rlexport.runtime.multi_agent import Masks, MultiAgentEpisode, MultiAgentPolicy, Observations, Rewards
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.policy import Decision, Episode, Policy
from rlexport.runtime.runner import Runner, StepResult, overflow_error, overflowed_rows
from rlexport.storage.paths import StrPath, as_url
from rlexport.types import Action, ActionMask, AgentId, Observation, PolicyChoice


@overload
def load(
    artifact: StrPath,
    *,
    policy: str | int | None = ...,
    multi_agent: Literal[False] = ...,
    engine: str = ...,
    device: str = ...,
    threads: int | None = ...,
    precision: str = ...,
    gpu_memory: str | None = ...,
) -> Policy: ...


@overload
def load(
    artifact: StrPath,
    *,
    policy: PolicyChoice = ...,
    multi_agent: Literal[True],
    engine: str = ...,
    device: str = ...,
    threads: int | None = ...,
    precision: str = ...,
    gpu_memory: str | None = ...,
) -> MultiAgentPolicy: ...


def load(
    artifact: StrPath,
    *,
    policy: PolicyChoice = None,
    multi_agent: bool = False,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
) -> Policy | MultiAgentPolicy:
    """Open an artifact's policy, after checking its files and replaying its probes.

    Args:
        artifact: An artifact's folder, a zip or tar archive of one, or an fsspec URL of either. Of a folder
            of versions, it takes the one that `serve` would.
        policy: A policy's or an agent's id. Needed only where there are several. With `multi_agent`, the policy
            of every agent, or a dict that gives some agents theirs. By default each has the one that trained with it.
        multi_agent: Open all the policies, for steps with an observation for each agent.
        engine: "auto", "onnxruntime", "torch", "tensorflow" or "c".
        device: "cpu", "cuda", "cuda:N" or "auto".
        threads: CPU threads for one batch. By default, the cores that this process may use.
        precision: "float32", on the CPU "int8", or with the torch engine "tf32", "float16" or "bfloat16".
        gpu_memory: A cap, such as "2GiB" or "25%".
    """
    if not isinstance(artifact, str | os.PathLike):
        raise Error("bad-argument", f"Expected an artifact's path or URL, but got {brief(artifact)}.")
    options = EngineOptions.gather(locals())
    if multi_agent:
        return LocalMultiAgentPolicy(fetch_bundles(artifact), options, policy)
    return LocalPolicy(fetch_bundle(artifact, policy), options)


def fetch_bundles(artifact: StrPath) -> dict[str, Bundle]:
    """Return every policy's files."""
    from rlexport.formats.fetching import fetched_artifact

    with fetched_artifact(artifact) as folder:
        spec = read_spec(folder)
        return {name: read_bundle(folder, name, spec) for name in spec.policies}


def fetch_bundle(artifact: StrPath, policy: Any) -> Bundle:
    # Spares the usual case the imports that fetching takes.
    if not as_url(artifact) and os.fspath(artifact) and os.path.isfile(os.path.join(artifact, SPEC_FILE)):
        return read_bundle(Path(artifact), policy)
    from rlexport.formats.fetching import fetched_artifact

    with fetched_artifact(artifact) as folder:
        return read_bundle(folder, policy)


class LocalPolicy(Policy):
    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        super().__init__(bundle.spec, bundle.policy_id)
        self._runner = Runner(bundle, options)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the files' bytes, so that no path and no framework object is needed."""
        return LocalPolicy, (self._runner.bundle, self._runner.options)

    @property
    def engine(self) -> str:
        return self._runner.engine.name

    @property
    def device(self) -> str:
        return self._runner.engine.device

    @property
    def weights(self) -> dict[str, Array]:
        return dict(sorted(decode_tensors(self._runner.bundle.weights, WEIGHTS_FILE).items()))

    def act(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Action:
        if explore is False and seed is None and action_mask is None and not self._stateful:
            return self._runner.act(obs)
        return self._runner.action(self._run_one(obs, explore, seed, False, action_mask), 0)

    def decide(
        self,
        obs: Observation,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_mask: ActionMask = None,
    ) -> Decision:
        return _decision(self._runner, self._run_one(obs, explore, seed, True, action_mask), 0)

    def act_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Action]:
        result = self._run_many(observations, explore, seed, False, action_masks)
        return self._runner.actions(result) if result else []

    def decide_batch(
        self,
        observations: Any,
        *,
        explore: bool = False,
        seed: int | None = None,
        action_masks: Sequence[ActionMask] | None = None,
    ) -> list[Decision]:
        result = self._run_many(observations, explore, seed, True, action_masks)
        return (
            [_decision(self._runner, result, row) for row in range(len(result.dist_inputs))] if result else []
        )

    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> Episode:
        self._runner.check_exploration(explore, seed)
        return LocalEpisode(self, explore, seed, episode_id)

    def _run_one(
        self, obs: Observation, explore: bool, seed: int | None, value: bool, mask: ActionMask
    ) -> StepResult:
        runner = self._runner
        self._require_stateless()
        runner.check_exploration(explore, seed)
        result = runner.run_row(obs, runner.initial_state, None, explore, seed, value, 0, mask)
        if overflowed_rows(result):
            raise overflow_error()
        return result

    def _run_many(
        self,
        observations: Any,
        explore: bool,
        seed: int | None,
        value: bool,
        masks: Sequence[ActionMask] | None,
    ) -> StepResult | None:
        runner = self._runner
        self._require_stateless()
        runner.check_exploration(explore, seed)
        batch = runner.prepare(observations, explore=explore, seed=seed, value=value, masks=masks)
        if not batch.size:
            return None
        result = runner.run(batch)
        if rows := overflowed_rows(result):
            raise overflow_error(f"row {rows[0]} of the batch")
        return result


class LocalEpisode(Episode):
    def __init__(self, policy: LocalPolicy, explore: bool, seed: int | None, episode_id: str | None) -> None:
        super().__init__(policy, explore, seed, episode_id)
        self._runner = policy._runner
        self._state = self._runner.initial_state

    def act(self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None) -> Action:
        return self._runner.action(self._step(obs, reward, False, action_mask), 0)

    def decide(
        self, obs: Observation, reward: float | None = None, *, action_mask: ActionMask = None
    ) -> Decision:
        return _decision(self._runner, self._step(obs, reward, True, action_mask), 0)

    @property
    def state(self) -> str | None:
        return self._runner.states.encode(self._state) if self._state.step else None

    @state.setter
    def state(self, state: str | None) -> None:
        runner = self._runner
        self._state = runner.initial_state if state is None else runner.states.decode(state)

    def _step(self, obs: Observation, reward: float | None, value: bool, mask: ActionMask) -> StepResult:
        runner, state = self._runner, self._state
        result = runner.run_row(obs, state, reward, self._explore, self._seed, value, 0, mask)
        if overflowed_rows(result):
            raise overflow_error()
        self._state = result.next_state(state)
        return result


class LocalMultiAgentPolicy(MultiAgentPolicy):
    def __init__(self, bundles: dict[str, Bundle], options: EngineOptions, policy: PolicyChoice) -> None:
        self._spec = next(iter(bundles.values())).spec
        self._stated = AgentPolicies(self._spec, policy).stated
        self._bundles, self._options = bundles, options
        self._runners = {name: Runner(bundle, options) for name, bundle in bundles.items()}
        self._codecs = {name: runner.states for name, runner in self._runners.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalMultiAgentPolicy, (self._bundles, self._options, self._stated)

    def episode(
        self, *, explore: bool = False, seed: int | None = None, episode_id: str | None = None
    ) -> MultiAgentEpisode:
        return LocalMultiAgentEpisode(self, explore, seed, episode_id)


class LocalMultiAgentEpisode(MultiAgentEpisode):
    _policy: LocalMultiAgentPolicy

    def __init__(
        self, policy: LocalMultiAgentPolicy, explore: bool, seed: int | None, episode_id: str | None
    ) -> None:
        super().__init__(policy, explore, seed, episode_id)
        self._agents: Agents = {}

    @property
    def states(self) -> dict[str, str]:
        return encode_agents(self._policy._codecs, self._agents)

    @states.setter
    def states(self, states: Mapping[AgentId, str | None]) -> None:
        self._agents = decode_agents(self._policy._spec, self._policy._codecs, by_agent(states, "states"))

    def _step(
        self, observations: Observations, rewards: Rewards | None, masks: Masks | None, decides: bool
    ) -> dict[str, Any]:
        runners = self._policy._runners
        step = AgentsStep(
            runners,
            self._agents,
            observations,
            rewards,
            masks,
            policy=self._policy._stated,
            explore=self._explore,
            seed=self._seed,
            value=decides,
        )
        results = [runners[group.policy_id].run(group.batch) for group in step.groups]
        self._agents = step.after(results)
        answer = _decision if decides else Runner.action
        return {
            agent: answer(runners[group.policy_id], result, row)
            for group, result in zip(step.groups, results, strict=True)
            for row, agent in enumerate(group.agents)
        }


def _decision(runner: Runner, result: StepResult, row: int) -> Decision:
    value, logp = (None if column is None else column.item(row) for column in (result.value, result.logp))
    return Decision(runner.action(result, row), result.dist_inputs[row].copy(), value, logp)
