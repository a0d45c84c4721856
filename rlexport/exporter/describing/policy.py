"""Describing one stored policy, from its spaces to its actions."""

from collections.abc import Callable

import numpy as np

from rlexport.exporter.building.description import PolicyDescription
from rlexport.exporter.describing.action_spaces import acted_space
from rlexport.exporter.describing.algorithms import FAMILIES, identify
from rlexport.exporter.describing.context import Context, Hints, Network
from rlexport.exporter.describing.custom_parts import is_traced, refuse_custom_parts
from rlexport.exporter.describing.dating import date
from rlexport.exporter.describing.environments import SpacePair
from rlexport.exporter.describing.features import numbers
from rlexport.exporter.describing.finding_spaces import find_spaces
from rlexport.exporter.describing.module_stack.agents import Role, roles
from rlexport.exporter.describing.module_stack.connectors import module_input
from rlexport.exporter.describing.module_stack.inference import infer_module_settings
from rlexport.exporter.describing.module_stack.networks import module_network
from rlexport.exporter.describing.nameless import Order, with_nameless
from rlexport.exporter.describing.notes import Notes
from rlexport.exporter.describing.policy_stack.atari import atari_wrappers
from rlexport.exporter.describing.policy_stack.inference import has_rllib_names, infer_settings
from rlexport.exporter.describing.policy_stack.inputs import model_input
from rlexport.exporter.describing.policy_stack.networks import policy_network
from rlexport.exporter.describing.releases import NEWEST, parse_version
from rlexport.exporter.describing.scaling import with_scaling
from rlexport.exporter.describing.settings import Settings
from rlexport.exporter.describing.weights import NamedWeights, Weights
from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.formats.errors import Error, listing
from rlexport.formats.spaces import Array, Discrete
from rlexport.formats.spec import Wrapper


def open_context(checkpoint: Checkpoint, policy_id: str, hints: Hints) -> Context:
    stored, notes = checkpoint.policies[policy_id], Notes()
    release = date(checkpoint, stored, hints.settings.get("ray_version"))
    if release.earliest[:2] > parse_version(NEWEST)[:2]:
        notes.assume(
            f"Ray {release} is newer than any that this rlexport knows. It is assumed to act as {NEWEST} does; "
            "`rlexport verify --against` can check that.",
            f"--set ray_version={NEWEST}",
        )
    if not stored.config_is_own and hints.settings.get("trial_config") is not True:
        notes.assume(
            f"The config comes from the {stored.config_source} beside the checkpoint, and nothing shows that the "
            "two are of one run. If they are not, convert a copy of the checkpoint without the trial's files.",
            "--set trial_config=true",
        )
    config = stored.config if stored.model_config is None else {**stored.config, "model": stored.model_config}
    complete = ("model.",) if stored.model_config is not None else ()
    settings = Settings(hints.settings, config, ("",) if stored.config_kind else complete, release, notes)
    return Context(checkpoint, policy_id, stored, hints, settings, notes)


def describe_policy(context: Context) -> dict[str, PolicyDescription]:
    """The artifact's entries for it: one, unless its agents have filters of their own."""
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
            found.append((role, spaces or find_spaces(context)))
    notes.raise_refusals()
    try:
        return {role.name: _describe(context, role, spaces) for role, spaces in found}
    except Error as error:
        if error.code not in ("mismatch", "unsupported") or not notes.assumptions:
            raise
        assumed = ", ".join(item.settle for item in notes.assumptions)
        raise Error(
            error.code, f"{error}\nThe files don't record these, which were assumed: {assumed}"
        ) from error


def _require_known_weights(context: Context) -> None:
    weights = context.stored.weights
    is_bare = context.checkpoint.layout == "weights" and context.stored.model_config is None
    if is_bare and context.hints.code is None and isinstance(weights, dict) and not has_rllib_names(weights):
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
        stated = context.settings.get("framework", "tf", traceless=True)
    return {"tfe": "tf2", "tf2": "tf2", "torch": "torch"}.get(str(stated), "tf")


def _describe(context: Context, role: Role, spaces: SpacePair) -> PolicyDescription:
    stored = context.stored
    observation_space, action_space = spaces[0], acted_space(spaces[1], context.settings)
    training: dict[str, Array] = {}
    wrappers: list[Wrapper] = []
    inputs, traced = None, is_traced(context)
    if context.checkpoint.layout == "rlmodule":
        if stored.model_config is None and isinstance(stored.weights, dict):
            context.settings.inferred = infer_module_settings(stored.weights)
        features = module_input(context, spaces, role.agent, training)
    else:
        if not (context.settings.recorded or traced) and isinstance(stored.weights, dict):
            is_torch, family = framework(context) == "torch", FAMILIES[context.settings.algorithm]
            context.settings.inferred = infer_settings(stored.weights, is_torch, family, action_space)
        observation_space, wrappers = atari_wrappers(context, observation_space)
        inputs = model_input(context, observation_space, bool(wrappers), training)
        features = inputs.parts if inputs.whole is None else numbers(inputs.whole)

    def build(weights: Weights) -> Network:
        if stored.module_class or inputs is None:
            return module_network(context, weights, features, action_space)
        return policy_network(context, weights, inputs, action_space)

    if traced:
        from rlexport.exporter.describing.custom_network import custom_network

        acted = observation_space, action_space
        network = custom_network(context, framework(context), features, inputs, acted, bool(wrappers))
    else:
        network = _with_weights(context, build, training)
    # RLlib scales by the environment's space, so not the vector that MADDPG sends for a Discrete one.
    rule = (
        network.rule if isinstance(spaces[1], Discrete) else with_scaling(context, network.rule, action_space)
    )
    if rule.distribution != "deterministic" and not context.settings.rule("can_stop_exploring"):
        context.notes.deviate(
            "This Ray always samples its actions. Here, unless you explore, it is the likeliest."
        )
    return PolicyDescription(
        observation_space,
        action_space,
        network.dist_inputs,
        network.value,
        rule,
        training,
        role.serves,
        wrappers,
        context.notes.assumptions,
        context.notes.deviations,
    )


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
    return with_nameless(stored, orders[kind], spare, build)
