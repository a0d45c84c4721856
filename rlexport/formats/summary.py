"""A spec in a few labelled lines, for the terminal and for notebooks."""

import re
from collections.abc import Sequence

from msgspec import UNSET

from rlexport.formats.spec import Layer, PolicySpec, Source

Rows = list[tuple[str, str]]
_SCALING = {
    "none": "",
    "clip": ", clipped to the bounds",
    "unsquash": ", rescaled from [-1, 1] to the bounds",
    "clip-then-unsquash": ", clipped to the bounds, then rescaled from [-1, 1] to them",
    "unsquash-then-clip": ", rescaled from [-1, 1] where bounded, then clipped",
}


def source_rows(source: Source) -> Rows:
    trained = f"{source.algorithm}, {source.framework}, Ray {source.ray_version or '(release not recorded)'}"
    trained = "a Keras model" if source.layout == "keras" else trained
    trained += f", on {source.env}" if source.env else ""
    trained += "" if source.iteration is None else f", iteration {source.iteration}"
    ignored = ", ".join(
        f"{count} {kind if count == 1 else _plural(kind)}" for kind, count in source.ignored.items()
    )
    trained += "" if source.steps is UNSET else f", after {source.steps:,} steps"
    rows = [
        ("source", trained),
        ("trial", source.trial or ""),
        ("score", "" if source.score is UNSET else f"{source.score:.6g} ({source.metric})"),
        ("ignored", ignored),
        *(("note", note) for note in source.notes or ()),
    ]
    return [(label, text) for label, text in rows if text]


def policy_rows(policy: PolicySpec) -> Rows:
    remembered = [tensor.name.removeprefix("state.") for tensor in policy.state]
    if policy.uses_reward:
        remembered.append("the reward")
    wrappers = (
        f"{item.name}({', '.join(map(str, item.arguments.values()))})" for item in policy.env_wrappers
    )
    folding = policy.folding or None
    after = policy.after or (folding and folding.after)
    chosen = folding.action_space if folding else policy.action_space
    action = f"{chosen}, {policy.distribution}{_SCALING[policy.action_scaling]}"
    if chosen != policy.action_space:
        action += f", which the wrappers make {policy.action_space}"
    rows = [
        ("agents", ", ".join(policy.agents)),
        ("observation", str(policy.observation_space)),
        ("wrappers", ", ".join(wrappers)),
        ("takes", f"the output of {after}" if after else ""),
        ("folded in", ", ".join([*(reversed(folding.wrappers) if folding else ()), *(policy.traced or ())])),
        ("action", action),
        *_network_rows(policy.layers),
        ("remembers", ", ".join(remembered)),
        *(("assumption", f"{item.message} Settle it with {item.settle}") for item in policy.assumptions),
        *(("deviation", message) for message in policy.deviations),
    ]
    return [(label, text) for label, text in rows if text]


def _network_rows(layers: Sequence[Layer]) -> Rows:
    """Show each layer's size and activation, from the observation to the action and to the value."""
    actor = [layer for layer in layers if not layer.name.startswith("critic.")]
    critic = [layer for layer in layers if layer.name.startswith("critic.")]
    rows = [("network", _chain_text(actor))] if actor else []
    if critic:
        by_name = {layer.name: layer for layer in actor}
        shared = [by_name[name] for layer in critic for name in layer.inputs or () if name in by_name]
        # Format 1 does not record what feeds a layer. There a lone head shows that the rest is shared.
        if shared or len(critic) == 1:
            start = (
                f"the network's {_layer_text(shared[-1])}" if shared else "the network's last hidden layer"
            )
            start = start if shared or critic[0].inputs is UNSET else "the observation"
            rows.append(("value", f"{start} > {_chain_text(critic)}"))
        else:
            rows.append(("value", f"its own layers: {_chain_text(critic)}"))
    return rows


def _chain_text(layers: list[Layer]) -> str:
    ancestors: dict[str, set[str]] = {}
    for layer in layers:
        feeding = list(ancestors)[-1:] if layer.inputs is UNSET else layer.inputs
        known = [name for name in feeding if name in ancestors]
        ancestors[layer.name] = set(known).union(*(ancestors[name] for name in known))
    text = _series_text(layers, ancestors)
    if text.endswith(")"):
        return f"{text}, combined"
    return f"{text} {'output' if {*layers[-1].shape} == {1} else 'outputs'}"


def _series_text(layers: list[Layer], ancestors: dict[str, set[str]]) -> str:
    """Join layers that follow each other with `>`, and branches that run side by side with `|`."""
    parts, start = [], 0
    for end in range(1, len(layers) + 1):
        names = {layer.name for layer in layers[start:end]}
        if all(names <= ancestors[later.name] for later in layers[end:]):
            branches = _branches(layers[start:end], ancestors)
            if len(branches) > 1:
                parts.append(f"({' | '.join(_series_text(branch, ancestors) for branch in branches)})")
            else:
                parts += map(_layer_text, layers[start:end])
            start = end
    return " > ".join(parts)


def _branches(layers: list[Layer], ancestors: dict[str, set[str]]) -> list[list[Layer]]:
    """Split layers into groups of which none feeds another."""
    groups: list[list[Layer]] = []
    for layer in layers:
        feeding = [group for group in groups if any(item.name in ancestors[layer.name] for item in group)]
        groups = [group for group in groups if group not in feeding]
        groups.append([*(item for group in feeding for item in group), layer])
    return groups


def _layer_text(layer: Layer) -> str:
    size = "x".join(map(str, layer.shape))
    if layer.kind == "traced":
        return f"your model's code, traced as a whole > {size}"
    kind = "" if layer.kind == "dense" else f"{layer.kind.replace('_', ' ')} "
    activation = "" if layer.activation in (None, "linear") else f" {layer.activation}"
    return f"{kind}{size}{activation}"


def _plural(kind: str) -> str:
    noun, that, rest = kind.partition(" that ")
    return re.sub("y$", "ie", noun) + f"s{that}{rest}"
