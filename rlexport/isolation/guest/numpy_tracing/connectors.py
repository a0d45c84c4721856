"""Tracing a custom connector or preprocessor, and recording its live answers."""

from __future__ import annotations

import copy
import inspect
import pickle
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Callable, Sequence
from unittest import mock

import numpy as np

from ..configs import revive
from ..errors import Refusal
from ..project import open_code
from ..spaces import from_gym, to_gym
from ..tracing import nests
from .building import build, copied
from .episodes import MAX_LOOKBACK, Episode, TeamEpisode, is_users_call, rllib
from .graph import Escape, escape
from .program import Program, RecordedCall
from .rebinding import Forbidden
from .tracer import Tracer, as_result, by_space

_SIDE_BY_SIDE = 3  # Episodes in one live call, so that a connector that mixes them shows.
_EPISODE_STEPS = 16
_MOST_TEAMMATES = 32
_MODULE_OUTPUTS = ("action_dist_inputs", "action_logp", "vf_preds", "state_out", "embeddings")


@dataclass
class ConnectorRequest:
    """Spaces are in the spec's JSON form, and values as `configs.py` has them."""

    code: list[str]
    name: str
    column: str  # "obs" or "actions". For a preprocessor it is empty.
    observation_space: dict[str, Any]
    action_space: dict[str, Any]
    arguments: dict[str, Any] = field(default_factory=dict)  # For a preprocessor, the model's config.
    positional: tuple[Any, ...] = ()
    state: Any = None
    agents: list[str] = field(default_factory=list)  # The one that is traced comes first.
    # The other agents' observation and action spaces, where they are known. Else they have this agent's.
    team_spaces: dict[str, Any] = field(default_factory=dict)
    module: str | None = None
    is_in_batch: bool = False  # Whether an earlier connector has copied the observation to the batch.
    is_scaled: bool = False  # Whether a later connector makes `actions_for_env` of `actions`.
    only_space: bool = False
    given: dict[str, Any] = field(default_factory=dict)  # The arguments of --set.
    agent_ids: dict[str, Any] = field(default_factory=dict)  # Those that are no text, by their text.
    modules: list[str] = field(default_factory=list)  # All of a multi-agent run.
    orders: nests.Orders = field(default_factory=dict)  # Of the observation's dicts. Others have the space's.
    guessed_orders: nests.Orders = field(default_factory=dict)


@dataclass
class TracedConnector:
    """The program's input `given` is the observation or the action, and its output is `result`."""

    space: dict[str, Any]  # That the code declares for its result.
    assumptions: list[tuple[str, str]] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)  # The arguments that got their defaults.
    program: Program | None = None
    edits_batch: bool = False  # Whether the result is in the batch, and the episode keeps what it had.
    shows_module: bool = False  # Whether it computes something else for another module.
    shows_agent: bool = False
    depends_on_order: bool = False  # Whether a guess of a dict's order changes an answer.
    ray_version: str | None = None


def main(request: ConnectorRequest, draw: Callable[[Any], Any]) -> TracedConnector:
    """`draw` gives a list of samples for each of some spaces."""
    code = open_code(request.code, needs_tensorflow=False)
    kind = code.find_class("ConnectorV2" if request.column else "Preprocessor", request.name)
    values = revive(
        [request.arguments, request.positional, request.state, request.given, request.agent_ids], code
    )
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        make = partial(_Connector if request.column else _Preprocessor, request, kind, *values)
        step = make()
        result = TracedConnector(
            from_gym(step.space), unrecorded=step.unrecorded, shows_agent=step.shows_agent
        )
        if not request.only_space:
            try:
                result.program = step.trace(result)
            except Escape as error:
                raise Refusal("unsupported", f"{error}.") from None
            spaces = [from_gym(to_gym(space)) for space in (request.observation_space, request.action_space)]
            samples = _reordered(draw(spaces), request.orders)
            result.program.episodes = step.record(*samples)
            _require_saved(make(), samples, result.program.episodes, step)
            result.depends_on_order = any(
                _answers(step.record(*_reordered(samples, orders))) != _answers(result.program.episodes)
                for orders in nests.other_orders(request.guessed_orders)
            )
            if isinstance(step, _Connector) and request.agents:
                step.require_alone(*samples)
                step.note_whose(result)
    code.raise_caught_failure()
    result.assumptions, result.ray_version = code.assumptions, sys.modules["ray"].__version__
    return result


