"""Train the models in models/ with the installed Ray, and record its sampler's answers in ./cases.

Run it as tests/fixtures/make/README.md says, with the names of the cases. It needs Python 3.7.
"""

import importlib
import json
import os
import shutil
import sys
import traceback
from pathlib import Path

import numpy as np

MODELS = Path(__file__).with_name("models")
LSTM = {"use_lstm": True, "lstm_cell_size": 6, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
FILTERED = {"observation_filter": "MeanStdFilter"}
SAC_ACTOR = {"policy_model": {"custom_model": "trunk"}, "policy_model_config": {"custom_model": "trunk"}}
SMALL = {"fcnet_hiddens": [7]}
SAMPLING = {"sub_exploration": {"type": "StochasticSampling"}}
CURIOUS = {
    "exploration_config": {"type": "Curiosity", "feature_dim": 4, "feature_net_config": SMALL, **SAMPLING}
}
RE3 = {"exploration_config": {"type": "RE3", "embeds_dim": 4, "encoder_net_config": SMALL, **SAMPLING}}
MASKING = "ray.rllib.examples._old_api_stack.models.action_mask_model"
TINY_FILTERS = [[3, 4, 2, "same"], [5, 3, 2], [4, 3, 1, "valid"]]
# By framework-algorithm-theme: observations, actions, model config, other config.
CASES = {
    "torch-PPO-mask": ("masked", "Discrete", {"custom_model": "maskedwithcentralcritic"}, {}),
    "torch-PPO-cnn": ("uint8 image", "MultiDiscrete", {"custom_model": "convolutional"}, {}),
    "torch-PPO-gru": ("nested Dict", "Tuple", {"custom_model": "gru"}, FILTERED),
    "torch-PPO-wrapped": ("vector", "Discrete", {"custom_model": "trunk", **LSTM}, {}),
    "torch-PPO-distribution": (
        "vector",
        "bounded Box",
        {"custom_model": "trunk", "custom_action_dist": "softened", **LSTM},
        {},
    ),
    "torch-PPO-curiosity": ("masked", "Discrete", {"custom_model": "maskedwithcentralcritic"}, CURIOUS),
    "torch-DQN-trunk": ("Discrete", "Discrete", {"custom_model": "trunk"}, {"hiddens": [9], "num_atoms": 3}),
    "torch-SAC-trunk": ("vector", "bounded Box", {}, SAC_ACTOR),
    "tf-PPO-mask": ("masked", "Discrete", {"custom_model": "masked"}, {}),
    "tf-PPO-lstm": ("vector", "bounded Box", {"custom_model": "lstm"}, FILTERED),
    "tf-PPO-wrapped": ("vector", "Discrete", {"custom_model": "trunk", **LSTM}, {}),
    "tf-PPO-curiosity": ("masked", "Discrete", {"custom_model": "masked"}, CURIOUS),
    "tf-PPO-re3": ("masked", "Discrete", {"custom_model": "masked"}, RE3),
    "tf-DQN-trunk": ("vector", "Discrete", {"custom_model": "trunk"}, {"hiddens": [9]}),
    "tf-SAC-trunk": ("vector", "bounded Box", {}, SAC_ACTOR),
    "tf2-PPO-lstm": ("vector", "Discrete", {"custom_model": "lstm"}, {}),
    "tf2-PPO-curiosity": ("masked", "Discrete", {"custom_model": "masked"}, CURIOUS),
    "module-PPO-DoublingCatalog": ("vector", "sorted Dict", {"use_lstm": True, "lstm_cell_size": 6}, {}),
    "module-PPO-ActionMaskingTorchRLModule": ("masked module", "Discrete", {}, {}),
    "module-PPO-LSTMContainingRLModule": (
        "vector",
        "Discrete",
        {"lstm_cell_size": 6, "dense_layers": [5, 7]},
        {},
    ),
    "module-PPO-TinyAtariCNN": ("small image", "Discrete", {"conv_filters": TINY_FILTERS}, {}),
    "torch-PPO-example": (
        "masked module",
        "Discrete",
        {"custom_model": f"{MASKING}.TorchActionMaskModel"},
        {},
    ),
    "tf-PPO-example": ("masked module", "Discrete", {"custom_model": f"{MASKING}.ActionMaskModel"}, {}),
    "module-DQN-DoublingQCatalog": ("vector", "Discrete", {}, {}),
    "module-SAC-DoublingSacCatalog": ("vector", "bounded Box", {}, {}),
}


def make(name):
    from drawn import case, space_table
    from release import DEFAULT, default_config
    from scripted import box

    mask, vector = box(0, 1, (4,)), box(-2, 2, (5,))
    space_table.OBSERVATIONS["masked"] = space_table.keyed(
        action_mask=mask, other=box(0, 1, (2,)), own=vector
    )
    space_table.OBSERVATIONS["masked module"] = space_table.keyed(action_mask=mask, observations=vector)
    space_table.OBSERVATIONS["small image"] = box(-1, 1, (11, 11, 2))
    case.LARGEST = np.inf  # Masked logits are huge.
    (framework, algorithm, theme), (observed, acted, model, config) = name.split("-"), CASES[name]
    file = {"torch": "torch_models", "module": "modules"}.get(framework, "tf_models")
    code = importlib.import_module(file)
    model = {"fcnet_hiddens": [10, 8], "max_seq_len": 4, **model}
    if theme == "cnn":
        model["custom_model_config"] = {"activation": code.nn.LeakyReLU}
    known = default_config(algorithm)
    options = {
        "algorithm": algorithm,
        "framework": "torch" if framework == "module" else framework,
        "stack": "module" if framework == "module" else "policy",
        "theme": theme,
        "policies": {DEFAULT: {"observation": observed, "action": acted, "model": model}},
        "config": {key: value for key, value in config.items() if known.get(key, -1) != -1},
        "connectors": [],
        "model_config_class": False,
        "subclass": False,
        "saved": "trial" if case.RELEASE < (2, 7) else "bare",
    }
    if framework == "module":
        from ray.rllib.core.rl_module.rl_module import RLModuleSpec

        role = "catalog_class" if "Catalog" in theme else "module_class"
        case.configure = with_spec(RLModuleSpec(**{role: getattr(code, theme)}))
    else:
        case.configure = with_spec(None)
    folder = Path("cases", name).resolve()
    shutil.rmtree(folder, ignore_errors=True)
    write_case = case.record.write_case
    case.record.write_case = lambda *given, **facts: write_case(
        *given, **without_classes(facts), code=file + ".py"
    )
    try:
        case.make(options, folder)
    finally:
        case.record.write_case = write_case
    shutil.copy(code.__file__, folder)


def without_classes(facts):
    return json.loads(json.dumps(facts, default=str))


def with_spec(spec):
    from drawn.configure import configure

    def configure_with_spec(options):
        kind, config = configure(options)
        return kind, config.rl_module(rl_module_spec=spec) if spec else config

    return configure_with_spec


def main(names):
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then takes loopback for its address.
    import ray
    import release

    sys.path.insert(0, str(MODELS))
    if names[0].startswith("tf2"):
        release.tensorflow().enable_eager_execution()
    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    failures = 0
    for name in names:
        try:
            make(name)
        except Exception:
            traceback.print_exc()
            print("FAILED", name)
            failures += 1
    return failures


if __name__ == "__main__":
    status = main(sys.argv[1:])
    sys.stdout.flush()
    os._exit(status)
