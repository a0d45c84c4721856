"""From the environment's observation to a ModelV2's input: preprocessor, then filter."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES
from rlexport.exporter.frontends.rllib.checkpoint.stored import Filter
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.filters import apply_filter
from rlexport.exporter.frontends.rllib.key_orders import as_returned
from rlexport.exporter.frontends.rllib.policy_stack.dict_order import in_slots
from rlexport.exporter.frontends.rllib.settings import ABSENT
from rlexport.exporter.graph.nodes import Node, apply, cast, clip, literal, reshape
from rlexport.exporter.graph.recurrent import previous_reward
from rlexport.exporter.graph.transforms import (
    Feature,
    Features,
    Transform,
    apply_transforms,
    concatenate,
    encoded,
    map_features,
    members,
    numbers,
    observed,
    space_of,
)
from rlexport.exporter.safe_load.stubs import class_name, short_name
from rlexport.formats.spaces import Array, Box, Discrete, MultiDiscrete, Space

CONNECTORS = {
    "ClipRewardAgentConnector", "ObsPreprocessorConnector", "MeanStdObservationFilterAgentConnector",
    "ConcurrentMeanStdObservationFilterAgentConnector", "StateBufferConnector", "ViewRequirementAgentConnector",
    "ConvertToNumpyConnector", "NormalizeActionsConnector", "ClipActionsConnector", "ImmutableActionsConnector",
}  # fmt: skip
_RAM, _SCREEN = (128,), (210, 160, 3)


@dataclass(frozen=True)
class ModelInput:
    space: Space  # The environment's, or that of a custom preprocessor's output.
    parts: Features  # What a model finds under "obs": nested again, if the preprocessor flattened it.
    whole: Node | None  # As one tensor. None for a nested or discrete observation with the preprocessor off.
    reward: Node


def model_input(context: Context, space: Space, wrapped: bool, training: dict[str, Array]) -> ModelInput:
    """Apply RLlib's preprocessor and filter to the observation.

    `wrapped` says that RLlib's Atari wrappers take the preprocessor's place.
    """
    _require_no_observation_function(context)
    parts, stored_filter = as_returned(observed(space)), _filter(context)
    preprocesses = not wrapped and _preprocesses(context)
    if preprocesses and (name := preprocessor_name(context)):
        if context.options.after not in (name, short_name(name)):
            from rlexport.exporter.frontends.rllib import custom_steps

            parts = custom_steps.preprocessor(context, name, parts)
        space = space_of(parts)
    elif preprocesses:
        preprocessor = partial(map_features, change=partial(_preprocess, context))
        parts = apply_transforms(parts, [partial(in_slots, context, space), preprocessor])
    is_joined, slots = preprocesses and not isinstance(parts, Feature), members(parts, sort=False)
    transforms: list[Transform] = []
    if is_joined:
        wide = stored_filter and any(slot.node.dtype == "float64" for slot in slots)
        dtype = context.settings.rule("flat_observation_dtype") if wide else "float32"
        transforms.append(partial(concatenate, dtype=dtype))
    if stored_filter:
        transforms.append(partial(apply_filter, stored=stored_filter, context=context, training=training))
    result = apply_transforms(parts, transforms)
    whole = members(result)[0].node
    if not is_joined:
        is_plain = isinstance(result, Feature) and (
            preprocesses or not isinstance(result.leaf, Discrete | MultiDiscrete)
        )
        return ModelInput(space, result, whole if is_plain else None, _reward(context))
    pieces = dict(zip(map(id, slots), _pieces(whole, slots), strict=True))
    return ModelInput(space, map_features(parts, lambda slot: pieces[id(slot)]), whole, _reward(context))


def connected_input(features: Features) -> ModelInput:
    """Return the input of a ModelV2 inside an RLModule, where connectors take the preprocessor's place."""
    if not (isinstance(features, Feature) and isinstance(features.leaf, Box)):
        raise Error("unsupported", "ModelV2ToRLModule is supported where its connectors give it one Box.")
    return ModelInput(features.leaf, features, features.node, previous_reward())