def _reordered(samples: list[list[Any]], orders: nests.Orders) -> list[list[Any]]:
    observations, actions = samples
    return [[nests.reordered(item, orders) for item in observations], actions]


def _require_saved(twin: Any, samples: Any, episodes: list[list[RecordedCall]], first: Any) -> None:
    """Refuse code whose answers hang on values that the checkpoint lacks: random ones, or ones that it learns."""
    is_connector = isinstance(twin, _Connector)
    advice = "Save them with `get_state` and `set_state`, and train again." if is_connector else "Seed them."
    if is_connector:
        twin.kept = first.kept
    if _answers(twin.record(*samples)) != _answers(episodes):
        raise Refusal(
            "no-weights",
            f"Two copies of {twin.name} give different answers, so it draws random values when it is made, and "
            f"those of training were never saved. {advice}",
        )
    if is_connector:
        twin.explore(*samples)
        if _answers(twin.record(*samples)) != _answers(episodes):
            raise Refusal(
                "no-weights",
                f"{twin.name} answers differently after it has explored, so it learns values in training that "
                f"were never saved. {advice}",
            )


class _Preprocessor:
    def __init__(self, request: ConnectorRequest, kind: Any, config: dict[str, Any], *_: Any) -> None:
        self._request, self.name, self.shows_agent = request, kind.__name__, False
        self.unrecorded: list[str] = []
        self._live = kind(to_gym(request.observation_space), {**rllib("models:MODEL_DEFAULTS"), **config})
        self._live.check_shape = lambda _: None  # It counts its calls.
        shape = tuple(int(size) for size in self._live.shape)
        self.space = to_gym(
            {"type": "Box", "shape": shape, "dtype": "float32", "low": -np.inf, "high": np.inf}
        )

    def trace(self, _: TracedConnector) -> Program:
        tracer = Tracer()
        given = nests.reordered(
            tracer.input(("given",), self._request.observation_space), self._request.orders
        )
        found = tracer.run(
            lambda item: as_result(self._live.transform(item), None), given, owners=[self._live]
        )
        return tracer.program({"result": found})

    def record(self, observations: list[Any], _: list[Any]) -> list[list[RecordedCall]]:
        calls = []
        for item in observations:
            with suppress(Exception):  # It may reject what its environment never gives.
                result = np.array(self._live.transform(copy.deepcopy(item)))
                calls.append([RecordedCall(nests.flatten({"given": item}), {("result",): result})])
        return calls


