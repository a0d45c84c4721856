"""The built-in env-to-module connectors, in their stored order."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.checkpoint.stored import Connector
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.filters import apply_filter
from rlexport.exporter.frontends.rllib.settings import ABSENT, whole
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.transforms import (
    Feature,
    Features,
    Transform,
    apply_transforms,
    flatten_observation,
    members,
    observed,
    previous_actions_and_rewards,
    stack_frames,
)
from rlexport.formats.spaces import Array, Box, Discrete, Space, SpacePair, leaves

_FILTER_CLIP = 10  # MeanStdFilter's default.
_COPIES_OBSERVATION = "AddObservationsFromEpisodesToBatch"
# These move data about and change none of it. Actions are scaled in `scaling`.
_PLUMBING = {
    _COPIES_OBSERVATION, "AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch", "AgentToModuleMapping",
    "BatchIndividualItems", "NumpyToTensor", "WriteObservationsToEpisodes", "AddIsFirstsToBatch", "GetActions",
    "TensorToNumpy", "UnBatchToIndividualItems", "ModuleToAgentUnmapping", "RemoveSingleTsTimeRankFromBatch",
    "NormalizeAndClipActions", "ListifyDataForVectorEnv",
}  # fmt: skip


@dataclass(frozen=True)
class _Pipeline:
    context: Context
    agent: str | None
    action_space: Space
    training: dict[str, Array]

    def argument(self, connector: Connector, name: str, default: Any) -> Any:
        """Return a connector's argument, from --set or the checkpoint.

        Some releases saved the connectors without their arguments.
        """
        key = f"connectors.{name}"
        value = self.context.settings.get(key, connector.arguments.get(name))
        if value is not None or name in connector.arguments:
            return value
        if default is ABSENT:
            raise Error(
                "needs-settings",
                f"This release did not save {_kind(connector)}'s {name}. Give --set {key}=N.",
            )
        return default


def _kind(connector: Connector) -> str:
    return connector.name.rpartition(".")[2].lstrip("_")


def is_built_in(connector: Connector) -> bool:
    return connector.name.startswith("ray.rllib.") and _kind(connector) in {*_PLUMBING, *_STEPS}


def module_input(
    context: Context, spaces: SpacePair, agent: str | None, training: dict[str, Array]
) -> Features:
    """Return what the module gets of an agent's observation, after the connectors."""
    features = apply_transforms(observed(spaces[0]), _transforms(context, spaces[1], agent, training))
    _check_input(context, features)
    return features


def _transforms(
    context: Context, action_space: Space, agent: str | None, training: dict[str, Array]
) -> list[Transform]:
    """Return a transform for each connector that changes the observation."""
    pipeline, transforms = _Pipeline(context, agent, action_space, training), list[Transform]()
    in_batch = None
    for connector in _in_order(context):
        kind = _kind(connector)
        if kind in _STEPS:
            # Once the batch has the observation, a connector that edits the episode no longer reaches the module.
            edits_batch = kind != "MeanStdFilter" and not context.settings.rule("connectors_edit_episodes")
            if in_batch == "FrameStacking" or (in_batch and (kind == "FrameStacking" or not edits_batch)):
                raise Error("unsupported", f"The connector {kind} after {in_batch} is not supported.")
            transforms.append(partial(_STEPS[kind], pipeline, connector))
        if kind in (_COPIES_OBSERVATION, "FrameStacking"):
            in_batch = in_batch or kind
    return transforms


def _in_order(context: Context) -> list[Connector]:
    stored = context.stored
    if stored.observation_connectors is None:
        _require_no_connectors(context)
        return []
    if stored.connectors_in_order:
        return stored.observation_connectors
    steps = {_kind(item): item for item in stored.observation_connectors if _kind(item) in _STEPS}
    order = list(_STEPS)
    if "MeanStdFilter" in steps:
        # The statistics have the shape of what the filter saw.
        means = (
            next(iter(steps["MeanStdFilter"].filters.values())).means
            if steps["MeanStdFilter"].filters
            else []
        )
        space = stored.model_observation_space
        if not (len(means) == 1 and isinstance(space, Box) and means[0].shape == space.shape):
            after_history = len(means) > len(list(leaves(stored.observation_space or Discrete(1))))
            order.insert(1 if after_history else 0, order.pop(2))
    return [steps[kind] for kind in order if kind in steps]


