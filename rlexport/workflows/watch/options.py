"""The options of `rlexport watch`, `watch` and `watch_callback`."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from rlexport.errors import Error, brief
from rlexport.options import Options, option
from rlexport.storage.paths import local_path
from rlexport.storage.stores import Location, Place, output_place, place_of
from rlexport.workflows.evaluation.options import EvaluationOptions


@dataclasses.dataclass(frozen=True)
class WatchOptions(Options):
    """What a watcher is to do. Once made, its paths are absolute."""

    experiment: Place
    output: Place
    name: str | None = option(None, "The model's name. By default, the experiment's.", "NAME")
    tensorboard: Path | None = option(None, "Write a TensorBoard run for each trial and policy.", "DIR")
    keep: int | None = option(
        None, "Remove all but the newest N of the versions that it published.", "N", low=1, high=10**9
    )
    promote: Literal["best", "all"] = option("best", "Publish only an improvement, or every checkpoint.")
    metric: str | None = option(
        None, "What must improve: return (the default), length, info/FIELD[/last] or a Tune metric.", "NAME"
    )
    mode: Literal["max", "min"] = option("max", "Whether larger or smaller is better.")
    policy: str | None = option(None, "The policy whose metric decides.", "ID")
    poll: float = option(2, "How often to look for new checkpoints.", "SECONDS")
    spaces: Any = option(None, "As for convert. By default, those of --env.", "FILE")
    settings: Mapping[str, Any] | None = option(
        None, "As for convert.", "KEY=VALUE", flag="--set", repeatable=True
    )
    code: Any = option(None, "As for convert.", "PATH[:NAME]", repeatable=True)
    wrappers: Any = option(None, "As for convert.", "ENV")
    after: str | None = option(None, "As for convert.", "NAME")
    strict: bool = option(False, "As for convert.")
    evaluation: EvaluationOptions = EvaluationOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.poll, int | float) and 0 < self.poll <= 86_400):
            raise Error(
                "bad-argument", f"poll must be above 0 and up to 86,400 seconds, not {brief(self.poll)}."
            )
        if self.name is not None and self.name != _plain(self.name):
            raise Error(
                "bad-argument", f"The name {brief(self.name)} can't be a folder's. Try {_plain(self.name)!r}."
            )
        self.set(
            experiment=_absolute(place_of(self.experiment, "Watching")),
            output=_absolute(output_place(self.output, "Watching")),
            tensorboard=None
            if self.tensorboard is None
            else _absolute(local_path(self.tensorboard, "--tensorboard")),
        )
        if isinstance(self.experiment, Location) and self.experiment.is_web:
            raise Error(
                "bad-argument",
                f"{self.experiment!r} can't be watched, since a web server's pages don't tell when a file changes. "
                "Give a folder or a store's URL, or convert it with `rlexport convert --all`.",
            )

    @property
    def conversion(self) -> dict[str, Any]:
        """The keywords for `convert`."""
        agents = self.evaluation.agents if isinstance(self.evaluation.agents, Mapping) else {}
        keywords = {name: getattr(self, name) for name in ("spaces", "settings", "code", "strict")}
        keywords["agents"] = {agent: policy for agent, policy in agents.items() if "*" not in str(agent)}
        # `key` hashes this, so what an earlier release could be given keeps its form.
        if isinstance(self.code, list) and len(self.code) < 2:
            keywords["code"] = next(iter(self.code), None)
        keywords |= {name: getattr(self, name) for name in ("wrappers", "after") if getattr(self, name)}
        if self.code or self.wrappers:  # The user's code and the environment come from one training set-up.
            keywords["python"] = self.evaluation.python
        return keywords

    @property
    def model(self) -> Place:
        """The folder of the versions."""
        experiment = self.experiment.resolve() if isinstance(self.experiment, Path) else self.experiment
        return self.output / (self.name or _plain(experiment.name))

    @property
    def workspace(self) -> Place:
        """Hidden, so that `serve` passes it by."""
        return self.output / f".{self.model.name}.rlexport-watch"

    def evaluation_key(self) -> str:
        """Return a key under which scores can be compared. How the work is spread is no part of it."""
        options = self.evaluation
        if options.env is None:
            return ""
        played = options.episodes, options.seed, options.max_steps, options.explore, options.envs
        reduced = [] if options.engine.precision == "float32" else [options.engine.precision]
        return digest(options.env, options.env_config, options.agents, played, *reduced)

    def key(self) -> str:
        """Return a key under which nothing that has been done need be done again."""
        choice = self.promote, self.metric, self.mode, self.policy
        return digest(self.evaluation_key(), self.conversion, choice, self.tensorboard is None)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(_stable(values)).encode()).hexdigest()[:24]


def _stable(value: Any) -> Any:
    """Return a form of the value that is the same in every process: with no order of keys, and no address."""
    if isinstance(value, Mapping):
        return sorted(([str(key), _stable(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return list(map(_stable, value))
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


def _plain(name: str) -> str:
    return re.sub(r"[^\w.=-]+", "_", str(name)).strip(".")[:120] or "model"


def _absolute(place: Place) -> Place:
    return Path(os.path.abspath(place)) if isinstance(place, Path) else place
