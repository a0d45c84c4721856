"""A policy whose network is the user's code: what goes into its trace, and what is made of the result."""

import os
from typing import Any

import msgspec
import numpy as np

from rlexport.errors import Error, listing
from rlexport.exporter.frontends.rllib.acting_copies import acting_copies
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES
from rlexport.exporter.frontends.rllib.checkpoint.stored import Container
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.custom_parts import custom_parts
from rlexport.exporter.frontends.rllib.guest_values import plain_value
from rlexport.exporter.frontends.rllib.key_orders import assume_orders, orders_for_code
from rlexport.exporter.frontends.rllib.policy_stack.continuous_control import sac_distribution
from rlexport.exporter.frontends.rllib.policy_stack.exploration import exploration_tensors
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.recurrent import previous_actions
from rlexport.exporter.frontends.rllib.shared_layers import GREEDY, action_count
from rlexport.exporter.frontends.rllib.versions import ALWAYS_HAS_LENGTHS, parse_version
from rlexport.exporter.graph.distributions import ActionDistribution, raw_action
from rlexport.exporter.graph.layers import scalar
from rlexport.exporter.graph.nodes import Node, cast, flatten, reshape
from rlexport.exporter.graph.recurrent import previous_reward
from rlexport.exporter.graph.transforms import Feature, Features, members, space_of
from rlexport.exporter.safe_load.stubs import class_name
from rlexport.exporter.tracing.tracer import in_worker, sampler_inputs, trace
from rlexport.formats.spaces import Box, Dict, MultiBinary, Space, Tuple, leaves, nest, tensor_dtype
from rlexport.formats.spec import Layer
from rlexport.isolation.guest.configs import NAME, OBJECT, SPACE
from rlexport.isolation.guest.project.code import DEFAULTS_WERE_USED
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.guest.tracing.messages import SAMPLER, Member, TraceRequest, TraceResult

_TRACED_FAMILIES = ("actor-critic", "policy-gradient", "dqn", "simple-q", "sac")
_MODULE_DISTRIBUTIONS: dict[str | None, ActionDistribution] = {
    "gaussian": ActionDistribution(),
    "squashed-gaussian": ActionDistribution("squashed-gaussian", squashes_mode=False),
}
_KEPT_TYPES = ("bool", "int32")  # A graph's input has them as int64, and a model may count on its own.
_NARROW_TYPES = ("int8", "int16", "float16")


def custom_network(
    context: Context,
    framework: str,
    features: Features,
    inputs: ModelInput | None,
    spaces: tuple[Space, Space],
    wrapped: bool,
) -> Network:
    """Trace the user's model, and return it as the policy's network.

    `inputs` is None behind connectors. `wrapped`: whether Atari wrappers took the preprocessor's place.
    """
    stored, settings, space = context.stored, context.settings, spaces[1]
    family = FAMILIES[settings.algorithm]
    _require_traceable(context, framework)
    distribution = ActionDistribution()
    if family in ("dqn", "simple-q"):
        action_count(space)  # Refuses other spaces, for which Q-values would pass as the action itself.
        distribution = GREEDY
    elif family == "sac":
        squashed = _MODULE_DISTRIBUTIONS["squashed-gaussian"] if isinstance(space, Box) else distribution
        distribution = squashed if stored.module_class else sac_distribution(settings, space)
    config = model_config(context)
    given = {
        "obs": features,
        "parts": inputs.parts if inputs and isinstance(inputs.space, Dict | Tuple) else None,
    }
    orders, guessed = orders_for_code(context, given)
    nodes = nests.reordered(nests.apply(_model_node, given), orders)
    nodes["reward"] = inputs.reward if inputs else previous_reward()
    if nodes["parts"] is None:
        del nodes["parts"]
    custom: dict[str, str | None] = {}
    if not stored.module_class:
        nodes["previous_action"] = _previous_action(context, space)
        nodes[SAMPLER] = sampler_inputs()
        shared = settings.get("vf_share_layers")  # PPO once had its own, which overrode the model's.
        config["model"]["vf_share_layers"] = (
            shared if isinstance(shared, bool) else settings.flag("model.vf_share_layers")
        )
        wrapped = wrapped or bool(config["model"].pop("custom_preprocessor", None))  # It is applied already.
        custom = {**custom_classes(config)} or {"model.custom_model": None}
    # Only the user's own distribution gives a MultiBinary action.
    has_built_in = not any(isinstance(leaf, MultiBinary) for _, leaf in leaves(space))
    request = TraceRequest(
        code=list(context.options.code or ()),
        framework=framework,
        family=family,
        policy_id=context.policy_id,
        weights=stored.weights,
        spare=_spare_tensors(context, framework),
        has_one_model=_has_one_model(context),
        recorded_classes=sorted(set().union(*_recorded_classes(context).values())),
        config=config,
        custom=custom,
        module_class=stored.module_class or "",
        catalog_class=stored.catalog_class or "",
        observation_space=msgspec.to_builtins(inputs.space if inputs else spaces[0]),
        model_space=msgspec.to_builtins(_model_space(context, features)),
        action_space=msgspec.to_builtins(space),
        num_outputs=distribution.width(space) if has_built_in else 0,
        guessed_orders=guessed,
        wrapped=wrapped,
        sees_previous_step=not stored.is_migrated,
        always_has_lengths=_always_has_lengths(context, framework),
        preprocessed=bool(inputs and inputs.whole) and not settings.flag("_disable_preprocessor_api"),
        dtypes=_own_dtypes(given, _KEPT_TYPES),
        narrow_dtypes=_narrow_dtypes(given, inputs),
    )
    if stored.container:
        _add_container(request, stored.container)
        request.policy_ids = [*context.checkpoint.policies, *context.checkpoint.unread_policies]
    if stored.module_class:
        request.inference_only, request.guesses_copy = acting_copies(context)
    outputs, result = trace(in_worker("trace", context.options.python), request, nodes, spaces)
    _take_notes(context, result)
    if result.depends_on_order:
        assume_orders(context, given, guessed, "The model")
    return _network(outputs, _MODULE_DISTRIBUTIONS.get(result.distribution, distribution), space)


