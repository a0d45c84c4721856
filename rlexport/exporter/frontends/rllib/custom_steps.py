"""The user's connectors and preprocessors as transforms: what goes into their trace, and what is made of it."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec

from rlexport.errors import Error, brief, shell_word
from rlexport.exporter.frontends.rllib.checkpoint.stored import Connector, maps_agents
from rlexport.exporter.frontends.rllib.context import BY_AGENT, Context
from rlexport.exporter.frontends.rllib.custom_model import model_config, note_environment
from rlexport.exporter.frontends.rllib.guest_values import plain_value
from rlexport.exporter.frontends.rllib.key_orders import assume_orders, orders_for_code, pass_on_sources
from rlexport.exporter.graph.distributions import raw_action
from rlexport.exporter.graph.nodes import Node, cast, reshape, take
from rlexport.exporter.graph.recurrent import earlier, previous_reward, window
from rlexport.exporter.graph.transforms import Feature, Features, members, space_of
from rlexport.exporter.safe_load.stubs import short_name
from rlexport.exporter.tracing.programs import Lowering, check_program, draw
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Space, leaves, nest
from rlexport.formats.spaces.gym import from_guest
from rlexport.isolation.guest.numpy_tracing.connectors import ConnectorRequest, TracedConnector
from rlexport.isolation.guest.numpy_tracing.program import Operation, Program
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.launcher import call_guest

NO_ACTION_CONNECTORS = "--set module_to_env_connector=null"


@dataclass
class History:
    """The state from which connectors read earlier steps.

    An episode keeps each observation as the whole pipeline left it, so that is known only at the end.
    """

    action_space: Space
    _pending: list[tuple[str, nests.Path, Node]] = field(default_factory=list)  # Each with its refusal.

    def inputs(self, program: Program, name: str, refusal: str) -> dict[nests.Path, Node]:
        """Return a node for each of the program's inputs that looks back. `finish` may raise `refusal`."""
        wanted = [item for item in program.operations if item.kind == "input"]
        wanted = [item for item in wanted if item.value[0] in ("observations", "actions", "rewards")]
        found, queues = {}, dict[nests.Path, Node]()
        for item in wanted:
            column, ago, *path = item.value
            count = max(other.value[1] for other in wanted if other.value[0] == column)
            key = (column, *path)
            if key not in queues:
                queues[key] = self._queue(name, key, item, count, refusal)
            found[item.value] = reshape(take(queues[key], 0, count - ago, count - ago + 1), *item.shape)
        return found

    def _queue(self, name: str, key: nests.Path, wanted: Operation, count: int, refusal: str) -> Node:
        state, path = tensor_name(name, key), key[1:]
        if key[0] == "rewards":
            return window(previous_reward(), state, count)
        if key[0] == "actions":
            return earlier(raw_action(path, dict(leaves(self.action_space))[path]), state, count)
        self._pending.append((refusal, path, Node("Identity", (), wanted.shape, wanted.dtype)))
        return earlier(self._pending[-1][2], state, count)

    def finish(self, kept: Features) -> None:
        """Say what the episode keeps of this step's observation."""
        features = nests.flatten(kept)
        for refusal, path, node in self._pending:
            last = features[path].node if path in features else None
            if not last or last.shape != node.shape or (node.dtype == "int64" and "float" in last.dtype):
                raise Error("unsupported", refusal)
            node.inputs = (cast(last, node.dtype),)


def _way_out(context: Context, name: str) -> str:
    is_repeated = _count(context.stored.observation_connectors, name) > 1
    last = f"the last {name}" if is_repeated else "it"
    return f"To apply {last} and the steps before it yourself, and keep those after it, add --after {shell_word(name)}"


def _count(connectors: list[Connector] | None, name: str) -> int:
    return sum(short_name(item.name) == name for item in connectors or [])


def observation_connector(
    context: Context,
    connector: Connector,
    features: Features,
    history: History,
    agent: str | None,
    *,
    is_in_batch: bool,
) -> tuple[Features, bool]:
    """Return the connector's result, and whether that lies in the batch instead of the episode."""
    name = short_name(connector.name)
    if connector.state and _count(context.stored.observation_connectors, name) > 1:
        raise Error(
            "unsupported",
            f"The pipeline has several of {name}. RLlib saves their states into one folder, so all but the last "
            f"are lost. Give each a class of its own, and train again.\n{_way_out(context, name)}",
        )
    request = _request(context, connector, "obs", space_of(features), history.action_space, agent)
    request = replace(request, is_in_batch=is_in_batch)
    return _observation_step(context, request, f"The connector {name}", name, features, history)


def declared_space(
    context: Context, connector: Connector, spaces: tuple[Space, Space], agent: str | None
) -> Space:
    """Return the space of a connector's output, as its code declares it."""
    request = replace(_request(context, connector, "obs", *spaces, agent), only_space=True)
    advice = "Give the space of its output with --spaces."
    return from_guest(_trace(context, request, f"The connector {short_name(connector.name)}", advice).space)


