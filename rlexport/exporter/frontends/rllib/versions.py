"""How Ray releases differ, as data, and which releases may have written a checkpoint."""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy

Version: TypeAlias = tuple[int, ...]
OLDEST, NEWEST = "0.7", "2.61"


class Since(dict[str, Any]):
    """A value that changed over the releases, by the first release that has it."""


class Rule(Since):
    """A behaviour of RLlib that changed over the releases.

    `source` is the file below `ray/rllib` that shows the first change, in that release or the one before.
    `PROOFS` in `test_release_rules.py` names the fixture that proves each rule.
    """

    def __init__(self, values: dict[str, Any], source: str) -> None:
        super().__init__(values)
        self.source = source


RULES = {
    # Observations on the Policy stack.
    "one_hot_multi_discrete": Rule({"0": False, "1.2": True}, "models/preprocessors.py"),
    "one_hot_respects_start": Rule({"0": False, "2.1": True}, "models/preprocessors.py"),
    "ram_subtraction_wraps": Rule({"0": True, "1.3": False}, "models/preprocessors.py"),
    "flat_observation_dtype": Rule({"0": "float64", "1.2": "float32"}, "models/preprocessors.py"),
    "no_preference_disables_preprocessor": Rule(
        {"0": False, "1.7": True, "1.8": False, "2.1": True}, "evaluation/rollout_worker.py"
    ),
    "atari_leaves_frames_to_model": Rule(
        {"0": False, "1.2": True, "1.3": False}, "evaluation/rollout_worker.py"
    ),
    "atari_skips_by_name": Rule({"0": True, "2.3": False}, "env/wrappers/atari_wrappers.py"),
    # MeanStdFilter, on both stacks.
    "filter_epsilon": Rule({"0": 1e-8, "1.10": 1e-6}, "utils/filter.py"),
    "filter_keeps_dtype": Rule({"0": False, "1.10": True}, "utils/filter.py"),
    "filter_variance_dtype": Rule({"0": "float64", "2.10": "float32"}, "utils/filter.py"),
    # Actions.
    "can_stop_exploring": Rule({"0": False, "0.8.2": True}, "agents/trainer.py"),
    "normalizer": Rule({"0": None, "0.8.1": "env wrapper", "1.5": "sampler"}, "agents/trainer.py"),
    "sorts_dict_spaces": Rule({"0": False, "1.12": True}, "utils/spaces/space_utils.py"),
    "integer_box_is_categorical": Rule({"0": False, "1.4": True}, "models/catalog.py"),
    "unsquash_skips_unbounded": Rule({"0": False, "1.11": True}, "utils/spaces/space_utils.py"),
    "unsquash_shifts_integers": Rule({"0": False, "1.13": True}, "utils/spaces/space_utils.py"),
    # ModelV2.
    "keras_models": Rule({"0": False, "0.7.4": True}, "models/catalog.py"),
    "keras_lstm": Rule({"0": False, "0.8.6": True}, "models/catalog.py"),
    "free_log_std_in_model_v2": Rule({"0": False, "0.8.6": True}, "models/tf/fcnet.py"),
    "torch_has_separate_value_layers": Rule({"0": False, "0.8.6": True}, "models/torch/fcnet.py"),
    "torch_vision_has_activation": Rule({"0": False, "0.8.5": True}, "models/torch/visionnet.py"),
    "torch_vision_has_no_final_linear": Rule({"0": False, "0.8.7": True}, "models/torch/visionnet.py"),
    "torch_vision_value_activation": Rule({"0": "relu", "1.0": "linear"}, "models/torch/visionnet.py"),
    "torch_swish_learns_slope": Rule({"0": True, "2.5": False}, "models/utils.py"),
    "attention_sees_features": Rule({"0": False, "1.3": True}, "models/tf/attention_net.py"),
    "connectors_keep_attention_memory": Rule(
        {"0": False, "2.3": True}, "evaluation/collectors/agent_collector.py"
    ),
    "post_fcnet": Rule({"0": False, "1.3": True}, "models/catalog.py"),
    "lstm_one_hot_action": Rule({"0": False, "1.1": True}, "models/tf/recurrent_net.py"),
    "complex_input": Rule(
        {"0": "never", "1.3": "tuples", "1.7": "nested", "1.10": "all but vectors"}, "models/catalog.py"
    ),
    "complex_input_has_subnetworks": Rule({"0": False, "1.10": True}, "models/tf/complex_input_net.py"),
    "torch_saves_subnetworks": Rule({"0": False, "2.1": True}, "models/torch/complex_input_net.py"),
    # After the weights: KL, and later entropy.
    "flat_ppo_coefficients": Rule({"0": 1, "0.7.3": 2}, "policy/tf_policy.py"),
    "flat_dqn_has_heads_first": Rule(
        {"0": False, "0.7.3": True, "0.7.4": False}, "agents/dqn/distributional_q_model.py"
    ),
    "simple_q_has_head": Rule({"0": True, "0.8.5": False}, "agents/dqn/simple_q_policy.py"),
    "torch_dqn_state_value_follows_options": Rule({"0": False, "1.6": True}, "agents/dqn/dqn_torch_model.py"),
    "torch_dqn_softmax_over_batch": Rule(
        {"0": "always", "1.0": "if dueling", "1.5": "never"}, "agents/dqn/dqn_torch_policy.py"
    ),
    "sac_actor": Rule(
        {"0": None, "0.8.3": "early layers", "0.8.5": "layers", "1.3": "model"}, "agents/sac/sac_model.py"
    ),
    "sac_actor_inherits_model": Rule({"0": False, "2.4": True}, "algorithms/sac/sac_tf_policy.py"),
    "ddpg_model_v2": Rule({"0": False, "0.8.5": True}, "agents/ddpg/ddpg_tf_model.py"),
    "torch_policy_acts_in_eval_mode": Rule({"0": False, "1.2": True}, "policy/torch_policy.py"),
    # RLModules.
    "module_acts_in_eval_mode": Rule({"0": False, "2.55": True}, "core/rl_module/torch/torch_rl_module.py"),
    "module_head_prefix": Rule({"0": "post_fcnet", "2.38": "head_fcnet"}, "algorithms/ppo/ppo_catalog.py"),
    "module_clips_log_std": Rule({"0": False, "2.38": True}, "core/models/torch/heads.py"),
    "module_dueling_axis": Rule(
        {"0": "actions", "2.41": "atoms"}, "algorithms/dqn/torch/default_dqn_torch_rl_module.py"
    ),
    "module_has_multi_discrete_mode": Rule(
        {"0": False, "2.49": True}, "core/distribution/torch/torch_distribution.py"
    ),
    "connectors_edit_episodes": Rule(
        {"0": False, "2.31": True}, "connectors/env_to_module/flatten_observations.py"
    ),
}

