"""A TorchModelV2 or TFModelV2, built by RLlib's own catalog and called as its policy would."""

from __future__ import annotations

import copy
import importlib
import inspect
from collections.abc import Container
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Callable, Dict, Tuple

from ..configs import merged, revive
from ..errors import Refusal
from ..project import Code
from ..spaces import to_gym
from . import nests
from .messages import SAMPLER, SAMPLER_COLUMNS, TraceRequest
from .traceable import TraceableModel

_Forward = Callable[[Dict[str, Any], Any, Any], Tuple[Any, Any]]
_PREVIOUS = {"prev_actions": "actions", "prev_rewards": "rewards"}


class _Batch(dict):  # type: ignore[type-arg]
    """All that models use of a SampleBatch, whose own constructor does arithmetic on the tensors."""

    is_training = False

    def __init__(self, columns: dict[str, Any], read: set[str]) -> None:
        super().__init__(columns)
        self.read = read

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def copy(self, shallow: bool = True) -> _Batch:
        return _Batch(self, self.read)


def build(request: TraceRequest, code: Code) -> TraceableModel:
    from ray.rllib.models import ModelCatalog

    config, framework = _config(request, code), request.framework
    if framework != "torch":
        _keep_variables_hashable()
    spaces = _observation_space(request, config["model"]), to_gym(request.action_space)
    distribution = None
    if request.family in _HEADS:
        model, forward = _HEADS[request.family](config, spaces)
    else:
        outputs = request.num_outputs
        if config["model"].get("custom_action_dist"):
            distribution, outputs = ModelCatalog.get_action_dist(
                spaces[1], config["model"], framework=framework
            )
        model = forward = ModelCatalog.get_model_v2(*spaces, outputs, config["model"], framework=framework)
    _require_plain_views(model)

    wanted: set[str] | None = None
    has_lengths = request.always_has_lengths and request.family not in _HEADS

    def call(inputs: dict[str, Any], keys: Container[str], read: set[str]) -> tuple[Any, Any]:
        inputs = nests.apply(lambda item: item, inputs)  # Models change the containers that they are given.
        state = list(inputs["state"])
        lengths = _lengths(inputs["obs"], framework) if state or has_lengths else None
        columns = {"obs": inputs["obs"], "is_training": False}
        if request.sees_previous_step:
            columns.update(prev_actions=inputs["previous_action"], prev_rewards=inputs["reward"])
            columns.update((key, item) for key, item in inputs[SAMPLER].items() if key in keys)
            columns.update((f"state_in_{at}", item) for at, item in enumerate(state))
            columns.update({"seq_lens": lengths} if state else {})
        return forward(_Batch(columns, read), state, lengths)

    def step(inputs: dict[str, Any]) -> dict[str, Any]:
        nonlocal wanted, has_lengths
        read = set() if wanted is None else wanted
        # As a policy does, offer each of the sampler's columns once, and keep those that are read.
        if wanted is None:
            with suppress(Exception):  # With rewards there, it may look for a training batch's other columns.
                call(inputs, SAMPLER_COLUMNS, read)
        try:
            dist_inputs, state = call(inputs, read, set())
        except Exception:
            if wanted is not None or has_lengths or len(inputs["state"]):
                raise
            has_lengths = True  # A model that needs them is from a release that gave them.
            try:
                return step(inputs)
            finally:
                has_lengths = wanted is not None
        wanted = read  # Only now, since the model may reject a sample before it has read them.
        action = distribution(dist_inputs, model).deterministic_sample() if distribution else None
        return {"dist_inputs": dist_inputs, "state": state, "action": action}

    value = (lambda _: model.value_function()) if request.family == "actor-critic" else None
    return TraceableModel(model, step, value, list(model.get_initial_state()))


def _keep_variables_hashable() -> None:
    """Turn tensor equality off before Ray 1.13, whose catalog puts variables in a set.

    RLlib does so itself only where it is the first to import TensorFlow.
    """
    import ray
    import tensorflow as tf

    if tuple(int(part) for part in ray.__version__.split(".")[:2]) < (1, 13):
        tf.compat.v1.disable_tensor_equality()


