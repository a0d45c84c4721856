"""The actions that RLlib sent the environment: their space, and their clipping and rescaling."""

from functools import partial

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES
from rlexport.exporter.frontends.rllib.checkpoint.stored import Connector
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.module_stack.connectors import is_built_in
from rlexport.exporter.frontends.rllib.settings import Settings, truth
from rlexport.exporter.graph.distributions import ActionDistribution
from rlexport.exporter.graph.transforms import Transform, clip_action, unsquash_action
from rlexport.exporter.safe_load.stubs import short_name
from rlexport.formats.spaces import Box, Dict, Discrete, Leaf, MultiDiscrete, Space, SpacePair, Tuple, leaves


def acted_space(space: Space, settings: Settings) -> Space:
    """Return the space of the actions that RLlib really sent."""
    if isinstance(space, Discrete) and settings.algorithm == "MADDPG":
        return Box((space.n,), "float32", 0, 1)
    if isinstance(space, Dict):
        acted = Dict({key: acted_space(item, settings) for key, item in space.spaces.items()})
        _require_right_keys(acted, settings)
        return acted
    if isinstance(space, Tuple):
        return Tuple(tuple(acted_space(item, settings) for item in space.spaces))
    if isinstance(space, Box) and not space.is_float:
        if not settings.rule("integer_box_is_categorical"):
            return Box(space.shape, "float32", space.low, space.high)  # It sent a Gaussian's real numbers.
        if not space.dtype.startswith("int"):
            raise Error(
                "unsupported", f"The action space {space} is not supported: RLlib sends it real numbers."
            )
    return space


def _require_right_keys(space: Dict, settings: Settings) -> None:
    """Refuse a Dict action whose members this release mixes up.

    Early releases draw in the space's order, and hand the results out by sorted key.
    """

    def form(leaf: Leaf) -> tuple[object, ...]:
        return type(leaf), leaf.shape, ActionDistribution().width(leaf), getattr(leaf, "nvec", None)

    drawn, handed = ([form(leaf) for _, leaf in leaves(space, sort=sort)] for sort in (False, True))
    if drawn != handed and not settings.rule("sorts_dict_spaces"):
        raise Error(
            "unsupported",
            f"The keys of the action space {space} are not sorted, and this release then sends each member's "
            "action under another member's key. If the environment's space had them sorted, list them sorted.",
        )


_POLICY_CONNECTORS = {
    "normalize_actions": "NormalizeActionsConnector",
    "clip_actions": "ClipActionsConnector",
}


def custom_action_connectors(context: Context) -> list[Connector]:
    """Return the user's module-to-env connectors, unless the caller applies them."""
    return [] if _takes_raw_actions(context) else _custom(context)


def _custom(context: Context) -> list[Connector]:
    listed = context.stored.action_connectors if context.checkpoint.layout == "rlmodule" else None
    return [item for item in listed or [] if not is_built_in(item)]


def _takes_raw_actions(context: Context) -> bool:
    return bool(_custom(context)) and context.settings.is_null("module_to_env_connector")


def action_transforms(context: Context, spaces: SpacePair, agent: str | None) -> dict[str, Transform]:
    """Return what RLlib did to an action between the policy and the environment, in order."""
    _note_lost_entries(context, spaces[1])
    if _takes_raw_actions(context):
        return {}
    return {**_traced(context, spaces, agent), **_scalings(context, spaces[1])}


def _traced(context: Context, spaces: SpacePair, agent: str | None) -> dict[str, Transform]:
    transforms: dict[str, Transform] = {}
    names = [short_name(item.name) for item in context.stored.action_connectors or []]
    for at, connector in enumerate(_custom(context)):
        from rlexport.exporter.frontends.rllib.custom_steps import NO_ACTION_CONNECTORS, action_connector

        place = names.index(short_name(connector.name))
        is_usual = (
            "UnBatchToIndividualItems" in names[:place] and "NormalizeAndClipActions" not in names[:place]
        )
        if not (is_usual if context.stored.connectors_in_order else len(_custom(context)) == 1):
            raise Error(
                "unsupported",
                f"The connector {names[place]} is not known to run where RLlib puts a custom one. "
                f"For the module's own actions, add {NO_ACTION_CONNECTORS}",
            )
        is_scaled = any(_option(context, key) for key in _POLICY_CONNECTORS)
        transforms[f"connector {at}"] = action_connector(
            context, connector, spaces, agent, is_scaled=is_scaled
        )
    return transforms


def _scalings(context: Context, space: Space) -> dict[str, Transform]:
    boxes = [leaf for _, leaf in leaves(space) if isinstance(leaf, Box)]
    if not boxes:
        return {}
    settings, names = context.settings, _scaling(context, space)
    is_bounded = all(box.is_bounded for box in boxes if box.is_float)
    if names == ["unsquash"] and not is_bounded and not settings.rule("unsquash_skips_unbounded"):
        raise Error("unsupported", f"This Ray's normalize_actions sends NaN for the unbounded {space}.")
    shifts = all(box.is_float for box in boxes) or settings.rule("unsquash_shifts_integers")
    known: dict[str, Transform] = {
        "clip": clip_action,
        "unsquash": partial(unsquash_action, shifts_integers=shifts),
    }
    return {name: known[name] for name in names}


def _note_lost_entries(context: Context, space: Space) -> None:
    if (
        context.checkpoint.layout == "rlmodule"
        and any(isinstance(leaf, MultiDiscrete) for _, leaf in leaves(space))
        and not context.settings.rule("module_has_multi_discrete_mode")
    ):
        context.notes.deviate(
            "With exploration off, this RLlib fails on a MultiDiscrete action or sends only its first entry. "
            "Here the action has every entry, each the likeliest."
        )


def _scaling(context: Context, space: Space) -> list[str]:
    settings = context.settings
    normalizer = settings.rule("normalizer")
    has_sampler = FAMILIES[settings.algorithm] != "evolution"
    if normalizer == "env wrapper" and isinstance(space, Box) and _option(context, "normalize_actions"):
        return ["clip", "unsquash"] if has_sampler and _option(context, "clip_actions") else ["unsquash"]
    if not has_sampler:
        return []
    if normalizer == "sampler" and _option(context, "normalize_actions"):
        # The Policy stack's connectors do both; everything else stops at the first.
        both = _POLICY_CONNECTORS["clip_actions"] in [
            item.name for item in context.stored.action_connectors or []
        ]
        return ["unsquash", "clip"] if both else ["unsquash"]
    return ["clip"] if _option(context, "clip_actions") else []


def _option(context: Context, key: str) -> bool:
    """Return whether clip_actions or normalize_actions was on.

    Stored connectors count for more than the config, since they are what ran.
    """
    connectors = context.stored.action_connectors
    if connectors is not None and not context.settings.is_given(key):
        if context.checkpoint.layout != "rlmodule":
            return any(item.name == _POLICY_CONNECTORS[key] for item in connectors)
        found = [item for item in connectors if item.name.endswith(".NormalizeAndClipActions")]
        if found and key in found[0].arguments:
            return bool(found[0].arguments[key])
        if not found and context.stored.connectors_in_order:
            return False
    return truth(key, context.sampler_setting(key, inferable=False))