def _require_no_connectors(context: Context) -> None:
    settings = context.settings
    if settings.is_given("env_to_module_connector") and settings.stated("env_to_module_connector") is None:
        return
    if maker := context.stored.config.get("_env_to_module_connector"):
        raise Error(
            "unsupported",
            f"The policy had env-to-module connectors, made by {brief(maker)}, and these files don't hold them. "
            "If you apply them to the observations yourself, say so with --set env_to_module_connector=null.",
        )
    if not settings.recorded:
        space = context.stored.model_observation_space
        clipped = isinstance(space, Box) and (space.low, space.high) == (-_FILTER_CLIP, _FILTER_CLIP)
        evidence = (
            f" But its observation space is {space}, which is what a MeanStdFilter gives, and then its actions "
            "are wrong without that filter."
        )
        context.notes.assume(
            "A module saved alone records no connectors, so none are assumed: it gets observations unchanged."
            f"{evidence if clipped else ''} If the run had any, convert the algorithm's whole checkpoint.",
            "--set env_to_module_connector=null",
        )


def _check_input(context: Context, features: Features) -> None:
    """Refuse features that don't have the shapes of the observation space that the module recorded."""
    space = context.stored.model_observation_space
    found = [member.node.shape for member in members(features)]
    expected = [leaf.shape for _, leaf in leaves(space, sort=True)] if space else found
    # An action-masking module saves only the member that its encoder takes.
    parts = (
        [[leaf.node.shape for leaf in members(part)] for part in features.values()]
        if isinstance(features, dict)
        else []
    )
    if expected not in (found, *parts):
        raise shape_mismatch(
            "the module", f"the observation space {space}", f"shapes of {found} after the connectors"
        )


def _flatten(pipeline: _Pipeline, connector: Connector, features: Features) -> Features:
    only = connector.arguments.get("agent_ids")
    if only is not None and pipeline.agent is not None and pipeline.agent not in map(str, only):
        return features
    if (removed := connector.arguments.get("keys_to_remove")) and isinstance(features, dict):
        features = {key: item for key, item in features.items() if key not in removed}
    return flatten_observation(features)


def _filter(pipeline: _Pipeline, connector: Connector, features: Features) -> Features:
    stored = connector.filters.get(pipeline.agent, connector.filters.get(None))
    if stored is None:
        whose = "" if pipeline.agent is None else f" for the agent {brief(pipeline.agent)}"
        raise Error("no-weights", f"The checkpoint's MeanStdFilter has no statistics{whose}.")
    again = sum(name.endswith(".count") for name in pipeline.training)
    return apply_filter(features, stored, pipeline.context, pipeline.training, "filter" + "_again" * again)


def _stack_frames(pipeline: _Pipeline, connector: Connector, features: Features) -> Features:
    if not isinstance(features, Feature) or len(features.node.shape) != 3:
        raise Error("unsupported", "FrameStacking is supported for an image with its channels last.")
    channels = features.node.shape[-1]
    stacked = pipeline.context.stored.model_observation_space
    implied = stacked.shape[-1] // channels if isinstance(stacked, Box) and stacked.shape else ABSENT
    count = whole("num_frames", pipeline.argument(connector, "num_frames", implied))
    return stack_frames(features, count)


def _add_history(pipeline: _Pipeline, connector: Connector, features: Features) -> Features:
    actions, rewards = (
        whole(name, pipeline.argument(connector, name, ABSENT), least=0)
        for name in ("n_prev_actions", "n_prev_rewards")
    )
    history = previous_actions_and_rewards(pipeline.action_space, actions, rewards)
    return {"_orig_obs": features, **{f"prev_n_{name}": feature for name, feature in history.items()}}


# In the order that is taken where the files record none.
_STEPS = {
    "PrevActionsPrevRewards": _add_history,
    "FlattenObservations": _flatten,
    "MeanStdFilter": _filter,
    "FrameStacking": _stack_frames,
}
