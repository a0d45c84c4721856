"""Playing episodes: the loop between the vector env and the policies."""

import copy
import dataclasses
import logging
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np

from rlexport.errors import Error, brief
from rlexport.formats.artifact import Bundle
from rlexport.formats.recording import Step
from rlexport.formats.spec import Spec
from rlexport.isolation.guest.envs.vector_env import VectorEnv, checked_env
from rlexport.isolation.launcher import Worker, find_python, refusals_as_errors
from rlexport.runtime.policy import Policy
from rlexport.runtime.runner import Runner, States, overflow_error, overflowed_rows
from rlexport.workflows.evaluation.options import EvaluationOptions
from rlexport.workflows.evaluation.policy_mapping import PolicyMapping
from rlexport.workflows.evaluation.results import Score


class _Hosted:
    """Has VectorEnv's methods, and runs them in a worker."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            self._worker.channel.send(method, arguments)
            return self._worker.receive()[1]

        return call


def made_env(source: str) -> Any:
    """Make one environment in this process."""
    with refusals_as_errors():
        return checked_env(source, {}, 0)


@contextmanager
def open_vector_env(options: EvaluationOptions, spec: Spec | None = None) -> Iterator[VectorEnv]:
    """Make the environments, without the wrappers that are folded into the artifact."""
    folding = next((policy.folding for policy in spec.policies.values()), None) if spec else None
    folded = (list(folding.wrappers), folding.after) if folding else ([], None)
    arguments = options.env, dict(options.env_config or {}), int(options.seed), int(options.max_steps), folded
    if options.python is not None:
        python = find_python(options.python)
        name = f"The environment's process under {python}, which must be Python 3.7 or later with NumPy,"
        with closing(Worker(name, python, environment={"PYTHONDONTWRITEBYTECODE": "1"})) as worker:
            worker.channel.send(
                "converse", (".envs.vector_env:host", [logging.root.getEffectiveLevel(), arguments])
            )
            yield cast(VectorEnv, _Hosted(worker))
        return
    callers = random.getstate(), np.random.get_state()
    try:
        with refusals_as_errors(), closing(VectorEnv(*arguments)) as vector_env:
            yield vector_env
    finally:
        random.setstate(callers[0])
        np.random.set_state(callers[1])


@dataclasses.dataclass(slots=True)
class AgentState:
    """An agent in an episode. With `explore`, it draws from its episode's seed and its own number."""

    actor: "Actor"
    seed: int
    number: int
    memory: Any = None
    steps: list[list[Step]] = dataclasses.field(default_factory=list)  # A list for each fresh memory.


# An agent with its observation and its reward, which is None where its memory starts afresh.
Request = tuple[AgentState, Any, float | None]


class Actor(Protocol):
    def act(self, requests: Sequence[Request]) -> list[Any]: ...


class BatchActor:
    def __init__(self, bundle: Bundle, options: EvaluationOptions) -> None:
        # A fixed number of threads keeps the results alike on unlike machines; --workers brings the cores.
        engine = dataclasses.replace(options.engine, threads=options.engine.threads or 1)
        self._runner, self._explore = Runner(bundle, engine), options.explore
        self._runner.check_exploration(options.explore, None)

    def act(self, requests: Sequence[Request]) -> list[Any]:
        runner = self._runner
        agents, observations, rewards = zip(*requests, strict=True)
        remembers = runner.stateful or self._explore
        for agent, reward in zip(agents, rewards, strict=True):
            if reward is None or agent.memory is None:
                agent.memory = runner.initial_state
        if len(agents) == 1:
            (agent,) = agents
            result = runner.run_row(
                observations[0], agent.memory, rewards[0], self._explore, agent.seed, False, agent.number
            )
        elif remembers:
            states = States.stack([agent.memory for agent in agents])
            seeds, rows = [agent.seed for agent in agents], [agent.number for agent in agents]
            result = runner.run(
                runner.prepare(
                    list(observations), states, rewards, explore=self._explore, seed=seeds, rows=rows
                )
            )
        else:
            result = runner.run(runner.prepare(list(observations)))
        if overflowed := overflowed_rows(result):
            raise overflow_error(f"an observation of the episode with the seed {agents[overflowed[0]].seed}")
        if remembers:
            for at, agent in enumerate(agents):
                agent.memory = result.next_state(agent.memory, at)
        return runner.actions(result)


