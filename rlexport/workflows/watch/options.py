"""The options of `rlexport watch`, `watch` and `watch_callback`."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief
from rlexport.isolation.guest.envs.making import registered_creator
from rlexport.runtime.engines.base import EngineOptions
from rlexport.storage.paths import local_path
from rlexport.workflows.evaluation.options import EPISODES, MAX_STEPS, Agents, Options, require_count

POLL_SECONDS = 2.0


@dataclasses.dataclass(frozen=True)
class Plan:
    experiment: Path
    output: Path
    name: str | None = None
    evaluation: Options | None = None
    conversion: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Keywords of `convert`.
    tensorboard: Path | None = None
    keep: int | None = None
    promote: str = "best"
    metric: str | None = None
    mode: str = "max"
    policy: str | None = None
    poll: float = POLL_SECONDS

    def __post_init__(self) -> None:
        for option, choices in (("promote", ("best", "all")), ("mode", ("max", "min"))):
            if (value := getattr(self, option)) not in choices:
                raise Error(
                    "bad-argument", f"{option} is {' or '.join(map(repr, choices))}, not {brief(value)}."
                )
        if self.keep is not None:
            require_count("keep", self.keep, 1, 10**9)
        if not (isinstance(self.poll, int | float) and 0 < self.poll <= 86_400):
            raise Error(
                "bad-argument", f"poll must be above 0 and up to 86,400 seconds, not {brief(self.poll)}."
            )
        if self.name is not None and self.name != _plain(self.name):
            raise Error(
                "bad-argument", f"The name {brief(self.name)} can't be a folder's. Try {_plain(self.name)!r}."
            )

    @property
    def model(self) -> Path:
        """The folder of the versions."""
        return self.output / (self.name or _plain(self.experiment.resolve().name))

    @property
    def workspace(self) -> Path:
        """Hidden, so that `serve` passes it by."""
        return self.output / f".{self.model.name}.rlexport-watch"

    def evaluation_key(self) -> str:
        """Scores under one key can be compared. How the work is spread is no part of it."""
        if not (options := self.evaluation):
            return ""
        played = options.episodes, options.seed, options.max_steps, options.explore, options.envs
        return digest(options.env, options.env_config, options.agents, played)

    def key(self) -> str:
        """What has been done under one key need not be done again."""
        choice = self.promote, self.metric, self.mode, self.policy
        return digest(self.evaluation_key(), self.conversion, choice, self.tensorboard is None)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(_stable(values)).encode()).hexdigest()[:24]


def _stable(value: Any) -> Any:
    """The same in every process: no order of keys, and no address."""
    if isinstance(value, Mapping):
        return sorted(([str(key), _stable(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_stable, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", str(name)).strip(".")[:120] or "model"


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
