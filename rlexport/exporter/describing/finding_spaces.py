"""Where a policy's spaces come from. Never from its weights: Discrete(2) and Box(1) have the same ones."""

import json
import re

import numpy as np

from rlexport.exporter.describing.context import Context
from rlexport.exporter.describing.environments import SpacePair, env_spaces, recorded_env_spaces
from rlexport.exporter.describing.given_spaces import read_spaces
from rlexport.exporter.reading.checkpoint import Weights
from rlexport.formats.errors import Error, brief
from rlexport.formats.spaces import Box, Space, leaves

_FIRST_LAYER = r"_hidden_layers\.0\.|action_0\.|/(fc_?1|actor_hidden_0|action_1)/"
_LAST_LAYER = (
    r"^(action_model\.)?_logits(_branch)?\.|_module\.A\.|action_out[./]|/(logits|actor_out|dense|fc_out)/"
)


def given_spaces(context: Context) -> SpacePair | None:
    hints = context.hints
    if hints.spaces is not None:
        given = read_spaces(hints.spaces)
        if pair := given.get(context.policy_id, given.get(None)):
            return pair
    return None if hints.env is None else env_spaces(hints.env)


def find_spaces(context: Context) -> SpacePair:
    stored = context.stored
    observation, action = stored.observation_space, stored.action_space
    if context.checkpoint.layout == "rlmodule":
        action = action or stored.model_action_space
        observation = observation or (
            None if stored.observation_connectors else stored.model_observation_space
        )
    if pair := given_spaces(context):
        # A recorded Box may be a preprocessor's result, with the environment's own space lost.
        observation = None if isinstance(observation, Box) else observation
        for recorded, given in zip((observation, action), pair, strict=True):
            if recorded and not _alike(recorded, given):
                raise Error(
                    "mismatch",
                    f"The checkpoint records the space {recorded}, not {given}. Leave out --spaces and --env.",
                )
        return observation or pair[0], action or pair[1]
    if observation and action:
        return observation, action
    if pair := recorded_env_spaces(context.checkpoint.env):
        return observation or pair[0], action or pair[1]
    raise _needs_spaces(context)


def _alike(first: Space, second: Space) -> bool:
    ours, theirs = (dict(leaves(space)) for space in (first, second))
    return ours.keys() == theirs.keys() and all(
        leaf.shape == other.shape and np.allclose(leaf.bounds(), other.bounds())
        if isinstance(leaf, Box) and isinstance(other := theirs[path], Box)
        else leaf == theirs[path]
        for path, leaf in ours.items()
    )


def _needs_spaces(context: Context) -> Error:
    inputs, outputs = (
        _width(context.stored.weights, *side) for side in ((_FIRST_LAYER, False), (_LAST_LAYER, True))
    )
    sizes = [f"takes {inputs} numbers"] * bool(inputs) + [f"gives {outputs}"] * bool(outputs)
    fixed = f" The network {' and '.join(sizes)}." if sizes else ""
    if outputs:
        fixed += (
            f" That fits Discrete({outputs}), and also a Box with a mean and a deviation for each number."
        )
    form = {
        "observation": {
            "type": "Box",
            "shape": [inputs or "SIZE"],
            "dtype": "float32",
            "low": "-inf",
            "high": "inf",
        },
        "action": {"type": "Discrete", "n": "COUNT"},
    }
    env = (
        f", and its environment {brief(context.checkpoint.env)} is not a standard one"
        if context.checkpoint.env
        else ""
    )
    return Error(
        "needs-spaces",
        f"The checkpoint does not record its observation and action spaces{env}.{fixed}\n"
        f"Give --env ID, or --spaces FILE with this filled in:\n  {json.dumps({context.policy_id: form})}\n"
        '  A continuous action is {"type": "Box", "shape": [1], "low": -2.0, "high": 2.0}, with its real bounds.',
    )


def _width(weights: Weights | None, pattern: str, outputs: bool) -> int | None:
    if isinstance(weights, list):
        return weights[0].shape[0] if weights and weights[0].ndim == 2 and not outputs else None
    if not isinstance(weights, dict):
        return None
    found = [name for name, array in weights.items() if array.ndim == 2 and re.search(pattern, str(name))]
    if not found:
        return None
    # Where a head follows it, fc_out is only the trunk's last layer.
    name = next((name for name in found if "/fc_out/" not in name), found[0]) if outputs else found[0]
    outputs_first = name.endswith("weight")
    return int(weights[name].shape[0 if outputs == outputs_first else 1])
