"""The batched step of one policy, which `Policy`, the server and evaluation all run on."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Dict, Discrete, Leaf, Tuple, leaves, nest
from rlexport.formats.spec import WEIGHTS_FILE, GraphName
from rlexport.formats.state import State, StateCodec
from rlexport.runtime.engines.forking import Restarting, after_fork
from rlexport.runtime.engines.selection import open_engine
from rlexport.runtime.inputs import ObservationReader, all_finite, check_exploration, in_row, read_reward
from rlexport.runtime.masks import ActionMasks
from rlexport.runtime.options import EngineOptions

_NO_REWARD = np.zeros((), np.float32)


class States(NamedTuple):
    """The states of a batch of episodes. Each array has a batch axis."""

    steps: Sequence[int]
    arrays: Sequence[Array]

    @classmethod
    def stack(cls, states: Sequence[State]) -> Self:
        columns = zip(*(state.arrays for state in states), strict=True)
        return cls([state.step for state in states], [np.stack(column) for column in columns])


class StepBatch(NamedTuple):
    """The checked inputs of one step of several episodes."""

    inputs: Sequence[Array]  # The observation's leaves, the state, then reward and noise where they are used.
    explore: bool
    value: bool  # Whether to estimate the value too.
    masks: Array | None = None  # Which actions each row allows. None where all allow all.

    @property
    def size(self) -> int:
        return len(self.inputs[0]) if self.inputs else 0

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """Join batches that agree on `explore` and `value`."""
        columns = zip(*[batch.inputs for batch in batches], strict=True)
        masks = next((batch.masks for batch in batches if batch.masks is not None), None)
        if masks is not None:
            width = masks.shape[1]
            masks = np.concatenate(
                [np.ones((item.size, width), bool) if item.masks is None else item.masks for item in batches]
            )
        return cls(
            [np.concatenate(column) for column in columns], batches[0].explore, batches[0].value, masks
        )


@dataclass(slots=True)
class StepResult:
    """What the graphs gave, each with a batch axis."""

    action_leaves: Sequence[Array]
    dist_inputs: Array
    state: Sequence[Array]
    logp: Array | None
    value: Array | None

    @classmethod
    def split(cls, outputs: Sequence[Array], leaf_count: int, explore: bool) -> Self:
        """Name the outputs of the graph that acts or explores."""
        actions, (dist_inputs, *rest) = outputs[:leaf_count], outputs[leaf_count:]
        if explore:
            return cls(actions, dist_inputs, rest[1:], rest[0], None)
        return cls(actions, dist_inputs, rest, None, None)

    def next_state(self, before: State, row: int = 0) -> State:
        return State(before.step + 1, [column[row].copy() for column in self.state], before.episode)

    def select(self, rows: slice) -> "StepResult":
        return StepResult(
            [column[rows] for column in self.action_leaves],
            self.dist_inputs[rows],
            self.state and [column[rows] for column in self.state],
            None if self.logp is None else self.logp[rows],
            None if self.value is None else self.value[rows],
        )


_RowStep = Callable[[Sequence[Array]], StepResult]


class _RowSteps(threading.local):
    """Each thread's functions for single rows, by whether they explore and whether they estimate the value."""

    def __init__(self) -> None:
        self.bound: dict[tuple[bool, bool], _RowStep] = {}
        self.greedy: _RowStep | None = None  # For `Runner.act`.


