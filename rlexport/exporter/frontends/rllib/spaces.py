"""Where a policy's spaces come from. Never from its weights: Discrete(2) and Box(1) have the same ones."""

import json
import re
from collections.abc import Iterator

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.environments import env_spaces, recorded_env_spaces
from rlexport.exporter.frontends.given_spaces import read_spaces
from rlexport.exporter.frontends.rllib.checkpoint.stored import Weights
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.policy_stack.inference import has_rllib_names, stored_convolutions
from rlexport.exporter.frontends.rllib.settings import ABSENT
from rlexport.exporter.frontends.rllib.shared_layers import strides_option
from rlexport.exporter.frontends.rllib.weights import NamedWeights
from rlexport.formats.spaces import Box, SpacePair
from rlexport.formats.spaces.comparison import mismatches

_FIRST_LAYER = r"_hidden_layers\.0\.|action_0\.|/(fc_?1|actor_hidden_0|action_1)/|encoder\.net\.mlp\.0\."
_LAST_LAYER = (
    r"^(action_model\.)?_logits(_branch)?\.|_module\.A\.|action_out[./]|/(logits|actor_out|dense|fc_out)/"
)
_DETERMINISTIC_ACTOR = r"^policy_model\.action_out\.|/actor_out/"


def given_spaces(context: Context) -> SpacePair | None:
    options = context.options
    if options.spaces is not None:
        given = read_spaces(options.spaces)
        if pair := given.get(context.policy_id, given.get(None)):
            return pair
    return None if options.env is None else env_spaces(options.env)


def find_spaces(context: Context, *, trusts_observation: bool = True, takes_given: bool = True) -> SpacePair:
    """Return the environment's spaces.

    Args:
        trusts_observation: False where the files may hold a custom preprocessor's space instead.
        takes_given: False where the user's spaces are those after a connector.
    """
    stored = context.stored
    observation, action = stored.observation_space if trusts_observation else None, stored.action_space
    if context.checkpoint.layout == "rlmodule":
        action = action or stored.model_action_space
        observation = observation or (
            None if stored.observation_connectors else stored.model_observation_space
        )
    if takes_given and (pair := given_spaces(context)):
        # A recorded Box may be a preprocessor's result, with the environment's own space lost.
        observation = None if isinstance(observation, Box) else observation
        for recorded, given in zip((observation, action), pair, strict=True):
            if recorded and mismatches(recorded, given, bounds=1e-5):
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


def _needs_spaces(context: Context) -> Error:
    weights = context.stored.weights
    inputs, outputs = (_width(weights, *side) for side in ((_FIRST_LAYER, False), (_LAST_LAYER, True)))
    sizes = []
    if name := context.settings.get("model.custom_preprocessor", None):
        sizes.append(f"comes after the preprocessor {brief(name)}, whose input is the observation,")
        inputs = None
    if inputs:
        sizes.append(f"takes {inputs} numbers")
    if outputs:
        outputs += _free_deviations(weights)
        sizes.append(f"gives {outputs}")
    fixed = f" The network {' and '.join(sizes)}." if sizes else ""
    if outputs:
        fixed += f" {_fitting_actions(weights, outputs)}"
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
        '  A continuous action is {"type": "Box", "shape": [1], "low": -2.0, "high": 2.0}, with its real bounds.'
        + "".join(f"\n{line}" for line in _further_needs(context)),
    )


def _free_deviations(weights: Weights | None) -> int:
    """Return how many outputs free_log_std appends to the last layer's."""
    named = weights.items() if isinstance(weights, dict) else ()
    return next((array.size for name, array in named if re.search(r"(^|[./])log_std(:0)?$", name)), 0)


def _fitting_actions(weights: Weights | None, outputs: int) -> str:
    if isinstance(weights, dict) and any(re.search(_DETERMINISTIC_ACTOR, name) for name in weights):
        return f"That fits a Box of {outputs} numbers."
    fitting = [f"Discrete({outputs})"]
    if outputs % 2 == 0:
        fitting.append(f"a Box of {outputs // 2}, with a mean and a deviation for each number")
    if outputs > 2:
        fitting.append("a MultiDiscrete, Tuple or Dict whose parts add up to that")
    return f"That fits {', or '.join(fitting)}."


def _further_needs(context: Context) -> Iterator[str]:
    """Say what the next attempt would ask for, where no config is recorded."""
    weights, settings = context.stored.weights, context.settings
    if settings.recorded or context.options.code is not None or not isinstance(weights, dict):
        return
    if context.checkpoint.layout != "rlmodule" and not has_rllib_names(weights):
        shapes = [f"{name} {array.shape}" for name, array in weights.items()]
        yield f"No built-in model has the tensors {listing(shapes)}. Also name the model's file: --code PATH"
    is_torch = not any("/" in name for name in weights)
    stored = stored_convolutions(NamedWeights(weights, is_torch))
    if stored and settings.stated("model.conv_filters") is ABSENT:
        option = strides_option("model.conv_filters", stored)
        yield f"Unless the convolutions are RLlib's default ones, also give {option}."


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
