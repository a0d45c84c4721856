"""The env-to-module connectors, in their stored order. RLlib's own are rows of a table, and others are traced."""

from dataclasses import dataclass, replace
from typing import Any

from rlexport.errors import Error, brief, listing, shell_word
from rlexport.exporter.frontends.rllib.checkpoint.stored import Connector
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.filters import apply_filter
from rlexport.exporter.frontends.rllib.key_orders import as_returned
from rlexport.exporter.frontends.rllib.notes import code_option
from rlexport.exporter.frontends.rllib.settings import ABSENT, setting_text, whole
from rlexport.exporter.frontends.rllib.spaces import given_spaces
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.transforms import (
    Feature,
    Features,
    flatten_observation,
    map_features,
    members,
    observed,
    previous_actions_and_rewards,
    stack_frames,
)
from rlexport.exporter.safe_load.stubs import short_name
from rlexport.formats.spaces import Array, Box, Space, SpacePair, leaves

_FILTER_CLIP = 10  # MeanStdFilter's default.
_COPIES_OBSERVATION = "AddObservationsFromEpisodesToBatch"
# These move data about and change none of it. Actions are scaled in `actions.py`.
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
    return short_name(connector.name).lstrip("_")


def is_built_in(connector: Connector) -> bool:
    return connector.name.startswith("ray.rllib.") and _kind(connector) in {*_PLUMBING, *_STEPS}


def skipped_connectors(context: Context) -> list[Connector]:
    """Return the connectors that the caller applies: those up to the one that --after names, or all."""
    listed, settings = context.stored.observation_connectors or [], context.settings
    if not all(map(is_built_in, listed)) and settings.is_null("env_to_module_connector"):
        return [item for item in _in_order(context) if _changes_observation(item)]
    if not any(context.options.after in (item.name, _kind(item), short_name(item.name)) for item in listed):
        return []
    ordered = _in_order(context)
    named = [context.options.after in (item.name, _kind(item), short_name(item.name)) for item in ordered]
    return ordered[: max((at + 1 for at, is_named in enumerate(named) if is_named), default=0)]


def applied_connectors(context: Context) -> list[Connector]:
    skipped = skipped_connectors(context)
    return [item for item in _in_order(context) if not any(item is other for other in skipped)]


def custom_connectors(context: Context) -> list[Connector]:
    """Return the applied connectors that need the user's code. Their order need not be known."""
    skipped, listed = skipped_connectors(context), context.stored.observation_connectors or []
    return [item for item in listed if not (is_built_in(item) or any(item is other for other in skipped))]


def _changes_observation(connector: Connector) -> bool:
    return _kind(connector) in _STEPS or not is_built_in(connector)


def input_space(context: Context, spaces: SpacePair, agent: str | None) -> Space:
    """Return what the artifact takes: the environment's space, or that of the last skipped connector's output."""
    skipped = [item for item in skipped_connectors(context) if _changes_observation(item)]
    if not skipped:
        return spaces[0]
    if given := given_spaces(context):
        return given[0]
    later = [item for item in applied_connectors(context) if _changes_observation(item)]
    space = context.stored.model_observation_space
    if space and not later:
        return space
    if isinstance(space, Box) and all(is_built_in(item) and item.filters for item in later):
        return Box(space.shape, space.dtype if space.is_float else "float32")
    if context.options.code and len(skipped) == 1 and not is_built_in(skipped[0]):
        from rlexport.exporter.frontends.rllib.custom_steps import declared_space

        return declared_space(context, skipped[0], spaces, agent)
    last = skipped[-1]
    ways = ["give that as the observation space with --spaces FILE"]
    if later:
        ways.append(f"apply the later steps too: --after {shell_word(_kind(later[-1]))}")
    if len(skipped) == 1 and not is_built_in(last):
        ways.insert(0, f"let its code say, which is then not traced: {code_option(last.name)}")
    raise Error(
        "needs-spaces",
        f"Nothing records what {_kind(last)} gives. {ways[0][0].upper()}" + "\nOr ".join(ways)[1:],
    )