def _config(request: TraceRequest, code: Code) -> dict[str, Any]:
    """Return the config to build the model from.

    RLlib would import a class that the config names, so each is replaced by one from the user's code.
    """
    from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog

    defaults = {"model": MODEL_DEFAULTS}
    if request.family in _HEADS:
        name = request.family
        main = _algorithm_module(name, name)
        maker = getattr(main, f"{name.upper()}Config", None)
        defaults = maker().to_dict() if maker else main.DEFAULT_CONFIG
    config = merged(copy.deepcopy(defaults), revive(request.config, code))
    for key, recorded in request.custom.items():
        section, _, option = key.partition(".")
        is_model = option == "custom_model"
        is_actor = section not in ("Q_model", "q_model_config")
        base = "ModelV2" if is_model else "ActionDistribution"
        found = code.find_class(base, recorded, is_only=request.has_one_model, by_name=is_actor)
        name = "rlexport_" + key.replace(".", "_")
        (ModelCatalog.register_custom_model if is_model else ModelCatalog.register_custom_action_dist)(
            name, found
        )
        config[section][option] = name
    config["framework"] = request.framework
    config["model"]["_disable_preprocessor_api"] = not request.preprocessed
    return config


def _observation_space(request: TraceRequest, model_config: dict[str, Any]) -> Any:
    from ray.rllib.models.preprocessors import get_preprocessor

    space = to_gym(request.observation_space)
    if not request.preprocessed or request.wrapped:
        return space
    flat = get_preprocessor(space)(space, model_config).observation_space
    expected = request.samples["obs"].shape[1:]
    if tuple(flat.shape) != expected:
        raise Refusal(
            "mismatch",
            f"This environment's RLlib preprocesses the observation to {tuple(flat.shape)}, and the one that "
            f"trained the policy to {expected}. Name the training environment with --python PATH.",
        )
    return flat


def _lengths(observation: Any, framework: str) -> Any:
    """Return the sequence lengths.

    Each row is a sequence of one step. Counting any other input's rows would make the graph need it.
    """
    first = next(iter(nests.flatten(observation).values()))
    library = importlib.import_module("torch" if framework == "torch" else "tensorflow")
    rows = first.shape[0] if framework == "torch" else library.shape(first)[0]
    return library.ones([rows], dtype=library.int32)


def _require_plain_views(model: Any) -> None:
    """Refuse a model that looks further back than one step.

    A trajectory view's padding at the start of an episode differs between releases.
    """
    views = getattr(model, "view_requirements", None) or getattr(model, "inference_view_requirements", {})
    for key, view in views.items():
        column, shift = view.data_col or key, str(getattr(view, "shift", 0))
        is_state = column.startswith("state_out") and shift in ("-1", "0")
        is_plain = shift == "1" or (column, shift) in ((key, "0"), (_PREVIOUS.get(key), "-1"))
        if getattr(view, "used_for_compute_actions", True) and not (is_state or is_plain):
            raise Refusal(
                "unsupported",
                f"The model asks for the trajectory view {key!r} ({column} at {shift}). Only the observation, "
                "and the previous step's action, reward and state are supported.",
            )


def _algorithm_module(algorithm: str, name: str) -> Any:
    import ray

    package = "agents" if ray.__version__.startswith(("0.", "1.")) else "algorithms"
    return importlib.import_module(f"ray.rllib.{package}.{algorithm}.{name}")


def _policy(config: dict[str, Any]) -> Any:
    """Return a stand-in with what RLlib's functions need of a policy.

    A real one would build a loss and an optimizer too.
    """
    return SimpleNamespace(config=config, _get_is_training_placeholder=lambda: False)


def _dqn(config: dict[str, Any], spaces: tuple[Any, Any]) -> tuple[Any, _Forward]:
    is_torch, policy = config["framework"] == "torch", _policy(config)
    source = _algorithm_module("dqn", "dqn_torch_policy" if is_torch else "dqn_tf_policy")
    if is_torch:
        model = source.build_q_model_and_distribution(policy, *spaces, config)[0]
    else:
        model = source.build_q_model(policy, *spaces, config)

    def forward(batch: dict[str, Any], state: Any, lengths: Any) -> tuple[Any, Any]:
        if "obs" in inspect.signature(source.compute_q_values).parameters:
            found = source.compute_q_values(policy, model, batch["obs"], explore=False)
            return found[0] if isinstance(found, tuple) else found, []
        found = source.compute_q_values(policy, model, batch, state, lengths, explore=False)
        return found[0], found[3]

    return model, forward


def _sac(config: dict[str, Any], spaces: tuple[Any, Any]) -> tuple[Any, _Forward]:
    model = _algorithm_module("sac", "sac_tf_policy").build_sac_model(_policy(config), *spaces, config)

    def forward(batch: dict[str, Any], state: Any, lengths: Any) -> tuple[Any, Any]:
        features, _ = model(batch, [], None)
        if hasattr(model, "get_action_model_outputs"):
            return model.get_action_model_outputs(features)[0], []
        return model.get_policy_output(features), []

    return model, forward


_HEADS = {"dqn": _dqn, "sac": _sac}
