"""`evaluate`."""

import logging
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import msgspec

from rlexport.errors import Error, brief
from rlexport.isolation.guest.envs.making import is_env
from rlexport.runtime.local import LocalPolicy, fetch_bundles
from rlexport.runtime.policy import Policy
from rlexport.storage.paths import StrPath
from rlexport.types import EnvSource
from rlexport.workflows.evaluation.options import Agents, EvaluationOptions
from rlexport.workflows.evaluation.results import Evaluation, Score, summarize
from rlexport.workflows.evaluation.rollout import Job, play
from rlexport.workflows.evaluation.video import Video
from rlexport.workflows.evaluation.workers import play_on_ray, play_on_workers


def evaluate(
    artifact: StrPath | Policy,
    env: EnvSource,
    *,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int = 100_000,
    explore: bool = False,
    policy: str | None = None,
    agents: Agents | None = None,
    envs: int | None = None,
    workers: int = 0,
    ray: str | None = None,
    python: StrPath | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    precision: str = "float32",
    gpu_memory: str | None = None,
    progress: bool = False,
    video: StrPath | None = None,
) -> Evaluation:
    """Play episodes with an artifact's policies. The same seed gives the same returns on any workers.

    Args:
        artifact: An artifact, or a Policy from `load` or `connect`.
        env: A Gymnasium id, "module:callable", "file.py:callable", a callable or an environment.
        env_config: Given whole to a callable that takes a config, as in RLlib, and else as keywords.
        episodes: How many to play. Episode i is reset with `seed + i`.
        max_steps: Cut an episode off after this many steps.
        explore: Sample the actions, instead of taking the best.
        policy: The policy of a single-agent environment, or of the agents that `agents` leaves out.
        agents: Each agent's policy: a dict whose keys may hold a *, or a function of the agent's name.
        envs: How many copies of the environment a worker steps as one batch.
        workers: How many processes play. With 0, this one does.
        ray: Run the workers on the Ray cluster at this address, or on a new one with "local".
        python: Run the environment under this Python, or virtual environment.
        engine: As for `load`, like `device`, `precision` and `gpu_memory`. A Policy keeps its own.
        progress: Show a progress bar.
        video: Save the first episode to this .mp4, .webm or .gif file.
    """
    options = EvaluationOptions.gather(locals())
    options.require_env()
    if isinstance(artifact, LocalPolicy):
        options = replace(options, engine=artifact._runner.options)
    return run(artifact, options, progress=progress, video=video)


def run(
    artifact: StrPath | Policy,
    options: EvaluationOptions,
    *,
    progress: bool = False,
    video: StrPath | None = None,
) -> Evaluation:
    job = read_job(artifact, options)
    if video is None:
        return summarize(play_all(job, progress))
    film = Video(video, job)
    if is_env(options.env):  # The evaluation must find the caller's own environment as it was given.
        result = summarize(play_all(job, progress))
        filmed = film.save()
    else:
        filmed = film.save()
        result = summarize(play_all(job, progress))
    film.check(filmed, result)
    return result


def play_all(job: Job, progress: bool) -> Generator[Score]:
    """Yield each episode's score as it ends, from wherever the options have it played."""
    options, capped = job.options, 0
    if options.ray is not None:
        scores = play_on_ray(job)
    else:
        scores = play_on_workers(job) if options.workers else play(job, options.groups())
    with closing(scores):
        for score in _tracked(scores, options.episodes) if progress else scores:
            capped += score.capped
            yield score
    if capped:
        logging.getLogger("rlexport").warning(
            "%d of %d episodes were cut off at %d steps. --max-steps moves the cap.",
            *(capped, options.episodes, options.max_steps),
        )


def read_job(artifact: StrPath | Policy, options: EvaluationOptions) -> Job:
    if isinstance(artifact, Policy):
        name = artifact.name
        spec = msgspec.structs.replace(artifact._spec, policies={name: artifact._spec.policies[name]})
        return Job(
            spec, {name: artifact._runner.bundle if isinstance(artifact, LocalPolicy) else artifact}, options
        )
    if not isinstance(artifact, str | os.PathLike):
        raise Error("bad-argument", f"Give an artifact or a Policy to evaluate, not {brief(artifact)}.")
    bundles = fetch_bundles(artifact)
    return Job(next(iter(bundles.values())).spec, dict(bundles), options)


def _tracked(scores: Iterator[Score], episodes: int) -> Iterator[Score]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(scores, episodes, description="Episodes")