# By framework: whether a ModelV2 without state gets ones as `seq_lens` (policy/torch_policy.py and its siblings).
ALWAYS_HAS_LENGTHS = {
    "torch": Since({"0": True, "1.1": False}),
    "tf2": Since({"0": True, "1.3": False}),
    "tf": Since({"0": True, "1.4": False}),
}

# RLlib's defaults, for what a checkpoint leaves out.
DEFAULTS: dict[str, Any] = {
    "normalize_actions": Since({"0": False, "1.5": True}),
    "clip_actions": Since({"0": True, "1.5": False}),
    "preprocessor_pref": "deepmind",
    "observation_filter": "NoFilter",
    "_disable_preprocessor_api": False,
    "exploration_config.type": None,
    "parameter_noise": False,
    "vf_share_layers": None,
    "hiddens": [256],
    "dueling": True,
    "noisy": False,
    "num_atoms": 1,
    "v_min": -10.0,
    "v_max": 10.0,
    "actor_hiddens": [400, 300],
    "actor_hidden_activation": "relu",
    "use_state_preprocessor": False,
    "_use_beta_distribution": False,
    "model.custom_model": None,
    "model.custom_preprocessor": None,
    "model.custom_action_dist": None,
    "model.fcnet_hiddens": [256, 256],
    "model.fcnet_activation": "tanh",
    "model.encoder_latent_dim": None,
    "model.conv_filters": None,
    "model.conv_activation": "relu",
    "model.conv_use_layernorm": False,
    "model.post_fcnet_hiddens": [],
    "model.post_fcnet_activation": "relu",
    "model.head_fcnet_hiddens": [],
    "model.head_fcnet_activation": "relu",
    "model.free_log_std": False,
    "model.log_std_clip_param": 20.0,
    "model.no_final_linear": False,
    "model.vf_share_layers": True,
    "model.use_lstm": False,
    "model.lstm_cell_size": 256,
    "model.lstm_use_prev_action": False,
    "model.lstm_use_prev_reward": False,
    "model.lstm_use_prev_action_reward": False,
    "model.use_attention": False,
    "model.attention_num_transformer_units": 1,
    "model.attention_dim": 64,
    "model.attention_num_heads": 1,
    "model.attention_head_dim": 32,
    "model.attention_memory_inference": 50,
    "model.attention_position_wise_mlp_dim": 32,
    "model.attention_use_n_prev_actions": 0,
    "model.attention_use_n_prev_rewards": 0,
    "model.dim": 84,
    "model.framestack": True,
    "model.num_framestacks": "auto",
    "model.symlog_obs": "auto",
    "model._use_default_native_models": False,
}
_PPO = {"model.vf_share_layers": False, "vf_share_layers": Since({"0": False, "1.2": None})}
_SAC = {"normalize_actions": Since({"0": False, "0.8.1": True})}
ALGORITHM_DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": _PPO,
    "DDPPO": _PPO,
    "SAC": _SAC,
    "CQL": _SAC,
    "ES": {"observation_filter": "MeanStdFilter"},
    "ARS": {"observation_filter": "MeanStdFilter"},
}
SAC_ACTOR_DEFAULTS = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "relu",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": None,
    "custom_model": None,
}

