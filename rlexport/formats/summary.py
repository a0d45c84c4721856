"""A spec in a few labelled lines, for the terminal and for notebooks."""

import re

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
    return [("source", trained), *[("ignored", ignored)] * bool(ignored)]


def policy_rows(policy: PolicySpec) -> Rows:
    branches: dict[str, list[str]] = {}
    for layer in policy.layers:
        branch = layer.name.partition(".")[0]
        branches.setdefault(branch if branch in ("critic", "state_value") else "network", []).append(
            _layer_text(layer)
        )
    remembered = [tensor.name.removeprefix("state.") for tensor in policy.state]
    wrappers = (
        f"{item.name}({', '.join(map(str, item.arguments.values()))})" for item in policy.env_wrappers
    )
    rows = [
        ("agents", ", ".join(policy.agents)),
        ("observation", str(policy.observation_space)),
        ("wrappers", ", ".join(wrappers)),
        ("action", f"{policy.action_space}, {policy.distribution}{_SCALING[policy.action_scaling]}"),
        *((branch.replace("_", " "), " > ".join(layers)) for branch, layers in branches.items()),
        ("remembers", ", ".join(remembered + ["the reward"] * policy.uses_reward)),
        *(("assumption", f"{item.message} Settle it with {item.settle}") for item in policy.assumptions),
        *(("deviation", message) for message in policy.deviations),
    ]
    return [(label, text) for label, text in rows if text]


def _layer_text(layer: Layer) -> str:
    kind = "" if layer.kind == "dense" else f"{layer.kind} "
    activation = "" if layer.activation in (None, "linear") else f" {layer.activation}"
    return f"{kind}{'x'.join(map(str, layer.shape))}{activation}"


def _plural(kind: str) -> str:
    noun, that, rest = kind.partition(" that ")
    return re.sub("y$", "ie", noun) + f"s{that}{rest}"