class EpisodeActor:
    """Acts through one Episode for each agent, for a Policy that runs elsewhere, such as on a server."""

    def __init__(self, policy: Policy, options: EvaluationOptions) -> None:
        self._policy, self._explore = policy, options.explore

    def act(self, requests: Sequence[Request]) -> list[Any]:
        for agent_state, _, reward in requests:
            if reward is None:
                seed = agent_state.seed + (agent_state.number << 32) if self._explore else None
                agent_state.memory = self._policy.episode(explore=self._explore, seed=seed)
        return [agent_state.memory.act(observation, reward) for agent_state, observation, reward in requests]


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It holds the artifact's bytes, and no path."""

    spec: Spec
    policies: dict[str, Bundle | Policy]
    options: EvaluationOptions
    log_level: int = dataclasses.field(default_factory=logging.root.getEffectiveLevel)
    keep_steps: bool = False  # Whether each score comes with its episode's steps.

    def for_worker(self, index: int) -> "Job":
        """Return the job as one of several workers gets it, so that they spread over the GPUs."""
        return replace(self, options=replace(self.options, engine=replace(self.options.engine, worker=index)))


def play(job: Job, groups: Iterable[range]) -> Generator[Score]:
    """Yield each episode's score, as it ends."""
    with open_vector_env(job.options, job.spec) as vector_env:
        player = Player(job, vector_env)
        for group in groups:
            yield from player.play(group)


class Player:
    def __init__(self, job: Job, vector_env: VectorEnv) -> None:
        self._job, self._vector_env = job, vector_env
        self._mapping = PolicyMapping(job.spec, job.options, vector_env.env_spec(bool(job.options.agents)))
        self._actors: dict[str, Actor] = {}

    def play(self, group: range, before_step: Callable[[], None] = lambda: None) -> Iterator[Score]:
        seeds = [int(self._job.options.seed) + episode for episode in group]
        agent_states: list[dict[str, AgentState]] = [{} for _ in group]
        turns = self._vector_env.start(seeds, self._mapping.atari)
        while turns:
            before_step()
            actions: dict[int, dict[str, Any]] = {}
            batches: dict[Actor, tuple[list[Request], list[tuple[dict[str, Any], str]]]] = {}
            for index, turn in turns.items():
                chosen = actions[index] = {}
                for agent, (observation, reward) in turn.items():
                    if not (agent_state := agent_states[index].get(agent)):
                        agent_state = agent_states[index][agent] = AgentState(
                            self._actor(agent), seeds[index], len(agent_states[index])
                        )
                    requests, places = batches.get(agent_state.actor) or batches.setdefault(
                        agent_state.actor, ([], [])
                    )
                    requests.append((agent_state, observation, reward))
                    places.append((chosen, agent))
            for actor, (requests, places) in batches.items():
                for (chosen, agent), action in zip(places, _act(actor, requests, places[0][1]), strict=True):
                    chosen[agent] = action
            if self._job.keep_steps:
                for index, turn in turns.items():
                    for agent, (observation, reward) in turn.items():
                        self._keep(
                            agent, agent_states[index][agent], observation, reward, actions[index][agent]
                        )
            turns, ended = self._vector_env.step(actions)
            for index, (returns, length, capped, info) in ended.items():
                policies = {agent: self._mapping.policies[agent] for agent in agent_states[index]}
                steps = [episode for item in agent_states[index].values() for episode in item.steps]
                yield Score(group[index], returns, length, capped, info, policies, steps)

    def _keep(
        self, agent: str, agent_state: AgentState, observation: Any, reward: float | None, action: Any
    ) -> None:
        """Note a step as a recording would. It is copied, since an environment may reuse its arrays."""
        if reward is None:
            agent_state.steps.append([])
        episode = agent_state.steps[-1]
        episode.append(
            Step(
                time=0.0,
                model="",
                version="",
                artifact=self._job.spec.id,
                policy=self._mapping.policies[agent],
                observation=copy.deepcopy(observation),
                action=copy.deepcopy(action),
                reward=reward,
                agent=agent or None,
                step=len(episode),
                episode_id=f"seed {agent_state.seed}",
            )
        )

    def _actor(self, agent: str) -> Actor:
        name, options = self._mapping.policy_of(agent), self._job.options
        if name not in self._actors:
            held = self._job.policies[name]
            self._actors[name] = (
                BatchActor(held, options) if isinstance(held, Bundle) else EpisodeActor(held, options)
            )
        return self._actors[name]


def _act(actor: Actor, requests: list[Request], agent: str) -> list[Any]:
    try:
        return actor.act(requests)
    except Error as error:
        if error.code != "bad-observation":
            raise
        whose = f"the policy of {brief(agent)}" if agent else "the policy"
        raise Error(error.code, f"The environment gave what {whose} can't take. {error}") from None