def module_input(
    context: Context, spaces: SpacePair, agent: str | None, training: dict[str, Array]
) -> Features:
    """Return what the module gets of an agent's observation, after the connectors."""
    pipeline = _Pipeline(context, agent, spaces[1], training)
    features = observed(input_space(context, spaces, agent))
    if skipped_connectors(context) or not context.stored.has_vector_env:
        features = as_returned(features)  # A vector env gives each dict its space's order.
    kept = features
    in_batch: str | None = None  # The connector that put the observation into the batch.
    history, moved = None, None
    for connector in applied_connectors(context):
        kind = _kind(connector)
        if not is_built_in(connector):
            from rlexport.exporter.frontends.rllib import custom_steps

            if moved:
                raise Error(
                    "unsupported", f"The connector {kind} after {moved} is not supported. Add --after {kind}"
                )
            history = history or custom_steps.History(spaces[1])
            features, edits_batch = custom_steps.observation_connector(
                context, connector, features, history, agent, is_in_batch=bool(in_batch)
            )
            in_batch = in_batch or (kind if edits_batch else None)
        elif kind in _STEPS:
            # Once the batch has the observation, a connector that edits the episode no longer reaches the module.
            edits_batch = kind != "MeanStdFilter" and not context.settings.rule("connectors_edit_episodes")
            if in_batch == "FrameStacking" or (in_batch and (kind == "FrameStacking" or not edits_batch)):
                raise Error("unsupported", f"The connector {kind} after {in_batch} is not supported.")
            features = _STEPS[kind](pipeline, connector, features)
        elif kind != "WriteObservationsToEpisodes" and kind != _COPIES_OBSERVATION:
            moved = moved or kind
        if kind in (_COPIES_OBSERVATION, "FrameStacking") and is_built_in(connector):
            in_batch = in_batch or kind
        if not in_batch or kind == "WriteObservationsToEpisodes":
            kept = features
    if history:
        history.finish(kept)
    _check_input(context, features)
    return features


def _in_order(context: Context) -> list[Connector]:
    stored = context.stored
    if stored.observation_connectors is None:
        _require_no_connectors(context)
        return []
    if stored.connectors_in_order:
        return stored.observation_connectors
    listed, settings = list(filter(_changes_observation, stored.observation_connectors)), context.settings
    steps, order = {_kind(item): item for item in listed}, list(map(_kind, listed))
    if settings.is_given("connectors.order") or (len(steps) > 1 and not all(map(is_built_in, listed))):
        return _as_given(settings.get("connectors.order", None), steps)
    if any(item.may_be_leftover for item in steps.values()):
        context.notes.assume(
            "The files don't tell whether an earlier save to this folder left the MeanStdFilter. It is assumed to "
            "have run. If it did not, leave it out of this list.",
            "--set " + shell_word(f"connectors.order={setting_text(order)}"),
        )
    return listed


def _as_given(order: Any, steps: dict[str, Connector]) -> list[Connector]:
    """Return the connectors that the user lists. Only one that may be an earlier save's can be left out."""
    certain = {kind for kind, item in steps.items() if not item.may_be_leftover}
    if not isinstance(order, list) or set(map(str, order)) not in (set(steps), certain):
        raise Error(
            "needs-settings",
            f"This release did not save the order of its connectors. List {listing(steps)} as they ran: "
            """--set 'connectors.order=["FIRST","SECOND"]'\n"""
            "If an earlier save to this folder left one of them, convert a copy without that connector's folder.",
        )
    if repeated := [kind for kind in steps if order.count(kind) > 1 and kind != "FlattenObservations"]:
        raise Error(
            "bad-argument",
            f"connectors.order names {listing(repeated)} more than once, but the checkpoint holds the arguments "
            "and state of one. Only FlattenObservations may be repeated.",
        )
    return [steps[kind] for kind in order]


def _require_no_connectors(context: Context) -> None:
    settings = context.settings
    if settings.is_null("env_to_module_connector"):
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
    features = apply_filter(
        features, stored, pipeline.context, pipeline.training, "filter" + "_again" * again
    )
    return _bounded(features, -stored.clip, stored.clip) if stored.clip else features


def _bounded(features: Features, low: float, high: float) -> Features:
    """Give each Box the bounds that RLlib declares, since a custom connector after this one may use them."""

    def bounded(item: Feature) -> Feature:
        return (
            replace(item, leaf=Box(item.leaf.shape, item.leaf.dtype, low, high))
            if isinstance(item.leaf, Box)
            else item
        )

    return map_features(features, bounded)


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
    added = {
        f"prev_n_{name}": _bounded(item, 0, 1) if name == "actions" else item
        for name, item in history.items()
    }
    return {"_orig_obs": features, **added}


_STEPS = {
    "PrevActionsPrevRewards": _add_history,
    "FlattenObservations": _flatten,
    "MeanStdFilter": _filter,
    "FrameStacking": _stack_frames,
}
