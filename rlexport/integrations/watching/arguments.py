"""The options that the command, `watch` and the Tune callback share."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlexport.formats.errors import Error
from rlexport.formats.paths import local_path
from rlexport.integrations.evaluation.options import EPISODES, MAX_STEPS, Agents, Options
from rlexport.integrations.portable.making import registered_creator
from rlexport.integrations.watching.plan import POLL_SECONDS, Plan
from rlexport.runtime.engines.base import EngineOptions

StrPath = str | os.PathLike[str]


def make_plan(
    experiment: StrPath,
    output: StrPath,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    episodes: int = EPISODES,
    seed: int = 0,
    max_steps: int = MAX_STEPS,
    explore: bool = False,
    agents: Agents | None = None,
    envs: int | None = None,
    workers: int = 0,
    ray: str | None = None,
    python: StrPath | None = None,
    engine: str = "auto",
    device: str = "cpu",
    name: str | None = None,
    tensorboard: StrPath | None = None,
    keep: int | None = None,
    promote: str = "best",
    metric: str | None = None,
    mode: str = "max",
    policy: str | None = None,
    poll: float = POLL_SECONDS,
    spaces: Any = None,
    settings: Mapping[str, Any] | None = None,
    code: StrPath | None = None,
    strict: bool = False,
) -> Plan:
    evaluation = None
    if env is not None:
        evaluation = Options(
            env if python else registered_creator(env),
            env_config,
            episodes=episodes,
            seed=seed,
            max_steps=max_steps,
            explore=explore,
            agents=agents,
            envs=envs,
            workers=workers,
            ray=ray,
            python=python,
            engine=EngineOptions(engine, device),
        )
    elif (
        env_config
        or explore
        or envs
        or workers
        or ray
        or (episodes, seed, max_steps) != (EPISODES, 0, MAX_STEPS)
    ):
        raise Error("bad-argument", "The options for playing episodes need an environment: give --env.")
    exact = (
        {agent: to for agent, to in agents.items() if "*" not in str(agent)}
        if isinstance(agents, Mapping)
        else {}
    )
    conversion = {"spaces": spaces, "settings": settings, "agents": exact, "code": code, "strict": strict}
    if code is not None:
        conversion["python"] = python  # The model's code and the environment come from one training set-up.
    return Plan(
        _local(experiment),
        _local(output),
        name=name,
        evaluation=evaluation,
        conversion=conversion,
        tensorboard=None if tensorboard is None else _local(tensorboard),
        keep=keep,
        promote=promote,
        metric=metric,
        mode=mode,
        policy=policy,
        poll=poll,
    )


def _local(path: StrPath) -> Path:
    return Path(os.path.abspath(local_path(path, "Watching")))
