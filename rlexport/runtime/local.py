"""A policy that runs in this process."""

import os
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle, decode_tensors, read_bundle
from rlexport.formats.spaces import Array
from rlexport.formats.spec import WEIGHTS_FILE
from rlexport.runtime.options import EngineOptions
from rlexport.runtime.policy import Decision, Episode, Policy
from rlexport.runtime.runner import Runner, StepResult, overflow_error, overflowed_rows
from rlexport.storage.paths import StrPath, as_url
from rlexport.types import Action, Observation


def load(
    artifact: StrPath,
    *,
    policy: str | int | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
) -> Policy:
    """Open an artifact's policy, after checking its files and replaying its probes.

    Args:
        artifact: An artifact's folder, a zip or tar archive of one, or an fsspec URL of either.
        policy: A policy's or an agent's id. Needed only where there are several.
        engine: "auto", "onnxruntime", "torch" or "tensorflow".
        device: "cpu", "cuda", "cuda:N" or "auto".
        threads: CPU threads for one batch. By default, the cores that this process may use.
        precision: "float32", or with the torch engine "tf32", "float16" or "bfloat16".
        gpu_memory: A cap, such as "2GiB" or "25%".
    """
    if not isinstance(artifact, str | os.PathLike):
        raise Error("bad-argument", f"Expected an artifact's path or URL, but got {brief(artifact)}.")
    options = EngineOptions.gather(locals())
    return LocalPolicy(fetch_bundle(artifact, policy), options)


def fetch_bundle(artifact: StrPath, policy: str | int | None) -> Bundle:
    # Spares the usual case the imports that fetching takes.
    if os.path.isdir(artifact) and not as_url(artifact):
        return read_bundle(Path(artifact), policy)
    from rlexport.storage.fetching import fetched

    with fetched(artifact) as folder:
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

    def act(self, obs: Observation, *, explore: bool = False, seed: int | None = None) -> Action:
        return self._runner.action(self._run_one(obs, explore, seed, False), 0)

    def decide(self, obs: Observation, *, explore: bool = False, seed: int | None = None) -> Decision:
        return _decision(self._runner, self._run_one(obs, explore, seed, True), 0)

    def act_batch(self, observations: Any, *, explore: bool = False, seed: int | None = None) -> list[Action]:
        result = self._run_many(observations, explore, seed, False)
        return self._runner.actions(result) if result else []

    def decide_batch(
        self, observations: Any, *, explore: bool = False, seed: int | None = None
    ) -> list[Decision]:
        result = self._run_many(observations, explore, seed, True)
        return (
            [_decision(self._runner, result, row) for row in range(len(result.dist_inputs))] if result else []
        )

    def episode(self, *, explore: bool = False, seed: int | None = None) -> Episode:
        self._runner.check_exploration(explore, seed)
        return LocalEpisode(self, explore, seed)

    def _run_one(self, obs: Observation, explore: bool, seed: int | None, value: bool) -> StepResult:
        runner = self._runner
        if self._stateful or explore is not False or seed is not None:
            self._require_stateless()
            runner.check_exploration(explore, seed)
        result = runner.run_row(obs, runner.initial_state, None, explore, seed, value)
        if overflowed_rows(result):
            raise overflow_error()
        return result

    def _run_many(self, observations: Any, explore: bool, seed: int | None, value: bool) -> StepResult | None:
        runner = self._runner
        self._require_stateless()
        runner.check_exploration(explore, seed)
        batch = runner.prepare(observations, explore=explore, seed=seed, value=value)
        if not batch.size:
            return None
        result = runner.run(batch)
        if rows := overflowed_rows(result):
            raise overflow_error(f"row {rows[0]} of the batch")
        return result


class LocalEpisode(Episode):
    def __init__(self, policy: LocalPolicy, explore: bool, seed: int | None) -> None:
        super().__init__(policy, explore, seed)
        self._runner = policy._runner
        self._state = self._runner.initial_state

    def act(self, obs: Observation, reward: float | None = None) -> Action:
        return self._runner.action(self._step(obs, reward, False), 0)

    def decide(self, obs: Observation, reward: float | None = None) -> Decision:
        return _decision(self._runner, self._step(obs, reward, True), 0)

    @property
    def state(self) -> str | None:
        return self._runner.states.encode(self._state) if self._state.step else None

    @state.setter
    def state(self, state: str | None) -> None:
        runner = self._runner
        self._state = runner.initial_state if state is None else runner.states.decode(state)

    def _step(self, obs: Observation, reward: float | None, value: bool) -> StepResult:
        runner, state = self._runner, self._state
        result = runner.run_row(obs, state, reward, self._explore, self._seed, value)
        if overflowed_rows(result):
            raise overflow_error()
        self._state = result.next_state(state)
        return result


def _decision(runner: Runner, result: StepResult, row: int) -> Decision:
    value, logp = (None if column is None else column.item(row) for column in (result.value, result.logp))
    return Decision(runner.action(result, row), result.dist_inputs[row].copy(), value, logp)
