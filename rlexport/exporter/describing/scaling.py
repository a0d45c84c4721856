"""What happens to an action between the policy and the environment."""

import dataclasses

from rlexport.exporter.building.actions import ActionRule
from rlexport.exporter.describing.algorithms import FAMILIES
from rlexport.exporter.describing.context import Context
from rlexport.exporter.describing.settings import truth
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Box, MultiDiscrete, Space, leaves
from rlexport.formats.spec import Scaling

_POLICY_CONNECTORS = {
    "normalize_actions": "NormalizeActionsConnector",
    "clip_actions": "ClipActionsConnector",
}


def with_scaling(context: Context, rule: ActionRule, space: Space) -> ActionRule:
    _note_lost_entries(context, space)
    boxes = [leaf for _, leaf in leaves(space) if isinstance(leaf, Box)]
    if not boxes:
        return rule
    settings, scaling = context.settings, _scaling(context, space)
    if scaling == "unsquash" and not all(box.is_bounded for box in boxes if box.is_float):  # noqa: SIM102
        if not settings.rule("unsquash_skips_unbounded"):
            raise Error("unsupported", f"This Ray's normalize_actions sends NaN for the unbounded {space}.")
    shifts = all(box.is_float for box in boxes) or settings.rule("unsquash_shifts_integers")
    return dataclasses.replace(rule, scaling=scaling, shifts_integers=shifts)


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


def _scaling(context: Context, space: Space) -> Scaling:
    settings = context.settings
    normalizer = settings.rule("normalizer")
    has_sampler = FAMILIES[settings.algorithm] != "evolution"
    if normalizer == "env wrapper" and isinstance(space, Box) and _option(context, "normalize_actions"):
        return "clip-then-unsquash" if has_sampler and _option(context, "clip_actions") else "unsquash"
    if not has_sampler:
        return "none"
    if normalizer == "sampler" and _option(context, "normalize_actions"):
        # The Policy stack's connectors do both; everything else stops at the first.
        both = _POLICY_CONNECTORS["clip_actions"] in [
            item.name for item in context.stored.action_connectors or []
        ]
        return "unsquash-then-clip" if both else "unsquash"
    return "clip" if _option(context, "clip_actions") else "none"


def _option(context: Context, key: str) -> bool:
    """Stored connectors count for more than the config, since they are what ran."""
    connectors = context.stored.action_connectors
    if connectors is not None and not context.settings.is_given(key):
        if context.checkpoint.layout != "rlmodule":
            return any(item.name == _POLICY_CONNECTORS[key] for item in connectors)
        found = [item for item in connectors if item.name.endswith(".NormalizeAndClipActions")]
        if found and key in found[0].arguments:
            return bool(found[0].arguments[key])
        if not found and context.stored.connectors_in_order:
            return False
    return truth(key, context.sampler_setting(key, traceless=True))