class Runner:
    """One policy on an engine. `prepare` and `run` step a batch; `run_row` does both for one episode, faster."""

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.bundle, self.options, self.spec = bundle, options, bundle.policy
        self.engine = open_engine(bundle, options)
        self.observations = ObservationReader(self.spec.observation_space)
        self.masks = ActionMasks(self.spec)
        self.states = StateCodec(bundle.spec, bundle.policy_id)
        self.stateful, self.uses_reward = self.spec.stateful, self.spec.uses_reward
        self.has_value = "value" in self.spec.graphs

        state_names = [tensor.name for tensor in self.spec.state]
        self._input_names = [
            tensor_name("observation", path) for path, _ in leaves(self.spec.observation_space)
        ]
        self._input_names += (
            [*state_names, "reward", "noise"] if self.uses_reward else [*state_names, "noise"]
        )
        try:
            weights = decode_tensors(bundle.weights, WEIGHTS_FILE) if state_names else {}
            self.initial_state = State(0, [weights[f"initial_{name}"] for name in state_names])
            self._inputs_of = {
                name: _picker([self._input_names.index(tensor.name) for tensor in graph.inputs])
                for name, graph in self.spec.graphs.items()
            }
        except (KeyError, ValueError) as error:
            raise Error(
                "corrupt", f"The artifact's spec does not fit its graphs and weights: {error}."
            ) from error
        self.state_bytes = sum(array.nbytes for array in self.initial_state.arrays)
        self._action_makers = [_action_maker(leaf) for _, leaf in leaves(self.spec.action_space)]
        self._nested_action = isinstance(self.spec.action_space, Dict | Tuple)
        self._noise_width = (
            self.spec.graphs["explore"].inputs[-1].shape[0] if "explore" in self.spec.graphs else 0
        )
        self._row_steps = _RowSteps()
        _runners.add(self)

    def leave_engine(self) -> None:
        """Take a new engine of the same kind at the next step, as a forked process must."""
        options = replace(
            self.options, engine=self.engine.name, device=self.engine.device, precision=self.engine.precision
        )
        self.engine = Restarting(self.engine, partial(open_engine, self.bundle, options))
        self._row_steps = _RowSteps()

    def check_exploration(self, explore: object, seed: object) -> None:
        check_exploration(self.bundle.spec, self.bundle.policy_id, explore, seed)

    def prepare(
        self,
        observations: Any,
        states: States | None = None,
        rewards: Sequence[Any] | Array | None = None,
        *,
        explore: bool = False,
        seed: int | list[int] | None = None,
        rows: Sequence[int] | None = None,
        value: bool = False,
        masks: Sequence[Any] | Array | None = None,
    ) -> StepBatch:
        """Check one step of several episodes.

        Args:
            observations: A sequence of them, or a vector environment's dict or tuple of batches.
            states: None begins every episode.
            rewards: What each episode's previous action earned.
            seed: One for all episodes, or one for each.
            rows: Each episode's number, which messages name and its noise depends on. By default, its position.
            masks: Each episode's action mask, or None.
        """
        inputs = self.observations.read_batch(observations, rows)
        count = len(inputs[0]) if inputs else 0
        if not count:
            return StepBatch([], explore, value)
        if states is None:
            initial = [np.repeat(array[None], count, axis=0) for array in self.initial_state.arrays]
            states = States([0] * count, initial)
        inputs += states.arrays
        if self.uses_reward:
            inputs.append(_read_rewards(rewards, states.steps, rows or range(count)))
        if explore and not isinstance(seed, list) and rows is None and not any(states.steps):
            inputs.append(uniform_noise(seed, 0, range(count), self._noise_width))
        elif explore:
            seeds = seed if isinstance(seed, list) else [seed] * count
            each = zip(seeds, rows or range(count), states.steps, strict=True)
            inputs.append(np.array([self._noise(*item) for item in each]))
        return StepBatch(inputs, explore, value, self.masks.read_batch(masks, rows or range(count)))

    def prepare_one(
        self,
        observation: Any,
        state: State,
        reward: object,
        explore: bool,
        seed: int | None,
        value: bool,
        mask: Any = None,
    ) -> StepBatch:
        """Check one episode's step, as a batch that can be joined with others."""
        inputs = self._row_inputs(observation, state, reward, explore, seed, 0)
        masks = None if mask is None else self.masks.read(mask)[None]
        return StepBatch([array[None] for array in inputs], explore, value, masks)

    def run(self, batch: StepBatch) -> StepResult:
        graph: GraphName = "explore" if batch.explore else "act"
        outputs = self.engine.run(graph, self._inputs_of[graph](batch.inputs))
        result = StepResult.split(outputs, len(self._action_makers), batch.explore)
        if batch.value and self.has_value:
            result.value = self.engine.run("value", self._inputs_of["value"](batch.inputs))[0]
        return result if batch.masks is None else self._masked(result, batch.masks, batch.inputs[-1])

    def run_row(
        self,
        observation: Any,
        state: State,
        reward: object,
        explore: bool,
        seed: int | None,
        value: bool,
        row: int = 0,
        mask: Any = None,
    ) -> StepResult:
        """Check and run one episode's step, on bound buffers. The result is valid until this thread's next one."""
        inputs = self._row_inputs(observation, state, reward, explore, seed, row)
        try:
            step = self._row_steps.bound[explore, value]
        except KeyError:
            step = self._row_steps.bound[explore, value] = self._bind_row(explore, value)
        if mask is None:
            return step(inputs)
        allowed = self.masks.read(mask)[None]
        return self._masked(step(inputs), allowed, inputs[-1][None])

    def act(self, observation: Any) -> Any:
        """Return a stateless policy's greedy action.

        It is the commonest call, and `run_row`'s options would add a tenth to a small network's time.
        """
        steps = self._row_steps
        step = steps.greedy
        if step is None:
            step = steps.greedy = self._bind_row(False, False)
        result = step(self.observations.read(observation))
        if overflowed_rows(result):
            raise overflow_error()
        return self.action(result, 0)

    def action(self, result: StepResult, row: int) -> Any:
        """Return one row's action, as `env.step` takes it."""
        if not self._nested_action:
            return self._action_makers[0](result.action_leaves[0], row)
        parts = zip(self._action_makers, result.action_leaves, strict=True)
        return nest(self.spec.action_space, (make(column, row) for make, column in parts))

    def actions(self, result: StepResult) -> list[Any]:
        space = self.spec.action_space
        if isinstance(space, Discrete):
            return list(result.action_leaves[0].tolist())
        if isinstance(space, Box) and space.shape:
            return list(result.action_leaves[0].astype(space.dtype))
        return [self.action(result, row) for row in range(len(result.dist_inputs))]

    def _row_inputs(
        self, observation: Any, state: State, reward: object, explore: bool, seed: int | None, row: int
    ) -> list[Array]:
        inputs = self.observations.read(observation)
        inputs += state.arrays
        if self.uses_reward:
            inputs.append(read_reward(reward) if state.step else _NO_REWARD)
        if explore:
            inputs.append(self._noise(seed, row, state.step))
        return inputs

    def _noise(self, seed: int | None, row: int, step: int) -> Array:
        return uniform_noise(seed, step, range(row, row + 1), self._noise_width).reshape(-1)

    def _masked(self, result: StepResult, allowed: Array, noise: Array) -> StepResult:
        masks, logp = self.masks, result.logp
        dist_inputs = masks.mask(result.dist_inputs, allowed)
        chosen = masks.choose(result.action_leaves[0], dist_inputs, None if logp is None else noise)
        if logp is not None:
            logp = np.where(allowed.all(axis=1), logp, masks.logp(dist_inputs, chosen))
        return StepResult([chosen], dist_inputs, masks.remember(result.state, chosen), logp, result.value)

    def _bind_row(self, explore: bool, value: bool) -> _RowStep:
        """Return a function that runs one row, for one thread.

        It does not hold the runner: such a cycle would keep a replaced version's memory until the next collection.
        """
        graph: GraphName = "explore" if explore else "act"
        call, leaf_count = self.engine.row_call(graph), len(self._action_makers)
        pick, inputs_of = self._inputs_of[graph], self._inputs_of
        estimate = self.engine.row_call("value") if value and self.has_value else None
        outputs: Sequence[Array] | None = None
        result: StepResult

        def step(inputs: Sequence[Array]) -> StepResult:
            nonlocal outputs, result
            found = call(pick(inputs))
            # Bound buffers are the same arrays at every step, so their result is made once.
            if found is not outputs:
                outputs, result = found, StepResult.split(found, leaf_count, explore)
            if estimate:
                result.value = estimate(inputs_of["value"](inputs))[0]
            return result

        return step