def action_connector(
    context: Context, connector: Connector, spaces: tuple[Space, Space], agent: str | None, *, is_scaled: bool
) -> Callable[[Features], Features]:
    name = short_name(connector.name)
    request = replace(_request(context, connector, "actions", *spaces, agent), is_scaled=is_scaled)
    advice = (
        f"For the module's own actions, before this connector and any rescaling, add {NO_ACTION_CONNECTORS}"
    )
    traced = _trace(context, request, f"The connector {name}", advice)
    assert traced.program
    inputs = {item.value[0] for item in traced.program.operations if item.kind == "input"}
    if inputs - {"given"} or (traced.shows_agent and len(context.checkpoint.agent_spaces) > 1):
        raise Error("unsupported", f"The connector {name} makes the action depend on the episode. {advice}")
    prefix = _claim(context, name)

    def transform(features: Features) -> Features:
        assert traced.program
        lowering = Lowering(traced.program, prefix, _given(features))
        changed = []
        for (path, _), item in zip(leaves(spaces[1]), members(features, sort=False), strict=True):
            node = lowering.output(("result", *path)) if ("result", *path) in traced.program.outputs else None
            if not node or node.size != item.node.size:
                raise Error("unsupported", f"The connector {name} changes the action's shape. {advice}")
            changed.append(replace(item, node=cast(reshape(node, *item.node.shape), item.node.dtype)))
        return nest(spaces[1], iter(changed))  # type: ignore[no-any-return]

    return transform


def preprocessor(context: Context, name: str, features: Features) -> Feature:
    config = model_config(context)["model"]
    space = msgspec.to_builtins(space_of(features))
    request = ConnectorRequest(list(context.options.code or ()), name, "", space, space, config)
    history = History(space_of(features))
    result, _ = _observation_step(context, request, f"The preprocessor {name}", name, features, history)
    return members(result)[0]


def _request(
    context: Context, connector: Connector, column: str, observed: Space, acted: Space, agent: str | None
) -> ConnectorRequest:
    prefix = f"connectors.{short_name(connector.name)}."
    given = {
        key.removeprefix(prefix): value
        for key, value in context.options.settings.items()
        if key.startswith(prefix) and context.settings.is_given(key) and key != f"{prefix}defaults"
    }
    is_multi_agent = maps_agents(context.stored.observation_connectors or [])
    agents = (
        list(dict.fromkeys([agent or "agent", *context.checkpoint.agent_spaces])) if is_multi_agent else []
    )
    team = context.checkpoint.agent_spaces if agents else {}
    return ConnectorRequest(
        list(context.options.code or ()),
        connector.name,
        column,
        msgspec.to_builtins(observed),
        msgspec.to_builtins(acted),
        plain_value(connector.arguments, prefix[:-1]),
        plain_value(connector.positional, prefix[:-1]),
        plain_value(connector.state, f"{prefix}state"),
        agents=agents,
        team_spaces=msgspec.to_builtins(team) if team.get(agent or "") == (observed, acted) else {},
        module=context.policy_id if agents else None,
        given=plain_value(given, prefix[:-1]),
        agent_ids=plain_value(context.checkpoint.agent_ids, "agents"),
        modules=[*context.checkpoint.policies, *context.checkpoint.unread_policies] if agents else [],
    )


def _trace(context: Context, request: ConnectorRequest, what: str, advice: str) -> TracedConnector:
    """Return a checked trace. It is made once for all agents, unless the code asks whose episode it is."""
    shared = pickle.dumps(replace(request, agents=sorted(request.agents), module=None))
    own = pickle.dumps(request)
    found = context.traces.get(shared) or context.traces.get(own)
    if found is None:
        try:
            found = call_guest(
                ".numpy_tracing.connectors:main",
                request,
                python=context.options.python,
                purpose=f"Tracing {what[0].lower()}{what[1:]}",
                answer=draw,
            )
            if found.program:
                check_program(found.program, "It")
        except Error as error:
            is_final = error.code in ("unsupported", "mismatch")
            message = f"{what} can't be traced: {error.message}" if is_final else error.message
            found = Error(error.code, f"{message}\n{advice}")
        is_own = isinstance(found, Error) or found.shows_agent or found.shows_module
        context.traces[own if is_own else shared] = found
    if isinstance(found, Error):
        raise found
    if found.shows_agent:
        context.traces[BY_AGENT] = True
    note_environment(context, found.assumptions, found.ray_version)
    key = f"connectors.{short_name(request.name)}"
    if found.unrecorded and context.settings.get(f"{key}.defaults", None) is not True:
        context.notes.assume(
            f"Nothing records the arguments {brief(found.unrecorded)} of {short_name(request.name)}, so it got "
            f"its defaults. Give others with --set {key}.NAME=VALUE.",
            f"--set {key}.defaults=true",
        )
    return found  # type: ignore[no-any-return]


def _given(features: Features) -> dict[nests.Path, Node]:
    return nests.flatten({"given": nests.apply(lambda item: item.node, features)})


def _observation_step(
    context: Context, request: ConnectorRequest, what: str, name: str, features: Features, history: History
) -> tuple[Features, bool]:
    """Trace code that takes the observation. Return its result, and whether that lies in the batch."""
    orders, guessed = orders_for_code(context, features)
    request = replace(request, orders=orders, guessed_orders=guessed)
    traced = _trace(context, request, what, _way_out(context, name))
    assert traced.program
    if traced.depends_on_order:
        assume_orders(context, features, guessed, what)
    prefix = _claim(context, name)
    refusal = (
        f"The connector {name} reads earlier observations, which the connectors after it have reshaped.\n"
        f"{_way_out(context, name)}"
    )
    lowering = Lowering(
        traced.program, prefix, _given(features) | history.inputs(traced.program, prefix, refusal)
    )
    result = lowering.features("result", from_guest(traced.space) if traced.space["type"] else None)
    pass_on_sources(features, result)
    return result, traced.edits_batch


def _claim(context: Context, name: str) -> str:
    """Note that the entry holds this step, and return a prefix for its tensors that no other step has."""
    while name in context.traced:
        name += "_again"
    context.traced[name] = None
    return tensor_name("code", (name,))
