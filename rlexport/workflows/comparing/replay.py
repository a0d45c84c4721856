"""Both artifacts acting greedily on the same episodes.

Each keeps its own state, from the episode's first step on. A step whose state can't be rebuilt is skipped and
counted, since an answer from the wrong state says nothing of what the artifact would have done.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import attrgetter
from typing import Any, cast

import msgspec
import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.formats.artifact import Bundle
from rlexport.formats.codecs import decode_json, encode_json
from rlexport.formats.recording import Step, by_episode, read_steps
from rlexport.formats.spaces import Array, Box, Discrete, leaves, nest
from rlexport.formats.spec import PolicySpec
from rlexport.runtime.inputs import ObservationReader
from rlexport.runtime.runner import Runner, States, StepResult, overflow_error, overflowed_rows
from rlexport.storage.fetching import fetched
from rlexport.storage.paths import StrPath
from rlexport.workflows.comparing.results import SKIP_CAUSES, Agreement, Disagreement, Measure
from rlexport.workflows.comparing.specs import counterpart, reassigned
from rlexport.workflows.evaluation.rollout import Job

_MOST_ROWS, _MOST_NUMBERS = 1024, 2**21  # In one batch.
_WORST_STEPS, _BINS, _SHOWN_NUMBERS = 10, 20, 256
_LARGEST = float(np.finfo(np.float32).max)


class Replay:
    """Takes episodes, and tallies the agreement by policy."""

    def __init__(self, old: Job, new: Job, tolerance: float) -> None:
        self._old, self._new, self._tolerance = old, new, tolerance
        self._reassigned = reassigned(old.spec, new.spec)
        self._pairs: dict[tuple[str, str], _Pair] = {}
        self.skipped: Counter[str] = Counter()

    def add_recording(self, recording: StrPath, model: str | None) -> dict[str, int]:
        """Replay one model's steps, and return how many there are of each version."""
        steps = _model_steps(recording, model, {self._old.spec.id, self._new.spec.id})
        self.add(by_episode(steps))
        if not any(pair.steps for pair in self._pairs.values()):
            causes = "".join(f"\n{count:,}: {SKIP_CAUSES[cause]}." for cause, count in self.skipped.items())
            raise Error(
                "mismatch",
                f"None of the recording's {len(steps):,} steps can be replayed.{causes}\nRecord whole episodes of "
                f"{listing(self._old.spec.policies)}, with their states and rewards, or compare with --env.",
            )
        return dict(sorted(Counter(map(_version_name, steps)).items()))

    def add(self, episodes: Sequence[list[Step]]) -> None:
        """Replay episodes, each of one agent and in order."""
        is_alone = len({episode[0].policy for episode in episodes}) == 1
        waiting = defaultdict(list)
        for episode in episodes:
            if (names := self._policies_of(episode[0], is_alone)) is None:
                self.skipped["no-policy"] += len(episode)
                continue
            if names not in self._pairs:
                actors = _Actor("OLD", self._old, names[0]), _Actor("NEW", self._new, names[1])
                self._pairs[names] = _Pair(*actors, self._tolerance)
            waiting[names].append(_replayable(episode, self._pairs[names].specs, self.skipped))
        for names, kept in waiting.items():
            self._pairs[names].replay(kept)

    def agreements(self) -> dict[str, Agreement]:
        return {
            self._label(names): pair.agreement() for names, pair in sorted(self._pairs.items()) if pair.steps
        }

    def unreplayed(self) -> list[str]:
        """Return the policies that have steps, all of them skipped."""
        return [self._label(names) for names, pair in self._pairs.items() if not pair.steps]

    def notes(self) -> list[str]:
        notes = [
            f"{actor.label}'s policy {brief(actor.runner.bundle.policy_id)} remembered its own previous actions in "
            "place of the recorded ones, so a difference may carry over to later steps."
            for pair in self._pairs.values()
            for actor in pair.actors
            if pair.steps and actor.remembers_its_own
        ]
        replayed = {old for (old, _), pair in self._pairs.items() if pair.steps}
        notes += [
            f"No step of the policy {brief(name)} was compared."
            for name in self._old.spec.policies
            if name not in replayed
        ]
        return list(dict.fromkeys(notes))

    def _policies_of(self, step: Step, is_alone: bool) -> tuple[str, str] | None:
        old, new = self._old.spec, self._new.spec
        # With any other policy, the caller chose it, and would do so again.
        if step.agent in self._reassigned and step.policy in self._reassigned[step.agent]:
            return self._reassigned[step.agent]
        name = next(iter(old.policies)) if is_alone and len(old.policies) == 1 else step.policy
        other = counterpart(name, old, new) if name in old.policies else None
        return None if other is None else (name, other)

    def _label(self, names: tuple[str, str]) -> str:
        return (
            names[0]
            if counterpart(names[0], self._old.spec, self._new.spec) == names[1]
            else " to ".join(names)
        )