def _own_dtypes(given: Any, wanted: tuple[str, ...]) -> dict[nests.Path, str]:
    """Return the type in which RLlib gives each member, where it is one of these and the graph's input has another."""
    found = {}
    for path, item in nests.flatten(given).items():
        dtype = "int8" if isinstance(item.leaf, MultiBinary) else getattr(item.leaf, "dtype", None)
        if dtype in wanted and item.node.dtype == tensor_dtype(item.leaf):
            found[path] = str(dtype)
    return found


def _narrow_dtypes(given: Any, inputs: ModelInput | None) -> dict[nests.Path, str]:
    if inputs is None or inputs.whole is None:
        return _own_dtypes(given, _NARROW_TYPES)
    # The preprocessor leaves a Box as it is, and makes float32 of the rest.
    is_box = isinstance(inputs.parts, Feature) and isinstance(inputs.parts.leaf, Box)
    return _own_dtypes({"obs": inputs.parts}, (*_KEPT_TYPES, *_NARROW_TYPES)) if is_box else {}


def _always_has_lengths(context: Context, framework: str) -> bool:
    views = context.settings.stated("_use_trajectory_view_api")  # An option until it was the only way.
    if framework == "torch" and isinstance(views, bool):
        return not views
    return context.settings.is_always(ALWAYS_HAS_LENGTHS[framework])


def _add_container(request: TraceRequest, container: Container) -> None:
    """Ask for the whole MultiRLModule. Each tensor's name then starts with its module's id."""
    request.container_class = container.class_name
    request.container_config = plain_value(container.model_config or {}, "the MultiRLModule's model_config")
    request.weights = {}
    for name, module in container.modules.items():
        request.members[name] = Member(
            module_class=module.module_class or "",
            catalog_class=module.catalog_class or "",
            model_config=plain_value(module.model_config or {}, "model"),
            observation_space=msgspec.to_builtins(module.model_observation_space),
            action_space=msgspec.to_builtins(module.model_action_space),
        )
        weights = module.weights if isinstance(module.weights, dict) else {}
        request.weights |= {f"{name}.{key}": array for key, array in weights.items()}
    request.members[request.policy_id].model_config = request.config["model"]


def _require_traceable(context: Context, framework: str) -> None:
    stored, settings = context.stored, context.settings
    family = FAMILIES[settings.algorithm]
    if stored.weights is None:
        raise Error("no-weights", "The checkpoint holds no weights for this policy.")
    refusals = {
        f"under {settings.algorithm}": family not in _TRACED_FAMILIES,
        "whose weights are one positional vector": isinstance(stored.weights, np.ndarray),
        "that is a TensorFlow RLModule": bool(stored.module_class) and framework != "torch",
        "with DQN's noisy layers": family == "dqn" and not stored.module_class and settings.flag("noisy"),
        "with a custom action distribution under DQN or SAC": family in ("dqn", "sac")
        and bool(settings.get("model.custom_action_dist", None)),
    }
    for what, applies in refusals.items():
        if applies:
            names = listing(name for _, name in custom_parts(context))
            raise Error("unsupported", f"A custom model ({names or '--code'}) {what} is not supported.")