def preprocessor_name(context: Context) -> str | None:
    """Return what the config calls the user's preprocessor, which takes the place of RLlib's."""
    has_module = context.stored.module_class or context.stored.is_migrated
    value = None if has_module else context.settings.get("model.custom_preprocessor", None)
    return class_name(value) if value else None


def _require_no_observation_function(context: Context) -> None:
    settings = context.settings
    if function := settings.get("observation_fn", settings.get("multiagent.observation_fn", None)):
        raise Error(
            "unsupported",
            f"RLlib passed the observations through the observation_fn {brief(function)}, which is code. "
            "If you apply it to them yourself, say so with --set observation_fn=null.",
        )


def _preprocesses(context: Context) -> bool:
    settings, connectors = context.settings, context.stored.observation_connectors
    if connectors is not None:
        return any(connector.name == "ObsPreprocessorConnector" for connector in connectors)
    if FAMILIES[settings.algorithm] == "evolution":
        return True
    if context.sampler_setting("preprocessor_pref") is None and settings.rule(
        "no_preference_disables_preprocessor"
    ):
        return False
    return not context.sampler_setting("_disable_preprocessor_api")


def _preprocess(context: Context, feature: Feature) -> Feature:
    """Apply the preprocessor for one member.

    RLlib chooses by shape alone, whatever the environment.
    """
    settings, leaf = context.settings, feature.leaf
    if isinstance(leaf, Discrete):
        return numbers(
            encoded(feature, respects_start=not leaf.start or settings.rule("one_hot_respects_start"))
        )
    if isinstance(leaf, MultiDiscrete) and settings.rule("one_hot_multi_discrete"):
        return numbers(encoded(feature))
    if leaf.shape == _SCREEN:
        raise Error(
            "unsupported",
            f"RLlib resized the {_SCREEN} observation with OpenCV or with scikit-image (GenericPixelPreprocessor). "
            "The two give very different inputs, and the checkpoint does not say which it was.",
        )
    if leaf.shape == _RAM:
        values = cast(feature.node)
        if isinstance(leaf, Box) and leaf.dtype == "uint8" and settings.rule("ram_subtraction_wraps"):
            return numbers(apply("Mod", values + 128, literal(256, "float32"), fmod=1) / 128)
        return numbers((values - 128) / 128)
    if isinstance(leaf, MultiDiscrete):
        return Feature(feature.node, Box(leaf.shape, "int64"))
    return feature


def _pieces(whole: Node, slots: list[Feature]) -> Iterator[Feature]:
    start = 0
    for slot in slots:
        yield dataclasses.replace(slot, node=reshape(whole[start : start + slot.node.size], *slot.node.shape))
        start += slot.node.size


def _filter(context: Context) -> Filter | None:
    stored = context.stored
    if stored.observation_connectors is not None:
        return next(
            (item.filters[None] for item in stored.observation_connectors if None in item.filters), None
        )
    stated = ABSENT if stored.filter else context.settings.stated("observation_filter")
    if stated is ABSENT and context.checkpoint.layout == "weights":
        context.notes.assume(
            "Bare weights hold no observation filter, so none is assumed. If the run had one, convert its "
            "checkpoint.",
            "--set observation_filter=NoFilter",
        )
    if stated not in (ABSENT, None, "NoFilter"):
        raise Error(
            "unsupported",
            f"The policy was trained behind the observation_filter {brief(stated)}, whose statistics are not in "
            "these files. Convert the whole checkpoint, with its algorithm_state.pkl.",
        )
    return stored.filter


def _reward(context: Context) -> Node:
    """Return the previous reward as the model sees it.

    Only a connector clips what the model sees. Without one, clipping comes after the episode.
    """
    reward = previous_reward()
    for connector in context.stored.observation_connectors or []:
        if connector.name == "ClipRewardAgentConnector" and connector.arguments.get("sign"):
            reward = apply("Sign", reward)
        elif connector.name == "ClipRewardAgentConnector" and (limit := connector.arguments.get("limit")):
            reward = clip(reward, -float(limit), float(limit))
    return reward
