"""Folding an environment's wrappers into policies, so that they take the bare environment."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from rlexport.errors import Error, brief, listing
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.lowering import graph_inputs
from rlexport.exporter.graph.nodes import Node, cast, reshape
from rlexport.exporter.graph.recurrent import previous_reward
from rlexport.exporter.graph.transforms import Feature, Features, observed
from rlexport.exporter.options import ConvertOptions
from rlexport.exporter.tracing.programs import LIKELY_CAUSES, Lowering, check_program, draw
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Box, Leaf, SpacePair, leaves, nest, tensor_dtype
from rlexport.formats.spaces.comparison import mismatches
from rlexport.formats.spaces.gym import from_guest
from rlexport.formats.spec import Assumption, Folding
from rlexport.isolation.guest.numpy_tracing import wrappers as guest
from rlexport.isolation.guest.numpy_tracing.program import Program
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.launcher import call_guest, refusals_as_errors
from rlexport.storage.paths import StrPath

_CAUSES = (
    f"{LIKELY_CAUSES}\nTo apply one and those inside it yourself, and fold in the rest, add --after NAME"
)


def with_wrappers(
    load: Callable[[ConvertOptions, Sequence[Any]], ArtifactIR],
    options: ConvertOptions,
    env_config: Mapping[str, Any],
    *,
    sorts_action: bool = False,
) -> ArtifactIR:
    """Return a source's IR with the wrappers of `options.wrappers` in each policy.

    `load` makes the IR. It gets the wrapped environment's first observations, and its spaces where the source lacks
    them. `sorts_action` says that the wrappers got a Dict action with its keys sorted.
    """
    request = guest.WrapperRequest(options.wrappers, dict(env_config), options.after, sorts_action)
    traced = _trace(request, options.python)
    outer = _pair(traced.outer_spaces)
    if traced.after == options.after:
        options = replace(options, after=None)
    elif options.after is not None:
        end = traced.names.index(traced.after) + 1 if traced.after else None
        raise Error(
            "bad-argument",
            f"With --wrappers, --after must name one of the wrappers, and {brief(options.after)} is none of "
            f"{listing(traced.names[:end])}.",
        )
    spaces = dict(zip(("observation", "action"), msgspec.to_builtins(outer), strict=True))
    is_given = options.spaces is not None or options.env is not None
    try:
        ir = load(options, traced.observations)
        if (
            not is_given
            and ir.source.layout != "rlmodule"
            and any(_mismatches(item, outer) for item in ir.policies.values())
        ):
            # The files may record only a preprocessor's space.
            ir = load(replace(options, spaces=spaces), traced.observations)
    except Error as error:
        if error.code != "needs-spaces" or is_given:
            raise
        ir = load(replace(options, spaces=spaces), traced.observations)
    for name, policy in ir.policies.items():
        _require_fit(name, policy, outer, exact=ir.source.layout == "rlmodule")
        _fold(policy, traced)
    if not (traced.folded or traced.after):
        warnings.warn("--wrappers has no effect: no wrapper changes observations or actions.", stacklevel=2)
    return ir


def _trace(request: guest.WrapperRequest, python: StrPath | None) -> guest.TracedWrappers:
    traced: guest.TracedWrappers
    if isinstance(request.env, str):
        traced = call_guest(
            ".numpy_tracing.wrappers:main",
            request,
            python=python,
            purpose="Tracing the wrappers",
            answer=draw,
        )
    else:
        with refusals_as_errors():
            traced = guest.main(request, draw)
    if traced.program:
        check_program(
            traced.program,
            f"The environment with the wrappers {listing(traced.folded)}",
            traced.advice or _CAUSES,
        )
    if traced.copy_refusal:
        raise Error("unsupported", traced.copy_refusal)
    return traced


def _pair(forms: list[dict[str, Any]]) -> SpacePair:
    return from_guest(forms[0]), from_guest(forms[1])


def _mismatches(policy: PolicyIR, spaces: SpacePair, *, exact: bool = False) -> list[str]:
    return [
        *mismatches(spaces[0], policy.observation_space, "observation", bounds=1e-5 if exact else None),
        *mismatches(spaces[1], policy.action_space, "action", bounds=1e-5),
    ]


def _require_fit(name: str, policy: PolicyIR, spaces: SpacePair, *, exact: bool) -> None:
    if policy.env_wrappers:
        raise Error(
            "unsupported",
            "RLlib put its Atari wrappers around this environment, and they skip frames. Leave out --wrappers.",
        )
    if problems := _mismatches(policy, spaces, exact=exact):
        raise Error(
            "mismatch",
            f"The environment of --wrappers does not fit the policy {brief(name)}: its {'; its '.join(problems)}. "
            "Name the environment as training had it, with all its wrappers. --set env_config.KEY=VALUE changes "
            "its config, and --policy leaves other policies out.",
        )


def _fold(policy: PolicyIR, traced: guest.TracedWrappers) -> None:
    if traced.why_after:
        policy.assumptions = [
            *policy.assumptions,
            Assumption(
                f"The wrapper {traced.after} {traced.why_after}, so the artifact begins after it. Keep it, and the "
                "wrappers inside it, around your environment.",
                f"--after {traced.after}",
            ),
        ]
    if traced.folded or traced.after:
        policy.folding = Folding(
            tuple(traced.folded), traced.after, policy.observation_space, policy.action_space
        )
    if (program := traced.program) is None:
        return
    bare, sent = _pair(traced.bare_spaces)
    taken = {
        tensor_name("observation", path): (("obs", *path), leaf)
        for path, leaf in leaves(policy.observation_space)
    }
    given = nests.flatten(
        {"obs": nests.apply(lambda item: item.node, observed(bare)), "reward": previous_reward()}
    )
    lowering = Lowering(program, "wrappers", given)
    for node in graph_inputs(policy):
        if node.name == "reward" and traced.reward_refusal:
            raise Error("unsupported", traced.reward_refusal)
        if traced.memory_refusal and (node.name == "reward" or node.next):
            raise Error("unsupported", traced.memory_refusal)
        if node.name == "reward":
            _become(node, cast(lowering.output(("reward",))))
        elif node.name in taken:
            _become(node, _fitted(program, lowering, *taken[node.name]))

    def to_env(action: Features) -> Features:
        chosen = nests.flatten({"action": nests.apply(_as_sent, action)})
        own = Lowering(program, "wrappers", chosen)
        outputs = (
            Feature(_fitted(program, own, ("action", *path), leaf), leaf) for path, leaf in leaves(sent)
        )
        features: Features = nest(sent, outputs)
        return features

    policy.observation_space, policy.env_action_space = bare, sent
    policy.action_transforms = {**policy.action_transforms, "wrappers": to_env}


def _as_sent(feature: Feature) -> Node:
    return cast(feature.node, tensor_dtype(feature.leaf))


def _fitted(program: Program, lowering: Lowering, path: nests.Path, leaf: Leaf) -> Node:
    """Return an output in the shape and type of the space that it must fit."""
    node = lowering.output(path) if path in program.outputs else None
    is_whole = not (isinstance(leaf, Box) and leaf.is_float)
    if node is None or node.size != math.prod(leaf.shape) or (is_whole and node.dtype != "int64"):
        found = f"{node.dtype} of the shape {node.shape}" if node else "nothing"
        raise Error(
            "mismatch",
            f"For {'.'.join(map(str, path))}, the wrappers give {found}, and its space is {leaf}. "
            "Make the wrappers' spaces say what they give.",
        )
    return cast(reshape(node, *leaf.shape), tensor_dtype(leaf))


def _become(node: Node, source: Node) -> None:
    """Turn a graph input into a computed value, for all the nodes that use it."""
    node.op, node.inputs, node.name = "Identity", (source,), ""