class _Actor:
    """One artifact's policy, with the states of the episodes in its batch."""

    def __init__(self, label: str, job: Job, name: str) -> None:
        self.label = label
        self.runner = runner = Runner(cast(Bundle, job.policies[name]), job.options.engine)
        remembers, space = bool(runner.spec.action_state), runner.spec.action_space
        self.remembers_its_own = remembers and runner.masks.refusal is not None
        self._recorded_actions = None
        if remembers and not self.remembers_its_own:
            self._recorded_actions = ObservationReader(
                Discrete(space.n) if isinstance(space, Discrete) else space
            )
        self._state: Sequence[Array] = ()

    def act(self, steps: Sequence[Step], observations: list[Any], number: int) -> StepResult:
        """Act on step `number` of several episodes: the first ones of the previous call, unless it is 0."""
        runner, count = self.runner, len(steps)
        states = States([number] * count, [array[:count] for array in self._state]) if number else None
        rewards, masks = [step.reward for step in steps], [step.action_mask for step in steps]
        with self._naming_the_step(steps):
            batch = runner.prepare(observations, states, rewards, masks=masks)
            recorded = self._recorded(steps)
        result = runner.run(batch)
        if rows := overflowed_rows(result):
            raise overflow_error(f"{_place(steps[rows[0]])} in {self.label}")
        self._state = result.state if recorded is None else runner.masks.remember(result.state, recorded)
        return result

    def _recorded(self, steps: Sequence[Step]) -> Array | None:
        reader = self._recorded_actions
        try:
            return reader.read_batch([step.action for step in steps])[0] if reader else None
        except Error:
            raise Error("mismatch", f"Its action is not in {self.runner.spec.action_space}.") from None

    @contextmanager
    def _naming_the_step(self, steps: Sequence[Step]) -> Iterator[None]:
        """Turn the refusal of a batch into that of its first bad step, since a row's number tells the user nothing."""
        try:
            yield
        except Error:
            for step in steps:
                try:
                    self.runner.observations.read(_observation_of(step))
                    if step.action_mask is not None:
                        self.runner.masks.read(step.action_mask)
                    self._recorded([step])
                except Error as error:
                    advice = " --model NAME/VERSION replays only one version's steps." if step.model else ""
                    raise Error(
                        "mismatch", f"{self.label} can't take {_place(step)}: {error}{advice}"
                    ) from None
            raise


