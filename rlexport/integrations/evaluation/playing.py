"""The loop between the environments and the policies."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlexport.formats.artifact import Bundle
from rlexport.formats.errors import Error, brief
from rlexport.formats.spec import Spec
from rlexport.integrations.evaluation.actors import Actor, BatchActor, EpisodeActor, Request, Seat
from rlexport.integrations.evaluation.arenas import open_arena
from rlexport.integrations.evaluation.casting import Cast
from rlexport.integrations.evaluation.options import Options
from rlexport.integrations.evaluation.results import Score
from rlexport.integrations.portable.arena import Arena
from rlexport.runtime.policy import Policy


@dataclass(frozen=True)
class Job:
    """All that a worker needs. It holds the artifact's bytes, and no path."""

    spec: Spec
    policies: dict[str, Bundle | Policy]
    options: Options

    def for_worker(self, index: int) -> "Job":
        """Return the job as one of several workers gets it, so that they spread over the GPUs."""
        return replace(self, options=replace(self.options, engine=replace(self.options.engine, worker=index)))


def play(job: Job, groups: Iterable[range]) -> Generator[Score]:
    """Each episode's score, as it ends."""
    with open_arena(job.options) as arena:
        player = _Player(job, arena)
        for group in groups:
            yield from player.play(group)


class _Player:
    def __init__(self, job: Job, arena: Arena) -> None:
        self._job, self._arena = job, arena
        self._cast = Cast(job.spec, job.options, arena.sketch(bool(job.options.agents)))
        self._actors: dict[str, Actor] = {}

    def play(self, group: range) -> Iterator[Score]:
        seeds = [int(self._job.options.seed) + episode for episode in group]
        seats: list[dict[str, Seat]] = [{} for _ in group]
        turns = self._arena.start(seeds, self._cast.atari)
        while turns:
            actions: dict[int, dict[str, Any]] = {}
            batches: dict[Actor, tuple[list[Request], list[tuple[dict[str, Any], str]]]] = {}
            for lane, turn in turns.items():
                chosen = actions[lane] = {}
                for agent, (observation, reward) in turn.items():
                    if not (seat := seats[lane].get(agent)):
                        seat = seats[lane][agent] = Seat(self._actor(agent), seeds[lane], len(seats[lane]))
                    requests, places = batches.get(seat.actor) or batches.setdefault(seat.actor, ([], []))
                    requests.append((seat, observation, reward))
                    places.append((chosen, agent))
            for actor, (requests, places) in batches.items():
                for (chosen, agent), action in zip(places, _act(actor, requests, places[0][1]), strict=True):
                    chosen[agent] = action
            turns, ended = self._arena.step(actions)
            for lane, (returns, length, capped, info) in ended.items():
                policies = {agent: self._cast.policies[agent] for agent in seats[lane]}
                yield Score(group[lane], returns, length, capped, info, policies)

    def _actor(self, agent: str) -> Actor:
        name, options = self._cast.policy_of(agent), self._job.options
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
