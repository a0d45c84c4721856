"""The RLlib frontend: the IR of a checkpoint's policies, or one error that covers them all."""

import difflib
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import msgspec

from rlexport.errors import Error, brief, listing, shell_word
from rlexport.exporter.frontends.environments import shown_env
from rlexport.exporter.frontends.given_spaces import read_spaces
from rlexport.exporter.frontends.registry import Inspection
from rlexport.exporter.frontends.rllib.algorithms import known_name
from rlexport.exporter.frontends.rllib.checkpoint.configs import overridden
from rlexport.exporter.frontends.rllib.checkpoint.read import read_checkpoint
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.custom_parts import is_traced
from rlexport.exporter.frontends.rllib.key_orders import HAS_GYMNASIUM_1
from rlexport.exporter.frontends.rllib.module_stack.agents import tells_agents_apart
from rlexport.exporter.frontends.rllib.notes import combined
from rlexport.exporter.frontends.rllib.policy import framework, open_context, policy_irs
from rlexport.exporter.frontends.rllib.tune.locate import Choice, choose
from rlexport.exporter.frontends.rllib.versions import DEFAULTS
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.lowering import plan_graphs, policy_spec
from rlexport.exporter.options import ConvertOptions
from rlexport.exporter.safe_load.stubs import short_name
from rlexport.formats.folders import model_name
from rlexport.formats.names import folder_name
from rlexport.formats.spec import Source


def detect(source: object) -> bool:
    return isinstance(source, Path)


def load(source: Path, options: ConvertOptions) -> ArtifactIR:
    choice = choose(source, best=options.best, mode=options.mode)
    checkpoint = _read(choice)
    if options.wrappers is None:
        ir = checkpoint_ir(checkpoint, options)
    else:
        from rlexport.exporter.tracing.wrappers import with_wrappers

        ir = with_wrappers(
            partial(checkpoint_ir, checkpoint),
            options,
            _env_config(checkpoint, options),
            sorts_action=_sorts_action(checkpoint, options),
        )
    ir.source = msgspec.structs.replace(ir.source, **choice.facts)
    return ir


def _sorts_action(checkpoint: Checkpoint, options: ConvertOptions) -> bool:
    """Return whether the environment got a Dict action with sorted keys, as Gymnasium's vector env gives it."""
    return any(
        stored.has_vector_env and open_context(checkpoint, name, options).settings.in_release(HAS_GYMNASIUM_1)
        for name, stored in checkpoint.policies.items()
    )


def _env_config(checkpoint: Checkpoint, options: ConvertOptions) -> dict[str, Any]:
    """Return the plain values of the run's env_config, with --set over them."""
    recorded = next((stored.config.get("env_config") for stored in checkpoint.policies.values()), None)
    given = {
        key.partition(".")[2]: value
        for key, value in options.settings.items()
        if key.startswith("env_config.")
    }
    config = {**(recorded if isinstance(recorded, dict) else {})}
    for key, value in given.items():
        config = overridden(
            config, reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
        )
    from rlexport.exporter.frontends.rllib.guest_values import plain_value
    from rlexport.isolation.guest.envs.making import CHECKPOINT

    return {**plain_value(config, "env_config"), CHECKPOINT: str(checkpoint.path.absolute())}


def read_chosen(source: Path, options: ConvertOptions) -> Checkpoint:
    """Read the latest or the best checkpoint at or below a path, with notes on those that were passed over."""
    return _read(choose(source, best=options.best, mode=options.mode))


def _read(choice: Choice) -> Checkpoint:
    checkpoint = read_checkpoint(choice.path)
    checkpoint.notes += choice.notes
    return checkpoint


def inspect(path: Path) -> Inspection:
    checkpoint = read_chosen(path, ConvertOptions())
    names = [*checkpoint.algorithm_names, *(stored.class_name for stored in checkpoint.policies.values())]
    frameworks = (stored.config.get("framework") for stored in checkpoint.policies.values())
    source = Source(
        checkpoint=model_name(checkpoint.path.resolve()),
        layout=checkpoint.layout,
        algorithm=next(filter(None, map(known_name, names)), "unknown algorithm"),
        framework=next((name for name in frameworks if isinstance(name, str)), "unknown framework"),
        ray_version=checkpoint.ray_version,
        env=shown_env(checkpoint.env),
        iteration=checkpoint.iteration,
        ignored=dict(checkpoint.ignored),
    )
    policies, refusals = {}, {}
    left_out = without_networks(checkpoint)
    notes = source_notes(checkpoint, left_out)
    checkpoint.notes.clear()  # Or each refusal would repeat them.
    for policy_id in [name for name in checkpoint.policies if name not in left_out]:
        try:
            ir = checkpoint_ir(checkpoint, ConvertOptions(policies=[policy_id]))
            for name, policy in ir.policies.items():
                policies[name] = policy_spec(policy, plan_graphs(policy), folder_name(name))
            source = ir.source
        except Error as error:
            refusals[policy_id] = error
    return Inspection(msgspec.structs.replace(source, notes=notes), policies, refusals)