# [channels, kernel, stride] by image size, where conv_filters is not set.
CONV_FILTERS: dict[tuple[int, ...], Any] = {
    (10, 10): [[16, 5, 2], [32, 5, 2]],
    (42, 42): [[16, 4, 2], [32, 4, 2], [256, 11, 1]],
    (64, 64): Since(
        {
            "0": [[32, 4, 2], [64, 4, 2], [128, 4, 2], [256, 4, 2]],
            "2.43": [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]],
        }
    ),
    (84, 84): [[16, 8, 4], [32, 4, 2], [256, 11, 1]],
    (96, 96): [[16, 8, 4], [32, 4, 2], [256, 11, 2]],
    (240, 320): [[16, [12, 16], [7, 9]], [32, 6, 4], [256, 9, 1]],
    (480, 640): [[16, [24, 32], [14, 18]], [32, 6, 4], [256, 9, 1]],
}

# What dates a checkpoint that records no release: the first release with a key in its state or config.
FIRST_SEEN = {
    "no_final_linear": "0.7.3",
    "eager": "0.7.4",
    "normalize_actions": "0.8.1",
    "framework": "0.8.6",
    "train_exec_impl": "0.8.3",
    "_state": "0.8.6",
    "global_timestep": "1.5",
    "policy_specs": "1.6",
    "_disable_preprocessor_api": "1.8",
    "_disable_action_flattening": "1.10",
    "policy_config": "2.0",
    "enable_connectors": "2.0",
    "_enable_rl_module_api": "2.3",
    "enable_rl_module_and_learner": "2.12",
    "head_fcnet_hiddens": "2.38",
}


def parse_version(text: object) -> Version:
    found = re.match(r"(\d{1,3})(?:\.(\d{1,3}))?(?:\.(\d{1,3}))?", str(text))
    if not found:
        raise Error("bad-argument", f"{brief(text)} is no Ray version, such as 2.9.3.")
    return tuple(int(part or 0) for part in found.groups())


@dataclass(frozen=True)
class Release:
    """The releases that may have written a checkpoint: one, where it says so."""

    earliest: Version
    latest: Version

    def choices(self, value: Any) -> list[Any]:
        """Return the values that a table's entry has in these releases, the latest last."""
        if not isinstance(value, Since):
            return [value]
        changes = [(parse_version(since), item) for since, item in value.items()]
        first = [item for since, item in changes if since <= self.earliest][-1]
        return [first, *(item for since, item in changes if self.earliest < since <= self.latest)]

    def __str__(self) -> str:
        ends = (".".join(str(part) for part in end if part < 999) for end in (self.earliest, self.latest))
        return " to ".join(dict.fromkeys(ends))


_ANY = 999
_FIRST_WITH_NAMED_WEIGHTS, _FIRST_WITH_FOLDERS = "0.7.7", "2.1"
# Keys whose absence says as much as their presence: from the worker's state, and from a complete config.
_IN_EVERY_LATER_WORKER = ("policy_specs", "policy_config")
_IN_EVERY_LATER_CONFIG = (
    "no_final_linear",
    "eager",
    "normalize_actions",
    "framework",
    "_disable_preprocessor_api",
    "_disable_action_flattening",
)


def infer_release(checkpoint: Checkpoint, stored: StoredPolicy, given: object) -> Release:
    # A nightly build calls itself 2.0.0.dev0 or 3.0.0.dev0 for years on end.
    recorded = None if "dev" in (checkpoint.ray_version or "") else checkpoint.ray_version
    if known := given or recorded:
        return Release(parse_version(known), parse_version(known))
    model = stored.model_config or stored.config.get("model")
    seen = {
        *checkpoint.state_keys,
        *stored.state_keys,
        *stored.config,
        *(model if isinstance(model, dict) else ()),
    }
    since, before = [OLDEST, *(FIRST_SEEN[key] for key in FIRST_SEEN.keys() & seen)], []
    if checkpoint.layout == "weights":
        since.append(_FIRST_WITH_NAMED_WEIGHTS)
    elif checkpoint.layout != "single-file":
        since.append(_FIRST_WITH_FOLDERS)
    else:
        telling = [*_IN_EVERY_LATER_CONFIG] if stored.config_kind == "merged" else []
        if "worker" in checkpoint.state_keys:
            telling += _IN_EVERY_LATER_WORKER
            before.append(
                _FIRST_WITH_NAMED_WEIGHTS if isinstance(stored.weights, np.ndarray) else _FIRST_WITH_FOLDERS
            )
            (since if "weights" in stored.state_keys else before).append(FIRST_SEEN["global_timestep"])
        # A key that a later release dropped again says nothing by its absence.
        known = max(map(parse_version, since))
        before += [
            FIRST_SEEN[key] for key in telling if key not in seen and parse_version(FIRST_SEEN[key]) > known
        ]
    latest = min(
        [(*parse_version(NEWEST)[:2], _ANY), *(_just_before(parse_version(text)) for text in before)]
    )
    return Release(min(max(map(parse_version, since)), latest), latest)


def _just_before(version: Version) -> Version:
    major, minor, patch = version
    return (
        (major, minor, patch - 1) if patch else (major, minor - 1, _ANY) if minor else (major - 1, _ANY, _ANY)
    )
