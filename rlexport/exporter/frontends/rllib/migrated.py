"""A ModelV2 that went on training inside RLlib's `ModelV2ToRLModule`, which only hands it the batch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief, listing, shell_word
from rlexport.exporter.frontends.rllib.checkpoint.configs import path_text, read_config
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.checkpoint.stored import StoredPolicy

_WRAPPER = "ray.rllib.examples.rl_modules.classes.modelv2_to_rlm.ModelV2ToRLModule"
_PREFIX = "_model_v2."
# In the order in which the wrapper tries them.
FOLDER_KEYS = ("model.algo_checkpoint_dir", "model.policy_checkpoint_dir")


def unwrapped(stored: StoredPolicy, given: Mapping[str, Any]) -> StoredPolicy:
    """Return the policy with the inner model's weights and options, and no module. `given` is --set."""
    if stored.module_class != _WRAPPER or stored.container or not isinstance(stored.weights, dict):
        return stored
    model = _inner_options(stored, given)
    if not isinstance(model, dict) or model.get("custom_action_dist") or model.get("use_attention"):
        raise Error(
            "unsupported",
            "ModelV2ToRLModule is supported around a model whose options are recorded, with no attention and no "
            "custom action distribution.",
        )
    weights = {name.removeprefix(_PREFIX): array for name, array in stored.weights.items()}
    return replace(stored, weights=weights, model_config=model, module_class=None, is_migrated=True)


def _inner_options(stored: StoredPolicy, given: Mapping[str, Any]) -> object:
    """Return the options that the model was built with. A folder that only the checkpoint names is never opened."""
    own = stored.model_config or {}
    for key in FOLDER_KEYS:
        if given.get(key):
            return _options_in(Path(str(given[key])), own.get("policy_id", "default_policy"))
    for key in FOLDER_KEYS:
        if recorded := own.get(key.removeprefix("model.")):
            if key in given:
                return stored.config.get("model")
            folder = path_text(recorded) or "PATH"
            raise Error(
                "needs-settings",
                "The module wraps a ModelV2 whose options are in the checkpoint that it began from. Say where that "
                f"is now: --set {shell_word(f'{key}={folder}')}\n"
                f"Or, if that is gone and this run's `model` config is the same as it was there: --set {key}=null",
            )
    return read_config(own.get("old_api_stack_algo_config")).get("model")


def _options_in(folder: Path, policy_id: object) -> object:
    if not folder.is_dir():
        raise Error(
            "not-found", f"The checkpoint that the module began from is not at {brief(str(folder), 200)}."
        )
    policies = read_checkpoint(folder).policies
    if len(policies) > 1 and str(policy_id) not in policies:
        raise Error(
            "not-found", f"The module began from {brief(policy_id)}, not from one of {listing(policies)}."
        )
    return (policies.get(str(policy_id)) or next(iter(policies.values()))).config.get("model")