def _spare_tensors(context: Context, framework: str) -> str:
    """Return a pattern for the stored tensors that the model need not have: a target's, and the exploration's."""
    torch, tensorflow = exploration_tensors(context)
    if framework == "torch":
        return torch
    algorithm = context.settings.algorithm
    has_targets = FAMILIES[algorithm] in ("dqn", "simple-q", "sac") or algorithm == "APPO"
    return ".*" if has_targets else tensorflow


def _has_one_model(context: Context) -> bool:
    """Return whether a class that the user names can only be meant for this policy's."""
    return all(len(names) == 1 for names in _recorded_classes(context).values())


def _recorded_classes(context: Context) -> dict[str, set[str]]:
    """Return, for each part of a model, what the policies that are converted call its class."""
    found: dict[str, set[str]] = {}
    for policy_id in context.options.policies or context.checkpoint.policies:
        stored = context.checkpoint.policies[policy_id]
        parts = [("RLModule", stored.module_class), ("Catalog", stored.catalog_class)]
        for section in map(stored.config.get, ("model", *_SECTIONS[0])):
            options = section if isinstance(section, dict) else {}
            parts += [(option, class_name(options.get(option))) for option in _CLASS_OPTIONS]
        for part, name in parts:
            if name:
                found.setdefault(part, set()).add(name)
    return found


def _model_node(feature: Feature) -> Node:
    """Return a feature's node as the model takes it.

    RLlib gives a model no float64.
    """
    return cast(feature.node) if feature.node.dtype == "float64" else feature.node


def _model_space(context: Context, features: Features) -> Space:
    """Return the observation space that an RLModule is built with.

    A module that keeps only a member of its Dict, as action masking does, saves that member's space.
    """
    recorded = context.stored.model_observation_space
    shapes = [member.node.shape for member in members(features)]
    if recorded and [leaf.shape for _, leaf in leaves(recorded, sort=True)] == shapes:
        return recorded
    return space_of(features)


def _previous_action(context: Context, space: Space) -> Any:
    """Return the previous action as the sampler has it: raw, and flat if the space is nested."""
    flat = flatten(previous_actions(space, 1, one_hot=False))
    if isinstance(space, Dict | Tuple) and not context.settings.flag("_disable_action_flattening", False):
        return flat
    parts, start = {}, 0
    for path, leaf in leaves(space, sort=True):
        raw = raw_action(path, leaf)
        parts[path] = cast(reshape(flat[start : start + raw.size], *raw.shape), raw.dtype)
        start += raw.size
    return nest(space, (parts[path] for path, _ in leaves(space)))


def note_environment(context: Context, assumptions: list[tuple[str, str]], traced_under: str | None) -> None:
    """Note how the environment that ran the user's code differs from the one that trained it."""
    for message, settle in assumptions:
        if settle != DEFAULTS_WERE_USED or context.settings.stated("code_defaults") is not True:
            context.notes.assume(message, settle)
    trained = str(context.options.settings.get("ray_version") or context.checkpoint.ray_version or "")
    if traced_under and trained and parse_version(traced_under)[:2] != parse_version(trained)[:2]:
        context.notes.assume(
            f"The code was trained under Ray {trained} and traced under {traced_under}. What it uses of RLlib is "
            "assumed to compute the same in both.",
            "--python PATH",
        )


