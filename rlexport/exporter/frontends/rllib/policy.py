"""The IR of one stored policy, from its spaces to its actions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rlexport.errors import Error, listing
from rlexport.exporter.frontends.rllib.actions import acted_space, action_transforms, custom_action_connectors
from rlexport.exporter.frontends.rllib.algorithms import FAMILIES, identify
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.custom_parts import is_traced, refuse_custom_parts
from rlexport.exporter.frontends.rllib.examples import example_network, with_mask
from rlexport.exporter.frontends.rllib.migrated import FOLDER_KEYS, unwrapped
from rlexport.exporter.frontends.rllib.module_stack.agents import Role, roles
from rlexport.exporter.frontends.rllib.module_stack.connectors import (
    input_space,
    module_input,
    skipped_connectors,
)
from rlexport.exporter.frontends.rllib.module_stack.inference import infer_module_settings
from rlexport.exporter.frontends.rllib.module_stack.networks import module_network
from rlexport.exporter.frontends.rllib.notes import Notes
from rlexport.exporter.frontends.rllib.policy_stack.atari import atari_wrappers
from rlexport.exporter.frontends.rllib.policy_stack.inference import has_rllib_names, infer_settings
from rlexport.exporter.frontends.rllib.policy_stack.inputs import (
    connected_input,
    model_input,
    preprocessor_name,
)
from rlexport.exporter.frontends.rllib.policy_stack.networks import policy_network
from rlexport.exporter.frontends.rllib.settings import Settings
from rlexport.exporter.frontends.rllib.spaces import find_spaces, given_spaces
from rlexport.exporter.frontends.rllib.versions import NEWEST, infer_release, parse_version
from rlexport.exporter.frontends.rllib.weights import NamedWeights, Order, Weights, with_positional
from rlexport.exporter.graph.ir import PolicyIR
from rlexport.exporter.graph.lowering import action_memory
from rlexport.exporter.graph.transforms import numbers
from rlexport.exporter.options import ConvertOptions
from rlexport.exporter.safe_load.stubs import short_name
from rlexport.formats.spaces import Array, Discrete, SpacePair
from rlexport.formats.spec import Wrapper


def open_context(
    checkpoint: Checkpoint, policy_id: str, options: ConvertOptions, traces: dict[bytes, Any] | None = None
) -> Context:
    stored, notes = unwrapped(checkpoint.policies[policy_id], options.settings), Notes()
    release = infer_release(checkpoint, stored, options.settings.get("ray_version"))
    if release.earliest[:2] > parse_version(NEWEST)[:2]:
        notes.assume(
            f"Ray {release} is newer than any that this rlexport knows. It is assumed to act as {NEWEST} does; "
            "`rlexport verify --against` can check that.",
            f"--set ray_version={NEWEST}",
        )
    if not stored.config_is_own and options.settings.get("trial_config") is not True:
        notes.assume(
            f"The config comes from the {stored.config_source} beside the checkpoint, and nothing shows that the "
            "two are of one run. If they are not, convert a copy of the checkpoint without the trial's files.",
            "--set trial_config=true",
        )
    config = stored.config if stored.model_config is None else {**stored.config, "model": stored.model_config}
    complete = ("model.",) if stored.model_config is not None else ()
    covered = ("",) if stored.config_kind else complete
    settings = Settings(options.settings, config, covered, release, notes, stored.disputed)
    settings.asked.update(FOLDER_KEYS if stored.is_migrated else ())
    return Context(checkpoint, policy_id, stored, options, settings, notes, {} if traces is None else traces)


def policy_irs(context: Context) -> dict[str, PolicyIR]:
    """Return the artifact's entries for a stored policy: one, unless its agents have filters of their own."""
    notes = context.notes
    for problem in context.stored.problems:
        notes.refuse(problem)
    if context.stored.weights is None:  # No option would help.
        notes.raise_refusals()
    _require_known_weights(context)
    with notes.gathering():
        context.settings.algorithm = identify(context)
    with notes.gathering():
        refuse_custom_parts(context)
    found: list[tuple[Role, SpacePair]] = []
    with notes.gathering():
        # A problem may be a space that is recorded and unsupported, and then giving one would not help.
        for role in [] if context.stored.problems else roles(context):
            spaces = context.checkpoint.agent_spaces.get(role.agent) if role.agent is not None else None
            found.append((role, spaces or _spaces(context)))
    notes.raise_refusals()
    try:
        return {role.name: _policy_ir(replace(context, traced={}), role, spaces) for role, spaces in found}
    except Error as error:
        if error.code not in ("mismatch", "unsupported") or not notes.assumptions:
            raise
        assumed = ", ".join(item.settle for item in notes.assumptions)
        raise Error(
            error.code, f"{error}\nThe files don't record these, which were assumed: {assumed}"
        ) from error


def _after(context: Context) -> str | None:
    """Return the connector or preprocessor whose output the artifact takes, if it does not take the environment's."""
    name = preprocessor_name(context)
    if name and context.options.after in (name, short_name(name)):
        return name
    skipped = skipped_connectors(context) if context.checkpoint.layout == "rlmodule" else []
    return short_name(skipped[-1].name) if skipped else None