_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


def _leave_engines() -> None:
    for runner in _runners:
        runner.leave_engine()


after_fork(_leave_engines)


def overflowed_rows(result: StepResult) -> list[int]:
    """Return the rows whose action means nothing. An argmax over NaN would look like any other action."""
    # A sample can overflow although its distribution's inputs are finite.
    if all_finite(result.dist_inputs) and (result.logp is None or all(map(all_finite, result.action_leaves))):
        return []
    logits = result.dist_inputs
    # Minus infinity is how a model masks an action.
    bad = (np.isnan(logits) | np.isposinf(logits)).any(axis=1) | np.isneginf(logits).all(axis=1)
    for column in result.action_leaves:
        bad |= ~np.isfinite(column).reshape(len(column), -1).all(axis=1)
    return list(np.flatnonzero(bad).tolist())


def overflow_error(where: str = "this observation") -> Error:
    return Error(
        "not-finite",
        f"The network gave NaN or infinity for {where}, so there is no action. Check its scale.",
    )


def _read_rewards(rewards: Sequence[Any] | Array | None, steps: Sequence[int], rows: Sequence[int]) -> Array:
    column = np.zeros(len(steps), np.float32)
    for at, step in enumerate(steps):
        try:
            if step:
                column[at] = read_reward(None if rewards is None else rewards[at])
        except Error as error:
            raise in_row(rows[at], error) from None
    return column


def _picker(positions: list[int]) -> Callable[[Sequence[Array]], Sequence[Array]]:
    """Return a function that takes the items at these positions. Most graphs take the first few, which is quicker."""
    if positions == list(range(len(positions))):
        return itemgetter(slice(len(positions)))
    return lambda inputs: [inputs[at] for at in positions]


def _action_maker(leaf: Leaf) -> Callable[[Array, int], Any]:
    if isinstance(leaf, Discrete):
        return np.ndarray.item
    dtype = np.dtype(leaf.dtype if isinstance(leaf, Box) else "int64")
    return lambda column, row: np.array(column[row], dtype)


def uniform_noise(seed: int | None, step: int, rows: range, width: int) -> Array:
    """Return numbers in [0, 1), `width` for each row.

    Seeded ones depend on the seed, the step and the row alone, so they are the same in any batch and on any
    replica. Others come from the system, so forked processes never share them.
    """
    if seed is None:
        bits = np.frombuffer(os.urandom(8 * width * len(rows)), np.uint64)
    else:
        stream = np.random.PCG64(np.random.SeedSequence(int(seed), spawn_key=(step,)))
        # Raw bits, because NumPy keeps only those stable between its releases.
        bits = stream.advance(rows.start * width).random_raw(width * len(rows))
    return ((bits >> np.uint64(40)).astype(np.float32) * np.float32(2.0**-24)).reshape(len(rows), width)