class _Connector:
    def __init__(
        self,
        request: ConnectorRequest,
        kind: Any,
        arguments: dict[str, Any],
        positional: Any,
        state: Any,
        given: dict[str, Any],
        agent_ids: dict[str, Any],
    ) -> None:
        self._request, self._module = request, request.module
        self._agents = {agent_ids.get(name, name): name for name in request.agents}  # With their text.
        self._agent = next(iter(self._agents), None)
        self._observed, self._acted = to_gym(request.observation_space), to_gym(request.action_space)
        live, self.unrecorded = build(kind, positional, arguments, given)
        self._live, self._state, self.name, self._explores = live, state, kind.__name__, False
        _fit_to_this_ray(live)
        live.input_action_space = self._for_all(request.action_space, 1)
        live.input_observation_space = self._for_all(request.observation_space, 0)
        self._restore()
        if self._own(live.action_space, self._acted) != self._acted:
            raise Refusal("unsupported", "It changes the action space.")
        is_observing = request.column == "obs"
        self.space = self._own(live.observation_space, self._observed) if is_observing else self._acted
        self.shows_agent = is_observing and self._tells_agents_apart()
        self.kept = self.space if is_observing else self._observed  # What the episode holds of earlier steps.

    def _restore(self) -> None:
        if self._state:
            self._live.set_state(copied(self._state))

    def explore(self, observations: list[Any], actions: list[Any]) -> None:
        """Run it as training does, and then put back what the checkpoint saved."""
        self._explores = True
        self.record(observations, actions)
        self._explores = False
        self._restore()

    def _for_all(self, space: dict[str, Any], side: int) -> Any:
        known = self._request.team_spaces
        spaces = {
            agent: known[name][side] if name in known else space for agent, name in self._agents.items()
        }
        return to_gym({"type": "Dict", "spaces": spaces} if spaces else space)

    def _tells_agents_apart(self) -> bool:
        """Return whether it declares different results for agents that have the same observation space."""
        taken = self._for_all(self._request.observation_space, 0)
        declared = getattr(self._live.observation_space, "spaces", None)
        alike = [agent for agent in self._agents if taken[agent] == self._observed]
        return isinstance(declared, dict) and any(
            declared.get(agent, self.space) != self.space for agent in alike
        )

    def _own(self, space: Any, otherwise: Any) -> Any:
        members = getattr(space, "spaces", None)
        if isinstance(members, dict) and self._agent in members:
            return members[self._agent]
        return otherwise if space is None else space

    def trace(self, result: TracedConnector) -> Program:
        """Trace it as one that writes its result to the episode, or else as one that writes to the batch."""
        try:
            program = self._trace(result)
            if not result.edits_batch or self.kept == self._observed:
                return program
        except Escape as first:
            if self.kept == self._observed:
                raise
            self.kept = self._observed
            with suppress(Escape):
                program = self._trace(result)
                if result.edits_batch:
                    return program
            raise first
        self.kept = self._observed
        return self._trace(result)

    def note_whose(self, result: TracedConnector) -> None:
        """Trace it for the other agents and modules, to see whether one trace will do for all.

        Their ids also reach the code through the batch's keys.
        """

        def differs(name: str, value: Any) -> bool:
            with mock.patch.object(self, name, value), suppress(Escape, Refusal):
                return pickle.dumps(self._trace(TracedConnector(result.space)).operations) != own
            return True

        own = pickle.dumps(self._trace(TracedConnector(result.space)).operations)
        known = self._request.team_spaces
        spaces = known.get(self._agents[self._agent])
        alike = [agent for agent, name in self._agents.items() if known.get(name) == spaces]
        result.shows_agent = result.shows_agent or any(differs("_agent", agent) for agent in alike[1:])
        result.shows_module = any(differs("_module", module) for module in self._request.modules)

    def require_alone(self, observations: list[Any], actions: list[Any]) -> None:
        """Refuse a connector that answers differently once other agents are in the episode."""
        rows = [(observation, action, 0.0) for observation, action in zip(observations, actions)]
        others = list(self._agents)[1 : 1 + _MOST_TEAMMATES]
        for script in (rows[at : at + 4] for at in range(0, len(rows), 4)):
            for alone, together in zip(self._play([script]), self._play([script], others)):
                if _answers([alone[: len(together)]]) != _answers([together]):
                    raise Refusal(
                        "unsupported", "It uses other agents, and an artifact acts for one at a time."
                    )

    def _trace(self, result: TracedConnector) -> Program:
        request, tracer, places = self._request, Tracer(), set()
        is_observing = request.column == "obs"

        def call(given: Any) -> Any:
            in_episode = given if is_observing and not request.is_in_batch else None
            spaces = {"observations": self.kept, "actions": self._acted}
            episode = Episode(tracer, in_episode, spaces, self._agent, self._module)
            key = ("episode", self._agent, self._module) if request.agents else ("episode",)
            batch = _Batch({} if in_episode is not None else {request.column: {key: [given]}})
            episodes = [TeamEpisode({self._agent: episode}) if request.agents else episode]
            batch = self._call(
                batch, episodes, Forbidden("calls the RLModule"), Forbidden("uses `shared_data`")
            )
            result.shows_agent |= episode.shows_agent
            found = self._in(batch, key)
            places.add(found is not None)
            if found is not None and episode.is_edited:
                escape("writes observations to both the episode and the batch")
            return as_result(episode.current if found is None else found, self.space)

        given = tracer.input(("given",), request.observation_space if is_observing else request.action_space)
        found = tracer.run(call, nests.reordered(given, request.orders), owners=[self._live])
        if len(places) > 1:
            raise Escape("it writes to the batch on some steps only")
        result.edits_batch = places.pop()
        return tracer.program({"result": found})

    def _call(self, batch: Any, episodes: list[Any], module: Any, shared: Any) -> Any:
        column = (
            "data" if "data" in inspect.signature(self._live.__call__).parameters else "batch"
        )  # Before 2.36.
        return self._live(
            rl_module=module,
            episodes=episodes,
            explore=self._explores,
            shared_data=shared,
            metrics=_Metrics(),
            **{column: batch},
        )

    def _in(self, batch: Any, key: tuple[Any, ...]) -> Any:
        """Return what a batch holds for the module or the environment, or None."""
        columns = [self._request.column] if self._request.column == "obs" else ["actions_for_env", "actions"]
        for column in set(batch) - set(columns):
            escape(f"adds the column {column!r} to the batch")
        for column in columns[-1:] if self._request.is_scaled else columns:
            if column in set(batch):
                items = batch[column]
                (item,) = items[key] if isinstance(items, dict) else items
                return item
        return None

    def record(self, observations: list[Any], actions: list[Any]) -> list[list[RecordedCall]]:
        rewards = np.random.RandomState(0).normal(0, 3, len(actions)).astype(np.float32).tolist()
        rows = list(zip(observations, actions, rewards))
        rows = [row for row in rows if self._play([[row]])]  # It may reject what its environment never gives.
        episodes, size = [], _SIDE_BY_SIDE * _EPISODE_STEPS
        for group in (rows[at : at + size] for at in range(0, len(rows), size)):
            episodes += self._play([group[at::_SIDE_BY_SIDE] for at in range(min(_SIDE_BY_SIDE, len(group)))])
        return episodes

    def _play(self, scripts: list[list[Any]], others: Sequence[Any] = ()) -> list[list[RecordedCall]]:
        """Record the live connector on real episodes side by side, until one ends or it raises.

        The agents `others` take part in the first episode, with drawn observations and actions.
        """
        request, is_observing = self._request, self._request.column == "obs"
        names = {"agent_id": self._agent, "module_id": request.module} if request.agents else {}
        episodes = [
            rllib("env.single_agent_episode:SingleAgentEpisode")(
                observation_space=self._observed, action_space=self._acted, **names
            )
            for _ in scripts
        ]
        keys = [
            (item.id_, self._agent, request.module) if request.agents else (item.id_,) for item in episodes
        ]
        calls: list[list[RecordedCall]] = [[] for _ in scripts]
        mates = {agent: self._teammate(agent, episodes[0].id_) for agent in others}
        with suppress(Exception, Escape):
            for rows in map(copy.deepcopy, zip(*scripts)):
                inputs = []
                for episode, (observation, action, reward) in zip(episodes, rows):
                    episode.multi_agent_episode_id = episode.id_ if request.agents else None
                    _step(episode, observation, action, reward)
                    inputs.append(
                        {"given": observation if is_observing else action, **self._history(episode)}
                    )
                batch = {}
                if request.is_in_batch or not is_observing:
                    batch[request.column] = {key: [item["given"]] for key, item in zip(keys, inputs)}
                recorded = [nests.flatten(copy.deepcopy(item)) for item in inputs]
                for mate in mates.values():
                    _step(mate, mate.observation_space.sample(), mate.action_space.sample(), 1.0)
                    drawn = mate.get_observations(-1) if is_observing else mate.action_space.sample()
                    batch.get(request.column, {})[keys[0][0], mate.agent_id, request.module] = [drawn]
                played = [TeamEpisode({self._agent: episodes[0], **mates})] if mates else episodes
                batch = self._call(batch, played, None, {})
                for own, episode, key, given in zip(calls, episodes, keys, recorded):
                    found = self._in(batch, key)
                    found = episode.get_observations(-1) if found is None else found
                    own.append(
                        RecordedCall(given, nests.flatten({"result": by_space(np.array, found, self.space)}))
                    )
        return [own for own in calls if own]

    def _teammate(self, agent: Any, episode_id: str) -> Any:
        own = [self._request.observation_space, self._request.action_space]
        observed, acted = map(to_gym, self._request.team_spaces.get(self._agents[agent], own))
        observed.seed(0)
        acted.seed(0)
        return rllib("env.single_agent_episode:SingleAgentEpisode")(
            observation_space=observed,
            action_space=acted,
            agent_id=agent,
            module_id=self._module,
            multi_agent_episode_id=episode_id,
        )

    def _history(self, episode: Any) -> dict[str, Any]:
        agos = range(1, min(len(episode), MAX_LOOKBACK) + 1)
        observed = partial(by_space, np.array, space=self.kept)
        return {
            "observations": {ago: observed(episode.get_observations(-ago - 1)) for ago in agos},
            "actions": {ago: episode.get_actions(-ago) for ago in agos},
            "rewards": {ago: episode.get_rewards(-ago) for ago in agos},
        }