def checkpoint_ir(
    checkpoint: Checkpoint, options: ConvertOptions, observations: Sequence[Any] = ()
) -> ArtifactIR:
    """Return the IR of the chosen policies. An error ends with the notes on the files, which may be its cause.

    `observations` are the first of the environment of --wrappers.
    """
    try:
        return _checkpoint_ir(checkpoint, options, observations)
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


def _checkpoint_ir(
    checkpoint: Checkpoint, options: ConvertOptions, observations: Sequence[Any]
) -> ArtifactIR:
    require_policies(checkpoint, "--policy", options.policies or [])
    require_policies(checkpoint, "--agent", options.agents.values())
    if options.spaces is not None:
        require_policies(checkpoint, "--spaces", filter(None, read_spaces(options.spaces)))
    entries: dict[str, PolicyIR] = {}
    converted: list[Context] = []
    refused: dict[str, Error] = {}
    traces: dict[bytes, Any] = {}
    left_out = [] if options.policies else without_networks(checkpoint)
    for policy_id in dict.fromkeys(options.policies or checkpoint.policies):
        if policy_id in left_out:
            continue
        try:
            context = replace(open_context(checkpoint, policy_id, options, traces), observations=observations)
            described = policy_irs(context)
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
    _check_settings(options, converted)
    if options.after and not any(policy.after for policy in entries.values()):
        names = {
            short_name(item.name)
            for context in converted
            for item in context.stored.observation_connectors or []
        }
        raise Error(
            "bad-argument",
            f"--after names {brief(options.after)}, and the connectors are {listing(sorted(names)) or 'none'}. "
            "For a wrapper, give --wrappers too.",
        )
    has_code = any(map(is_traced, converted)) or bool(traces)
    if (options.code or (options.python and options.wrappers is None)) and not has_code:
        warnings.warn(
            "--code and --python have no effect: these policies' models and connectors are RLlib's own.",
            stacklevel=2,
        )
    source = Source(
        checkpoint=model_name(checkpoint.path.resolve()),
        layout=checkpoint.layout,
        policy_count=_policy_count(converted[0]),
        algorithm="+".join(dict.fromkeys(context.settings.algorithm for context in converted)),
        framework=framework(converted[0]),
        ray_version=checkpoint.ray_version,
        env=shown_env(options.env if isinstance(options.env, str) else checkpoint.env),
        iteration=checkpoint.iteration,
        ignored=dict(sorted(checkpoint.ignored.items())),
        notes=source_notes(checkpoint, left_out),
    )
    return ArtifactIR(source, entries, checkpoint.path)


def _policy_count(context: Context) -> int:
    """Count an only module once for each agent, if it tells them apart. An artifact's only policy plays any agent."""
    checkpoint = context.checkpoint
    count = len({*checkpoint.policies, *checkpoint.unread_policies})
    return max(len(checkpoint.agent_spaces), 2) if count == 1 and tells_agents_apart(context) else count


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


def _check_settings(options: ConvertOptions, contexts: list[Context]) -> None:
    """Refuse a misspelt setting, and warn of one that nothing read.

    A misspelling would otherwise leave the default in force, in silence.
    """
    asked = {"ray_version", "trial_config"}.union(*(context.settings.asked for context in contexts))
    if options.wrappers is not None:
        asked |= {key for key in options.settings if key.startswith("env_config.")}
    for key in options.settings.keys() - asked:
        if key not in DEFAULTS and not any(context.settings.is_recorded(key) for context in contexts):
            meant = [name for name in sorted(asked) if name.endswith(f".{key}") or _is_misspelling(key, name)]
            if meant:
                raise Error("bad-argument", f"There is no setting {brief(key)}. Did you mean {meant[0]}?")
    if unused := sorted(options.settings.keys() - asked):
        warnings.warn(f"The settings {listing(unused)} have no effect on this conversion.", stacklevel=2)


def _is_misspelling(key: str, known: str) -> bool:
    parts = key.split("."), known.split(".")
    return len(parts[0]) == len(parts[1]) and all(
        difflib.SequenceMatcher(None, *pair).ratio() > 0.85 for pair in zip(*parts, strict=True)
    )
