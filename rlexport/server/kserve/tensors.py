"""A policy's inputs and outputs as named tensors, and what `state` holds."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, leaves, nest, tensor_dtype
from rlexport.formats.spec import Tensor
from rlexport.runtime.runner import Runner, States, StepResult

# Bare tensors would pass for any version's. So each row of `state` says whose they are: the artifact's id in
# two halves (which JavaScript's numbers can hold) and a hash of the policy's id, then the steps so far.
STATE = Tensor("state", "int64", (4,))
_REWARD = Tensor("reward", "float32", ())


def inputs_of(runner: Runner) -> list[Tensor]:
    inputs = [
        Tensor(tensor_name("observation", path), tensor_dtype(leaf), leaf.shape)  # type: ignore[arg-type]
        for path, leaf in leaves(runner.spec.observation_space)
    ]
    if runner.stateful:
        inputs += [STATE, *runner.spec.state]
    return [*inputs, _REWARD] if runner.uses_reward else inputs


def outputs_of(runner: Runner) -> list[Tensor]:
    graphs = runner.spec.graphs
    outputs = {tensor.name: tensor for graph in graphs.values() for tensor in graph.outputs}
    if runner.stateful:
        outputs["next_state"] = Tensor("next_state", STATE.dtype, STATE.shape)
    return list(outputs.values())


def row_artifacts(tensors: Mapping[str, Array], count: int) -> list[str | None]:
    """Return the id of the artifact that each row's episode began on. It is None for one that begins now."""
    if STATE.name not in tensors:
        return [None] * count
    artifacts = []
    for row, (high, low, policy, step) in enumerate(_checked(tensors, STATE).tolist()):
        if any((high, low, policy, step)) and not (
            0 <= high < 2**32 and 0 <= low < 2**32 and 0 < step < 2**53
        ):
            raise Error("bad-state", f"Row {row} of `state` is neither zeros nor a row of `next_state`.")
        artifacts.append(f"{high:08x}{low:08x}" if step else None)
    return artifacts


def read_step(runner: Runner, tensors: Mapping[str, Array]) -> tuple[Any, States | None, Array | None]:
    """Return the observations, states and rewards of rows that all begin an episode, or all go on with one."""
    expected = {tensor.name: tensor for tensor in inputs_of(runner)}
    if unknown := [name for name in tensors if name not in expected]:
        raise Error("bad-argument", f"There is no input {listing(unknown)}, only {listing(expected, 20)}.")
    columns = (
        _shaped(tensors, tensor) for name, tensor in expected.items() if name.startswith("observation")
    )
    observations = nest(runner.spec.observation_space, columns)
    if not runner.stateful or not (state := _checked(tensors, STATE)).any():
        return observations, None, None
    if (state[:, :-1] != _owner(runner)).any():
        raise Error("bad-state", f"The state is from another policy than {brief(runner.bundle.policy_id)}.")
    states = States(state[:, -1].tolist(), [_checked(tensors, tensor) for tensor in runner.spec.state])
    return observations, states, _checked(tensors, _REWARD) if runner.uses_reward else None


def name_outputs(runner: Runner, result: StepResult, tensors: Mapping[str, Array]) -> dict[str, Array]:
    names = [tensor.name for tensor in runner.spec.graphs["act"].outputs]
    named = dict(zip(names, [*result.action_leaves, result.dist_inputs, *result.state], strict=True))
    if runner.stateful:
        steps = _checked(tensors, STATE)[:, -1].tolist()
        named["next_state"] = np.array([[*_owner(runner), step + 1] for step in steps], STATE.dtype)
    optional = {"logp": result.logp, "value": result.value}
    return named | {name: array for name, array in optional.items() if array is not None}


def _owner(runner: Runner) -> list[int]:
    return [*divmod(int(runner.bundle.spec.id, 16), 2**32), zlib.crc32(runner.bundle.policy_id.encode())]


def _shaped(tensors: Mapping[str, Array], tensor: Tensor) -> Array:
    if tensor.name not in tensors:
        advice = " Send zeros in `state` to start an episode, and then each `next_NAME` output as `NAME`."
        raise _error(tensor, "is missing", advice if tensor.name.startswith("state") else "")
    array = tensors[tensor.name]
    # Triton's clients are used to a last axis of 1 on a scalar.
    if array.shape[1:] not in (tensor.shape, tensor.shape or (1,)):
        raise _error(tensor, f"has the shape {list(array.shape)}, not {[-1, *tensor.shape]}")
    return array.reshape(-1, *tensor.shape)


def _checked(tensors: Mapping[str, Array], tensor: Tensor) -> Array:
    given = _shaped(tensors, tensor)
    with np.errstate(all="ignore"):
        array = given.astype(tensor.dtype)
    if not (np.isfinite(array) if array.dtype.kind == "f" else array == given).all():
        raise _error(tensor, f"holds NaN, infinity or a number that {tensor.dtype} can't hold")
    return array


def _error(tensor: Tensor, problem: str, advice: str = "") -> Error:
    message = f"The input {brief(tensor.name)} {problem}.{advice}"
    if tensor.name.startswith("observation"):
        return Error("bad-observation", message)
    return Error("bad-state" if tensor.name.startswith("state") else "bad-argument", message)
