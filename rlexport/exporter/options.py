"""The options of `rlexport convert` and `convert`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlexport.errors import Error, brief
from rlexport.options import Options, option
from rlexport.storage.paths import StrPath, local_path

_ALIASES = {"model_config": "model", "_model_config": "model", "policy_model_config": "policy_model"}


@dataclass(frozen=True)
class ConvertOptions(Options):
    """What the user adds to a source's files.

    Once made, `policies` and any `code` are lists, `settings` has dotted keys, and `agents` maps text to text.
    """

    policies: Sequence[str] = option(
        None, "Convert only this policy. Repeatable.", "ID", flag="--policy", repeatable=True
    )
    spaces: Any = option(None, "The spaces as JSON, for a checkpoint that records none.", "FILE")
    env: Any = option(None, "Take the spaces from this environment: an id, or FILE.py:CALLABLE.", "ENV")
    settings: Mapping[str, Any] = option(
        None,
        "RLlib config, such as model.fcnet_activation=relu. Repeatable.",
        "KEY=VALUE",
        flag="--set",
        repeatable=True,
    )
    agents: Mapping[str, str] = option(
        None, "Which policy an agent used. Repeatable.", "AGENT=POLICY", flag="--agent", repeatable=True
    )
    code: Sequence[str] | None = option(
        None,
        "A file, package or project folder with custom models and connectors. It is run. Repeatable.",
        "PATH[:NAME]",
        repeatable=True,
    )
    wrappers: Any = option(
        None, "Fold in the wrappers of this training environment: an id, or FILE.py:CALLABLE.", "ENV"
    )
    after: str | None = option(
        None, "Begin after this connector, preprocessor or wrapper, and take its output.", "NAME"
    )
    python: StrPath | None = option(
        None, "Run --code and --wrappers under this Python, such as the training environment's.", "PATH"
    )
    best: str | None = option(None, "Take the best checkpoint by this Tune metric.", "METRIC")
    mode: Literal["max", "min"] = option("max", "Whether the best is the largest or smallest.")
    strict: bool = option(False, "Refuse instead of making an assumption.")
    overwrite: bool = option(False, "Replace an existing artifact.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("settings", "agents"):
            if not isinstance(value := getattr(self, name), Mapping | None):
                raise Error("bad-argument", f"{name} must be a dict, not {brief(value)}.")
        if self.python is not None:
            _path_text("python", self.python)
        is_named = isinstance(self.wrappers, str)
        if not (
            self.wrappers is None or is_named or callable(self.wrappers) or hasattr(self.wrappers, "step")
        ):
            raise Error(
                "bad-argument",
                f"wrappers must be an environment, a callable or a name, not {brief(self.wrappers)}.",
            )
        if not isinstance(self.after, str | None):
            raise Error("bad-argument", f"after must be a class's name, not {brief(self.after)}.")
        policies: Any = [self.policies] if isinstance(self.policies, str | int) else self.policies
        if not isinstance(policies, Iterable | None):
            raise Error("bad-argument", f"policies must be a list of ids, not {brief(policies)}.")
        if not isinstance((self.settings or {}).get("ray_version", ""), str):
            raise Error("bad-argument", 'ray_version must be text, such as "1.10": as a number, that is 1.1.')
        if self.spaces is not None and self.env is not None:
            raise Error("bad-argument", "Give the spaces or an environment, not both.")
        self.set(
            code=code_sources(self.code),
            policies=[str(name) for name in policies or ()],
            settings=flatten_settings(self.settings or {}),
            agents={str(agent): str(policy) for agent, policy in (self.agents or {}).items()},
        )


def code_sources(code: object) -> list[str] | None:
    """Return what `code` names, one or several, as a list of texts. None if it names nothing."""
    several = code if isinstance(code, list | tuple) else [] if code is None else [code]
    return [_path_text("code", item) for item in several] or None


def _path_text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise Error("bad-argument", f"{name} must be a path or a name, not {brief(value)}.")
    local_path(value, f"--{name}")
    return os.fspath(value)


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested config under dotted keys. An RLModule's model_config counts as `model`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        for alias, own in _ALIASES.items():
            if name == alias or name.startswith(f"{alias}."):
                name = own + name.removeprefix(alias)
        flat |= flatten_settings(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat
