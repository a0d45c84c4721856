"""Describing a whole checkpoint: the chosen policies, or one error that covers them all."""

import difflib
import warnings
from collections.abc import Iterable

from rlexport.exporter.building.description import Description, PolicyDescription
from rlexport.exporter.describing.context import Context, Hints
from rlexport.exporter.describing.custom_parts import is_traced
from rlexport.exporter.describing.environments import shown_env
from rlexport.exporter.describing.given_spaces import read_spaces
from rlexport.exporter.describing.notes import combined
from rlexport.exporter.describing.policy import describe_policy, framework, open_context
from rlexport.exporter.describing.releases import DEFAULTS
from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.formats.errors import Error, brief, listing, shell_word
from rlexport.formats.spec import Source


def describe(checkpoint: Checkpoint, hints: Hints) -> Description:
    """Describe the chosen policies. An error ends with the notes on the files, which may be its cause."""
    try:
        return _describe(checkpoint, hints)
    except Error as error:
        raise Error(error.code, "\n".join([error.message, *checkpoint.notes])) from error


def without_networks(checkpoint: Checkpoint) -> list[str]:
    """Return the policies that are left out unless they are asked for: none if no policy has a network."""
    names = [name for name, stored in checkpoint.policies.items() if stored.has_no_network]
    return names if len(names) < len(checkpoint.policies) else []


def source_notes(checkpoint: Checkpoint, left_out: list[str]) -> tuple[str, ...]:
    if not left_out:
        return tuple(checkpoint.notes)
    note = (
        f"Left out {listing(left_out)}: RLlib saved no weights, as for a random or scripted policy that has no "
        "network."
    )
    return *checkpoint.notes, note


def _describe(checkpoint: Checkpoint, hints: Hints) -> Description:
    require_policies(checkpoint, "--policy", hints.policies or [])
    require_policies(checkpoint, "--agent", hints.agents.values())
    if hints.spaces is not None:
        require_policies(checkpoint, "--spaces", filter(None, read_spaces(hints.spaces)))
    entries: dict[str, PolicyDescription] = {}
    converted: list[Context] = []
    refused: dict[str, Error] = {}
    left_out = [] if hints.policies else without_networks(checkpoint)
    for policy_id in dict.fromkeys(hints.policies or checkpoint.policies):
        if policy_id in left_out:
            continue
        try:
            context = open_context(checkpoint, policy_id, hints)
            described = describe_policy(context)
            if twice := described.keys() & entries.keys():
                raise Error(
                    "bad-argument",
                    f"{listing(twice)} would name two entries. Convert the policies one by one.",
                )
        except Error as error:
            refused[policy_id] = error
        else:
            entries |= described
            converted.append(context)
    if refused:
        raise _refusal(checkpoint, refused, [context.policy_id for context in converted])
    if not converted:
        raise Error("no-weights", "The checkpoint holds no policy.")
    _check_settings(hints, converted)
    if (hints.code or hints.python) and not any(map(is_traced, converted)):
        warnings.warn("--code and --python have no effect: these policies are RLlib's own.", stacklevel=2)
    source = Source(
        checkpoint=checkpoint.path.resolve().name,
        layout=checkpoint.layout,
        algorithm="+".join(dict.fromkeys(context.settings.algorithm for context in converted)),
        framework=framework(converted[0]),
        ray_version=checkpoint.ray_version,
        env=shown_env(hints.env if isinstance(hints.env, str) else checkpoint.env),
        iteration=checkpoint.iteration,
        ignored=dict(sorted(checkpoint.ignored.items())),
        notes=source_notes(checkpoint, left_out),
    )
    return Description(source, entries)


def require_policies(checkpoint: Checkpoint, option: str, names: Iterable[str]) -> None:
    if unknown := [name for name in names if name not in checkpoint.policies]:
        raise Error(
            "not-found",
            f"{option} names {listing(unknown)}, and the checkpoint's policies are {listing(checkpoint.policies)}.",
        )


def _refusal(checkpoint: Checkpoint, refused: dict[str, Error], converted: list[str]) -> Error:
    if len(checkpoint.policies) == 1:
        return next(iter(refused.values()))
    by_message: dict[str, list[str]] = {}
    for policy_id, error in refused.items():
        by_message.setdefault(error.message, []).append(policy_id)
    lines = [f"{listing(names)}: {message}" for message, names in by_message.items()]
    if converted:
        lines.append("The others convert: " + " ".join(f"--policy {shell_word(name)}" for name in converted))
    return combined(list(refused.values()), "\n".join(lines))


def _check_settings(hints: Hints, contexts: list[Context]) -> None:
    """A misspelt setting would otherwise leave the default in force, in silence."""
    asked = {"ray_version", "trial_config"}.union(*(context.settings.asked for context in contexts))
    for key in hints.settings.keys() - asked:
        if key not in DEFAULTS and not any(context.settings.is_recorded(key) for context in contexts):
            meant = [name for name in sorted(asked) if name.endswith(f".{key}") or _is_misspelling(key, name)]
            if meant:
                raise Error("bad-argument", f"There is no setting {brief(key)}. Did you mean {meant[0]}?")
    if unused := sorted(hints.settings.keys() - asked):
        warnings.warn(f"The settings {listing(unused)} have no effect on this conversion.", stacklevel=2)


def _is_misspelling(key: str, known: str) -> bool:
    parts = key.split("."), known.split(".")
    return len(parts[0]) == len(parts[1]) and all(
        difflib.SequenceMatcher(None, *pair).ratio() > 0.85 for pair in zip(*parts, strict=True)
    )