def _step(episode: Any, observation: Any, action: Any, reward: float) -> None:
    if len(episode.observations):
        episode.add_env_step(observation, action, reward)
    else:
        episode.add_env_reset(observation)


def _answers(episodes: list[list[RecordedCall]]) -> list[dict[nests.Path, bytes]]:
    return [
        {path: np.asarray(leaf).tobytes() for path, leaf in call.outputs.items()}
        for calls in episodes
        for call in calls
    ]


def _fit_to_this_ray(connector: Any) -> None:
    """Let a connector that was written for an earlier Ray run under one that has renamed its methods."""
    preprocess = getattr(connector, "preprocess", None)
    if preprocess and len(inspect.signature(preprocess).parameters) == 1:
        connector.preprocess = lambda observation, episode=None: preprocess(observation)
    for kind in ("observation", "action"):
        old = f"recompute_{kind}_space_from_input_spaces"
        if hasattr(connector, old) and not hasattr(rllib("connectors.connector_v2:ConnectorV2"), old):
            setattr(
                connector, f"recompute_output_{kind}_space", lambda *_, name=old: getattr(connector, name)()
            )


class _Batch(dict):  # type: ignore[type-arg]
    """A batch without the module's other outputs, which says so to code that asks for one."""

    def _require_held(self, column: Any) -> None:
        if column in _MODULE_OUTPUTS and "actions" in set(self) and is_users_call():
            escape(f"uses the batch's {column!r}")

    def __missing__(self, column: Any) -> Any:
        self._require_held(column)
        raise KeyError(column)

    def __contains__(self, column: Any) -> bool:
        self._require_held(column)
        return super().__contains__(column)

    def get(self, column: Any, default: Any = None) -> Any:
        return self[column] if column in self else default  # noqa: SIM401


class _Metrics:
    """A MetricsLogger that keeps nothing."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_, **__: None) if name.startswith("log_") else escape("reads RLlib's metrics")