def _take_notes(context: Context, result: TraceResult) -> None:
    settings, notes = context.settings, context.notes
    if not (settings.recorded or context.stored.module_class or settings.is_given("model.custom_model")):
        notes.assume(
            "Nothing records the model's config, so the code got RLlib's defaults for all that --set does not give.",
            "--set model.custom_model=NAME",
        )
    if result.depends_on_copy:
        notes.assume(
            "The module acts otherwise when it is built for inference only, and no config says how it acted. It is "
            "assumed to be built so, as an EnvRunner's is unless a MultiRLModuleSpec lists it in a multi-agent run.",
            "--set inference_only=true",
        )
    if result.uses_unsent and not settings.is_given("inference_only"):
        notes.assume(
            "The module acts through a layer that its get_non_inference_attributes names. RLlib sends no EnvRunner "
            "that layer's weights, so in training it acted with untrained ones, which are not saved. Here it acts "
            "with the Learner's, and so gives other actions than in training.",
            "--set inference_only=false",
        )
    if place := result.graph.unfollowed_write:
        notes.assume(
            f"The model writes in place to a view at {os.path.basename(place)}, and a trace before torch 2 loses that "
            "write for the tensor that was viewed. No sample shows a difference, so that is assumed not to matter.",
            "torch 2, or code that uses torch.where",
        )
    note_environment(context, result.assumptions, result.ray_version)
    in_module = context.stored.module_class or context.stored.is_migrated
    rule = "module_acts_in_eval_mode" if in_module else "torch_policy_acts_in_eval_mode"
    if result.depends_on_mode and not settings.rule(rule):
        notes.deviate(
            "This RLlib acts with the model in training mode, so with dropout and each batch's own statistics. "
            "Here it is in evaluation mode."
        )


def _network(outputs: dict[nests.Path, Node], distribution: ActionDistribution, space: Space) -> Network:
    dist_inputs, value = outputs["dist_inputs",], outputs.get(("value",))
    dist_inputs = cast(dist_inputs)
    dist_inputs.layer = Layer("model", "traced", dist_inputs.shape)
    actions = {path[1:]: node for path, node in outputs.items() if path[0] == "action"}
    if actions:
        wanted = {path: raw_action(path, leaf) for path, leaf in leaves(space)}
        sizes = [{path: node.size for path, node in side.items()} for side in (actions, wanted)]
        if sizes[0] != sizes[1]:
            raise Error(
                "unsupported", f"The model's actions have the sizes {sizes[0]}, which does not fit {space}."
            )
        chosen = {
            raw.name: cast(reshape(actions[path], *raw.shape), raw.dtype) for path, raw in wanted.items()
        }
        distribution = ActionDistribution("deterministic", traced=chosen)
    elif dist_inputs.size != distribution.width(space):
        raise Error(
            "mismatch",
            f"The model gives {dist_inputs.size} numbers, and the distribution for {space} takes "
            f"{distribution.width(space)}.",
        )
    return Network(dist_inputs, scalar(cast(value)) if value and value.size == 1 else None, distribution)


# What RLlib reads while it builds a model. SAC's sections were renamed, so each goes under both names.
_KEYS = (
    "model", "hiddens", "dueling", "num_atoms", "noisy", "sigma0", "v_min", "v_max", "exploration_config",
    "twin_q", "initial_alpha", "target_entropy", "use_state_preprocessor",
)  # fmt: skip
_SECTIONS = (("policy_model", "policy_model_config"), ("Q_model", "q_model_config"))
_CLASS_OPTIONS = ("custom_model", "custom_action_dist")


def model_config(context: Context) -> dict[str, Any]:
    """Return the stored model options with --set over them. The worker adds its RLlib's defaults."""
    stored = context.stored
    config = {key: plain_value(stored.config[key], key) for key in _KEYS if key in stored.config}
    if stored.model_config is not None or not isinstance(config.get("model"), dict):
        config["model"] = plain_value(stored.model_config or {}, "model")
    for key in stored.disputed:  # The user's code may read any of them.
        context.settings.get(key, None)
    for names in _SECTIONS:
        sections = [stored.config[name] for name in names if isinstance(stored.config.get(name), dict)]
        config |= dict.fromkeys(names, plain_value(sections[-1] if sections else {}, names[0]))
    for key, value in context.options.settings.items():
        *parents, last = key.split(".")
        if key.partition(".")[0] in (*_KEYS, *config) and context.settings.is_given(key):
            place = config
            for parent in parents:
                if not isinstance(place.get(parent), dict) or place[parent].keys() & {NAME, OBJECT, SPACE}:
                    place[parent] = {}
                place = place[parent]
            place[last] = plain_value(value, key)
    return config


def custom_classes(config: dict[str, Any]) -> dict[str, str]:
    """Return what the config calls each of the user's classes, by dotted key."""
    sections = ("model", *(name for names in _SECTIONS for name in names))
    options = {f"{name}.{option}": config[name].get(option) for name in sections for option in _CLASS_OPTIONS}
    return {
        key: str(value[NAME][0] if isinstance(value, dict) and NAME in value else value)
        for key, value in options.items()
        if value
    }