def _spaces(context: Context) -> SpacePair:
    if preprocessor_name(context) and _after(context) and not given_spaces(context):
        raise Error(
            "needs-spaces",
            f"Give the space of the output of {_after(context)}, and the action's, with --spaces FILE.",
        )
    observed, acted = find_spaces(
        context,
        trusts_observation=not preprocessor_name(context),
        takes_given=bool(preprocessor_name(context) or not _after(context)),
    )
    return with_mask(context, observed, acted), acted


def _require_known_weights(context: Context) -> None:
    weights = context.stored.weights
    is_bare = context.checkpoint.layout == "weights" and context.stored.model_config is None
    if (
        is_bare
        and context.options.code is None
        and isinstance(weights, dict)
        and not has_rllib_names(weights)
    ):
        raise Error(
            "unsupported",
            f"The file is not an RLlib checkpoint, but bare weights, and no built-in model has the tensors "
            f"{listing(weights)}. For a custom ModelV2, give its file with --code and its spaces with --spaces or "
            "--env. --weights-only writes the tensors as they are.",
        )


def framework(context: Context) -> str:
    weights, stated = context.stored.weights, context.settings.get("framework", None)
    if isinstance(weights, dict):
        return "tf" if any("/" in str(name) for name in weights) else "torch"
    if isinstance(weights, list):
        return "tf" if context.settings.algorithm == "MADDPG" else "tf2"
    if context.settings.get("use_pytorch", None) is True:
        return "torch"
    if stated is None and FAMILIES[context.settings.algorithm] == "evolution":
        stated = context.settings.get("framework", "tf", inferable=False)
    return {"tfe": "tf2", "tf2": "tf2", "torch": "torch"}.get(str(stated), "tf")


def _policy_ir(context: Context, role: Role, spaces: SpacePair) -> PolicyIR:
    stored = context.stored
    observation_space, action_space = spaces[0], acted_space(spaces[1], context.settings)
    training: dict[str, Array] = {}
    wrappers: list[Wrapper] = []
    inputs, traced = None, is_traced(context)
    if context.checkpoint.layout == "rlmodule":
        if stored.model_config is None and isinstance(stored.weights, dict):
            context.settings.inferred = infer_module_settings(stored.weights)
        features = module_input(context, spaces, role.agent, training)
        observation_space = input_space(context, spaces, role.agent)
        inputs = connected_input(features) if stored.is_migrated else None
    else:
        if not (context.settings.recorded or traced) and isinstance(stored.weights, dict):
            is_torch, family = framework(context) == "torch", FAMILIES[context.settings.algorithm]
            context.settings.inferred = infer_settings(stored.weights, is_torch, family, action_space)
        observation_space, wrappers = atari_wrappers(context, observation_space)
        inputs = model_input(context, observation_space, bool(wrappers), training)
        features = inputs.parts if inputs.whole is None else numbers(inputs.whole)

    def build(weights: Weights) -> Network:
        if example := example_network(context):
            return example(context, weights, inputs.parts if inputs else features, action_space)
        if stored.module_class or inputs is None:
            return module_network(context, weights, features, action_space)
        return policy_network(context, weights, inputs, action_space)

    if traced:
        from rlexport.exporter.frontends.rllib.custom_model import custom_network

        acted = observation_space, action_space
        network = custom_network(context, framework(context), features, inputs, acted, bool(wrappers))
    else:
        network = _with_weights(context, build, training)
    # RLlib scales by the environment's space, so not the vector that MADDPG sends for a Discrete one.
    sent = spaces[1] if isinstance(spaces[1], Discrete) else action_space
    transforms = action_transforms(context, (observation_space, sent), role.agent)
    if network.distribution.kind != "deterministic" and not context.settings.rule("can_stop_exploring"):
        context.notes.deviate(
            "This Ray always samples its actions. Here, unless you explore, it is the likeliest."
        )
    policy = PolicyIR(
        observation_space,
        action_space,
        network.dist_inputs,
        network.value,
        network.distribution,
        training,
        role.serves,
        wrappers,
        context.notes.assumptions,
        context.notes.deviations,
        transforms,
        after=_after(context),
        traced=tuple(context.traced),
    )
    if custom_action_connectors(context) and action_memory(policy):
        raise Error(
            "unsupported",
            "The policy remembers its actions as a custom module-to-env connector has changed them, which is not "
            "supported. To apply the connectors that read earlier actions yourself, name the last with --after NAME",
        )
    return policy


def _with_weights(
    context: Context, build: Callable[[Weights], Network], training: dict[str, Array]
) -> Network:
    stored, kind = context.stored.weights, framework(context)
    if stored is None:
        raise Error("no-weights", "The checkpoint holds no weights for this policy.")
    if isinstance(stored, dict):
        weights = NamedWeights(stored, kind == "torch")
        network = build(weights)
        weights.finish()
        training |= weights.training
        return network
    orders: dict[str, Order] = {"tf": "created", "tf2": "keras", "torch": "sorted"}
    is_flat_ppo = isinstance(stored, np.ndarray) and context.settings.algorithm == "PPO"
    spare = context.settings.rule("flat_ppo_coefficients") if is_flat_ppo else 0
    return with_positional(stored, orders[kind], spare, build)
