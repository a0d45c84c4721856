"""The batched step of one policy, which `Policy`, the server and evaluation all run on."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle, decode_tensors
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Box, Dict, Discrete, Leaf, Tuple, leaves, nest
from rlexport.formats.spec import WEIGHTS_FILE, GraphName
from rlexport.formats.state import State, StateCodec
from rlexport.runtime.engines.base import RowCall
from rlexport.runtime.engines.selection import open_engine
from rlexport.runtime.inputs import ObservationReader, all_finite, check_exploration, read_reward
from rlexport.runtime.options import EngineOptions

_NO_REWARD = np.zeros((), np.float32)


class Outputs(NamedTuple):
    """What the graphs gave, each with a batch axis."""

    action_leaves: Sequence[Array]
    dist_inputs: Array
    state: Sequence[Array]
    logp: Array | None
    value: Array | None


class Runner:
    """A step's inputs are one list: the observation's leaves, the state, then reward and noise where used."""

    def __init__(self, bundle: Bundle, options: EngineOptions) -> None:
        self.bundle, self.options, self.spec = bundle, options, bundle.policy
        self.engine = open_engine(bundle, options)
        self.observations = ObservationReader(self.spec.observation_space)
        self.states = StateCodec(bundle.spec, bundle.policy_id)
        self.stateful, self.uses_reward = self.spec.stateful, self.spec.uses_reward
        self.has_value = "value" in self.spec.graphs

        state_names = [tensor.name for tensor in self.spec.state]
        self._input_names = [
            tensor_name("observation", path) for path, _ in leaves(self.spec.observation_space)
        ]
        self._input_names += state_names + ["reward"] * self.uses_reward + ["noise"]
        try:
            weights = decode_tensors(bundle.weights, WEIGHTS_FILE) if state_names else {}
            self.initial_state = State(0, [weights[f"initial_{name}"] for name in state_names])
            self._positions = {
                name: [self._input_names.index(tensor.name) for tensor in graph.inputs]
                for name, graph in self.spec.graphs.items()
            }
        except (KeyError, ValueError) as error:
            raise Error(
                "corrupt", f"The artifact's spec does not fit its graphs and weights: {error}."
            ) from error
        self._action_makers = [_action_maker(leaf) for _, leaf in leaves(self.spec.action_space)]
        self._nested_action = isinstance(self.spec.action_space, Dict | Tuple)
        self._noise_width = (
            self.spec.graphs["explore"].inputs[-1].shape[0] if "explore" in self.spec.graphs else 0
        )
        self._row_calls = threading.local()

    def check_exploration(self, explore: object, seed: object) -> None:
        check_exploration(self.bundle.spec, self.bundle.policy_id, explore, seed)

    def noise(self, seed: int | None, row: int, step: int) -> Array:
        return uniform_noise(seed, step, range(row, row + 1), self._noise_width).reshape(-1)

    def batch_noise(self, seed: int | None, rows: int, step: int) -> Array:
        return uniform_noise(seed, step, range(rows), self._noise_width)

    def step_inputs(
        self, observation: Any, state: State, reward: object, explore: bool, seed: int | None, row: int = 0
    ) -> list[Array]:
        """Check one step, and give its inputs with no batch axis."""
        inputs = self.observations.read(observation)
        inputs += state.arrays
        if self.uses_reward:
            inputs.append(read_reward(reward) if state.step else _NO_REWARD)
        if explore:
            inputs.append(self.noise(seed, row, state.step))
        return inputs

    def run_row(self, inputs: Sequence[Array], explore: bool, value: bool) -> Outputs:
        """Run one step. The outputs are valid until this thread's next step."""
        return self._run(self._call_row, inputs, explore, value)

    def run_batch(self, inputs: Sequence[Array], explore: bool, value: bool) -> Outputs:
        return self._run(self.engine.run, inputs, explore, value)

    def action(self, outputs: Outputs, row: int) -> Any:
        """One row's action, as `env.step` takes it."""
        if not self._nested_action:
            return self._action_makers[0](outputs.action_leaves[0], row)
        parts = zip(self._action_makers, outputs.action_leaves, strict=True)
        return nest(self.spec.action_space, (make(column, row) for make, column in parts))

    def actions(self, outputs: Outputs) -> list[Any]:
        space = self.spec.action_space
        if isinstance(space, Discrete):
            return list(outputs.action_leaves[0].tolist())
        if isinstance(space, Box) and space.shape:
            return list(outputs.action_leaves[0].astype(space.dtype))
        return [self.action(outputs, row) for row in range(len(outputs.dist_inputs))]

    def _run(
        self,
        call: Callable[[GraphName, Sequence[Array]], Sequence[Array]],
        inputs: Sequence[Array],
        explore: bool,
        value: bool,
    ) -> Outputs:
        graph: GraphName = "explore" if explore else "act"
        found = call(graph, [inputs[at] for at in self._positions[graph]])
        values = None
        if value and self.has_value:
            values = call("value", [inputs[at] for at in self._positions["value"]])[0]
        count = len(self._action_makers)
        if explore:
            return Outputs(found[:count], found[count], found[count + 2 :], found[count + 1], values)
        return Outputs(found[:count], found[count], found[count + 1 :], None, values)

    def _call_row(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        calls: dict[str, RowCall] = self._row_calls.__dict__
        if graph not in calls:
            calls[graph] = self.engine.row_call(graph)
        return calls[graph](inputs)


def overflowed_rows(outputs: Outputs) -> list[int]:
    """The rows whose action means nothing. An argmax over NaN would look like any other action."""
    # A sample can overflow although its distribution's inputs are finite.
    if all_finite(outputs.dist_inputs) and (
        outputs.logp is None or all(map(all_finite, outputs.action_leaves))
    ):
        return []
    logits = outputs.dist_inputs
    # Minus infinity is how a model masks an action.
    bad = (np.isnan(logits) | np.isposinf(logits)).any(axis=1) | np.isneginf(logits).all(axis=1)
    for column in outputs.action_leaves:
        bad |= ~np.isfinite(column).reshape(len(column), -1).all(axis=1)
    return list(np.flatnonzero(bad).tolist())


def overflow_error(where: str = "this observation") -> Error:
    return Error(
        "not-finite", f"The network gave NaN or infinity for {where}, so there is no action. Check its scale."
    )


def _action_maker(leaf: Leaf) -> Callable[[Array, int], Any]:
    if isinstance(leaf, Discrete):
        return lambda column, row: column.item(row)
    dtype = np.dtype(leaf.dtype if isinstance(leaf, Box) else "int64")
    return lambda column, row: np.array(column[row], dtype)


def uniform_noise(seed: int | None, step: int, rows: range, width: int) -> Array:
    """Numbers in [0, 1), `width` for each row.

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
