"""Weights that were saved without a checkpoint: a pickle of `get_weights()`, or an exported `model.pt`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlexport.exporter.frontends.rllib.checkpoint.configs import fields_of, plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.specs import (
    DEFAULT_ID,
    PolicySpec,
    add_policy_spaces,
    check_policy_count,
    policy_id,
)
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.checkpoint.weights import MAX_TENSORS, policy_from_weights
from rlexport.exporter.safe_load.limits import Budget
from rlexport.exporter.safe_load.stubs import Stub

_IN_RL_MODULE = re.compile(r"(_?encoder|pi_encoder)\.(.+\.)?net\.")


def read_bare_weights(file: Path, stored: object) -> Checkpoint | None:
    """Return None if the file holds something else."""
    if isinstance(stored, Stub) and "_modules" in stored.attributes:
        policies = {DEFAULT_ID: _exported_model(stored)}
    elif _are_weights(stored):
        policies = {DEFAULT_ID: policy_from_weights(stored)}
    elif isinstance(stored, dict) and any(map(_are_weights, stored.values())):
        if not all(
            _are_weights(item) or (isinstance(item, dict | None) and not item) for item in stored.values()
        ):
            return None
        check_policy_count(stored)
        policies = {policy_id(name): policy_from_weights(item) for name, item in stored.items()}
    else:
        return None
    names = (
        name for policy in policies.values() if isinstance(policy.weights, dict) for name in policy.weights
    )
    return Checkpoint(file, "rlmodule" if any(map(_IN_RL_MODULE.match, names)) else "weights", policies)


def _are_weights(stored: object) -> bool:
    """Return whether this is one policy's weights: by name, or eager TensorFlow's list."""
    tensors = list(stored.values()) if isinstance(stored, dict) else stored
    return (
        isinstance(tensors, list)
        and all(isinstance(item, np.ndarray | np.generic) for item in tensors)
        and any(item.ndim > 1 for item in tensors)
    )


def _exported_model(model: Stub) -> StoredPolicy:
    """Read the model.pt that `export_model` wrote.

    `export_model` pickles the whole ModelV2, which knows its spaces and its own config.
    """
    policy = policy_from_weights(dict(_state_dict(model, "", Budget("a model", MAX_TENSORS), 0)))
    fields = model.attributes
    add_policy_spaces(policy, PolicySpec(None, fields.get("obs_space"), fields.get("action_space")))
    if "model_config" in fields:
        policy.model_config = plain_dict(fields["model_config"])
    return policy


def _state_dict(module: Stub, prefix: str, budget: Budget, depth: int) -> Iterator[tuple[str, Any]]:
    budget.visit(depth)
    fields = module.attributes
    unsaved = fields.get("_non_persistent_buffers_set") or ()
    for name, tensor in {**fields_of(fields.get("_parameters")), **fields_of(fields.get("_buffers"))}.items():
        if name not in unsaved:
            yield f"{prefix}{name}", tensor
    for name, child in fields_of(fields.get("_modules")).items():
        if isinstance(child, Stub):
            yield from _state_dict(child, f"{prefix}{name}.", budget, depth + 1)