class _Pair:
    """An old policy and the new one in its place."""

    def __init__(self, old: _Actor, new: _Actor, tolerance: float) -> None:
        self.actors, self.specs = (old, new), (old.runner.spec, new.runner.spec)
        self._runners, self._tolerance = (old.runner, new.runner), tolerance
        self._numbers = sum(math.prod(leaf.shape) for _, leaf in leaves(old.runner.spec.observation_space))
        self.steps = self._equal = 0
        self._differences: list[Array] = []
        self._worst: list[Disagreement] = []

    def replay(self, episodes: list[list[Step]]) -> None:
        rows = min(max(_MOST_NUMBERS // max(self._numbers, 1), 1), _MOST_ROWS)
        stateful = any(spec.stateful for spec in self.specs)
        for number, steps in _batches(
            episodes if stateful else ([step] for item in episodes for step in item), rows
        ):
            observations = [_observation_of(step) for step in steps]
            old, new = (actor.act(steps, observations, number) for actor in self.actors)
            self._tally(steps, old, new)

    def agreement(self) -> Agreement:
        differences = np.concatenate(self._differences)
        largest = float(differences.max())
        return Agreement(
            steps=self.steps,
            agreement=self._equal / self.steps,
            measure=_measure_of(*self._runners),
            mean_difference=float(differences.mean()),
            largest_difference=largest,
            histogram=np.histogram(differences / (largest or 1), _BINS, (0, 1))[0].tolist(),
            worst_steps=self._worst,
        )

    def _tally(self, steps: Sequence[Step], old: StepResult, new: StepResult) -> None:
        equal, differences = _compare_rows(self._runners, (old, new), self._tolerance)
        self.steps += len(steps)
        self._equal += int(equal.sum())
        self._differences.append(differences)
        least = self._worst[-1].difference if len(self._worst) == _WORST_STEPS else -1
        rows = np.flatnonzero(~equal & (differences > least))
        for row in rows[np.argsort(-differences[rows], kind="stable")[:_WORST_STEPS]]:
            step = steps[row]
            found = Disagreement(
                difference=float(differences[row]),
                old=_plain(self._runners[0].action(old, row)),
                new=_plain(self._runners[1].action(new, row)),
                recorded=_plain(step.action),
                observation=self._shown(step),
                episode=step.episode_id or step.episode,
                agent=step.agent,
                step=step.step,
                time=step.time or None,
                request_id=step.request_id,
            )
            self._worst.append(found)
        self._worst = sorted(self._worst, key=lambda item: -item.difference)[:_WORST_STEPS]

    def _shown(self, step: Step) -> Any:
        if self._numbers > _SHOWN_NUMBERS:
            return None
        runner = self._runners[0]  # An environment may give any class that NumPy can read.
        return _plain(
            nest(runner.spec.observation_space, iter(runner.observations.read(_observation_of(step))))
        )


def _model_steps(recording: StrPath, wanted: str | None, artifacts: set[str]) -> list[Step]:
    """Return one model's steps: the wanted one's, the only one's, or those of the one that served these artifacts."""
    steps, versions = [], set()
    with fetched(recording) as folder:
        for step in read_steps(folder):
            versions.add(_version_name(step))
            if wanted in (None, step.model, _version_name(step)):
                # As lists of Python's numbers, the observations would take many times the recording's size.
                step.observation = msgspec.Raw(encode_json(step.observation))
                steps.append(step)
    if not versions:
        raise Error(
            "not-found", "The recording holds no steps yet. Compare once the server has answered some."
        )
    if not steps:
        raise Error(
            "not-found",
            f"The recording has no steps of {brief(wanted)}, only of {listing(sorted(versions))}.",
        )
    models = {step.model for step in steps}
    chosen = models if len(models) == 1 else {step.model for step in steps if step.artifact in artifacts}
    if len(chosen) != 1:
        raise Error(
            "bad-argument",
            f"The recording has steps of the models {listing(sorted(models))}. Choose with --model NAME.",
        )
    return [step for step in steps if step.model in chosen]


def _version_name(step: Step) -> str:
    return f"{step.model}/{step.version}"


def _observation_of(step: Step) -> Any:
    held = step.observation
    return decode_json(bytes(held)) if isinstance(held, msgspec.Raw) else held


def _replayable(episode: list[Step], policies: Sequence[PolicySpec], skipped: Counter[str]) -> list[Step]:
    """Return the steps whose state is known for all of these policies, and count the others in `skipped`."""
    stateful = any(policy.stateful for policy in policies)
    uses_reward = any(policy.uses_reward for policy in policies)
    # A retry that samples may get another action, and nothing tells which one the caller went on with.
    fields = ["observation", "reward", "action_mask"] + ["action"] * any(
        policy.action_state for policy in policies
    )
    content = attrgetter(*fields)
    kept: list[Step] = []
    cause = None
    for number, group in groupby(episode, attrgetter("step")):
        tries = list(group)
        is_one = number is not None and all(content(step) == content(tries[0]) for step in tries[1:])
        if stateful and cause is None:
            if number != len(kept):
                cause = "no-state" if number is None else "gap" if kept else "no-start"
            elif not is_one:
                cause = "fork"
            elif number and uses_reward and tries[0].reward is None:
                cause = "no-reward"
        if cause:
            skipped[cause] += len(tries)
        elif is_one and tries[1:]:
            kept.append(tries[-1])
            skipped["retry"] += len(tries) - 1
        else:
            kept += tries
    return kept


def _measure_of(old: Runner, new: Runner) -> Measure:
    """Return what tells a near tie from a change of mind. Between discrete actions, a distance means nothing."""
    if old.masks.refusal or new.masks.refusal or old.spec.distribution != new.spec.distribution:
        return "action"
    return "probability" if old.spec.distribution == "categorical" else "dist_inputs"


def _compare_rows(
    runners: tuple[Runner, Runner], results: tuple[StepResult, StepResult], tolerance: float
) -> tuple[Array, Array]:
    """Return for each row whether the actions are equal, and the difference by `_measure_of`.

    The tolerance is absolute, unlike that of the probes: it is in the action's units, and a large number of an
    action excuses no small one.
    """
    # By path, since the order of a Dict's keys may differ.
    old, new = (
        dict(zip((path for path, _ in leaves(runner.spec.action_space)), result.action_leaves, strict=True))
        for runner, result in zip(runners, results, strict=True)
    )
    count = len(results[0].dist_inputs)
    equal, difference = np.ones(count, bool), np.zeros(count)
    for path, leaf in leaves(runners[0].spec.action_space):
        gaps = _largest_gaps(old[path], new[path])
        equal &= gaps <= (tolerance if isinstance(leaf, Box) and leaf.is_float else 0)
        difference = np.maximum(difference, gaps if isinstance(leaf, Box) else gaps > 0)
    measure = _measure_of(*runners)
    if measure == "dist_inputs":
        difference = _largest_gaps(results[0].dist_inputs, results[1].dist_inputs)
    elif measure == "probability":
        logp = runners[0].masks.logp
        before, after = (
            np.exp(np.stack([logp(result.dist_inputs, chosen[()]) for chosen in (old, new)], axis=1))
            for result in results
        )
        difference = _largest_gaps(before, after)
    return equal, difference


def _largest_gaps(old: Array, new: Array) -> Array:
    # Clipped, since a masked action's input is minus infinity.
    old, new = (
        np.clip(side.reshape(len(side), -1).astype(np.float64), -_LARGEST, _LARGEST) for side in (old, new)
    )
    gaps: Array = np.abs(old - new).max(axis=1, initial=0)
    return gaps


def _batches(episodes: Iterable[list[Step]], rows: int) -> Iterator[tuple[int, list[Step]]]:
    """Yield a step's number with that step of several episodes. The longest come first, so a batch only shrinks."""
    ordered = sorted(episodes, key=len, reverse=True)
    for start in range(0, len(ordered), rows):
        group = ordered[start : start + rows]
        for number in range(len(group[0])):
            while len(group[-1]) <= number:
                group.pop()
            yield number, [episode[number] for episode in group]


def _plain(value: Any) -> Any:
    return decode_json(encode_json(value))


def _place(step: Step) -> str:
    episode = step.episode_id or step.episode
    place = "a step" if step.step is None else f"step {step.step}"
    place += f" of the episode {brief(episode)}" if episode else ""
    return place + (f" that {brief(_version_name(step))} answered" if step.model else "")
