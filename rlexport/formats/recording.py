"""A recording of what a server answered: a folder of files with one JSON object for each step."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from rlexport.errors import Error, brief

# A file is named after the time when it was begun, so names sort by age.
FILE_PATTERN = "steps-*.jsonl"


class Step(msgspec.Struct, gc=False):
    """One answered observation. A reader ignores fields that it does not know."""

    time: float  # Seconds since 1970, UTC.
    model: str
    version: str
    artifact: str
    policy: str
    observation: Any
    action: Any
    logp: float | None = None  # None for a greedy action.
    reward: float | None = None  # What the previous action earned.
    action_mask: list[int] | None = None  # Flat.
    agent: str | None = None
    episode: str | None = None  # The server's name for an episode whose state it is given.
    step: int | None = None  # From 0, for each agent. None without a state.
    episode_id: str | None = None  # The caller's.
    request_id: str | None = None


_DECODER = msgspec.json.Decoder(Step)


def read_steps(folder: Path) -> Iterator[Step]:
    """Yield the steps of every file in the folder or below it. A last line that a kill has cut short is left out."""
    files = sorted(folder.rglob(FILE_PATTERN)) if folder.is_dir() else [folder] if folder.is_file() else []
    if not files:
        raise Error(
            "not-found", f"{folder} holds no {FILE_PATTERN}. `rlexport serve --record DIR` writes those."
        )
    for path in files:
        try:
            with path.open("rb") as file:
                yield from _read_lines(file, path)
        except FileNotFoundError:
            continue  # A running server has made room.
        except OSError as error:
            raise Error("io", f"{path} can't be read: {error.strerror}.") from error


def _read_lines(lines: Iterable[bytes], path: Path) -> Iterator[Step]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield _DECODER.decode(line.decode("utf-8-sig"))
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            if line.endswith(b"\n"):
                raise Error(
                    "corrupt", f"Line {number} of {path} is no recorded step: {brief(str(error), 200)}."
                ) from error


def by_episode(steps: Iterable[Step]) -> list[list[Step]]:
    """Return each agent's episodes, each in order, the oldest first.

    Several workers' files hold an episode's steps between them. A step with neither a state nor an `episode_id`
    is an episode by itself.
    """
    episodes: dict[object, list[Step]] = {}
    for at, step in enumerate(sorted(steps, key=lambda step: step.time)):
        name = step.episode or (step.episode_id, at if step.episode_id is None else None)
        episodes.setdefault((step.model, step.policy, step.agent, name), []).append(step)
    # Replicas' clocks may differ, so the count of steps decides where there is one.
    return [
        sorted(episode, key=lambda step: math.inf if step.step is None else step.step)
        for episode in episodes.values()
    ]
