"""RLlib's config as one policy had it: what the user says, else the files, else the release's default."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlexport.errors import Error, brief, shell_word
from rlexport.exporter.frontends.rllib.notes import Notes
from rlexport.exporter.frontends.rllib.versions import ALGORITHM_DEFAULTS, DEFAULTS, RULES, Release, Since
from rlexport.exporter.graph.layers import ACTIVATIONS
from rlexport.exporter.safe_load.stubs import Stub, class_name, short_name

_DEPRECATED = -1  # What RLlib leaves in place of an option that it no longer has.
_MAX_SIZE = 2**24
_MAX_LAYERS = 1000
ABSENT: Any = object()


class Settings:
    def __init__(
        self,
        given: Mapping[str, Any],
        config: Mapping[str, Any],
        covered: tuple[str, ...],
        release: Release,
        notes: Notes,
        disputed: Mapping[str, Any],
    ) -> None:
        self._given, self._config, self._release, self._notes = given, config, release, notes
        self._covered = covered  # How the keys begin whose absence from the config means their default.
        self._disputed = {_alias(key): value for key, value in disputed.items()}
        self.recorded = "" in covered
        self.inferred: dict[str, Any] = {}  # What the weights show, where the files have none.
        self.algorithm = ""
        self.asked: set[str] = set()

    def rule(self, name: str) -> Any:
        return self.in_release(RULES[name])

    def in_release(self, value: Any) -> Any:
        choices = self._release.choices(value)
        if any(choice != choices[-1] for choice in choices):
            self._notes.assume(
                f"The files don't say which Ray wrote them. It is one of {self._release}, which differ "
                "for this policy, and the latest is assumed.",
                "--set ray_version=X.Y.Z",
            )
        return choices[-1]

    def is_always(self, value: Since) -> bool:
        """Return whether something holds in every release that may have written the checkpoint."""
        return all(self._release.choices(value))

    def stated(self, key: str) -> Any:
        """Return what the user or the files say, or ABSENT."""
        self.asked.add(key)
        if key in self._given:
            return self._given[key]
        value = self._in_config(key)
        may_be_negative = key.endswith(("v_min", "v_max"))
        return ABSENT if type(value) is int and value == _DEPRECATED and not may_be_negative else value

    def is_recorded(self, key: str) -> bool:
        return self._in_config(key) is not ABSENT

    def _in_config(self, key: str) -> Any:
        value: Any = self._config
        if "policy_model_config" in value:
            key = key.replace("policy_model.", "policy_model_config.")
        for part in key.split("."):
            value = value.get(part, ABSENT) if isinstance(value, Mapping) else ABSENT
        return value

    def is_given(self, key: str) -> bool:
        self.asked.add(key)
        return key in self._given

    def is_null(self, key: str) -> bool:
        """Return whether the user has turned something off with `--set KEY=null`."""
        return self.is_given(key) and self._given[key] is None

    def default(self, key: str) -> Any:
        return self.in_release(ALGORITHM_DEFAULTS.get(self.algorithm, {}).get(key, DEFAULTS[key]))

    def get(self, key: str, default: Any = ABSENT, *, inferable: bool = True) -> Any:
        """Return a setting. A default is an assumption if the weights would look the same with another value.

        `inferable=False` says that they would.
        """
        value = self.stated(key)
        if value is ABSENT and key in self.inferred:
            return self.inferred[key]
        if value is ABSENT:
            value = self.default(key) if default is ABSENT else default
            if not inferable and not key.startswith(self._covered):
                text = setting_text(value)
                self._notes.assume(
                    f"Nothing records {key}, so RLlib's default is assumed: {text}.", f"--set {key}={text}"
                )
        if _alias(key) in self._disputed and key not in self._given:
            self._notes.assume(
                f"The policy's files and the algorithm's disagree on {brief(key)}, as after a restore under another "
                f"config or with a folder from another run. {brief(value)} is assumed, and not "
                f"{brief(self._disputed[_alias(key)])}.",
                "--set " + shell_word(f"{key}={setting_text(value)}"),
            )
        return value

    def flag(self, key: str, default: Any = ABSENT, *, inferable: bool = True) -> bool:
        return truth(key, self.get(key, default, inferable=inferable))

    def number(self, key: str, default: Any = ABSENT, *, inferable: bool = True) -> float:
        value = self.get(key, default, inferable=inferable)
        try:
            if not isinstance(value, bool) and not math.isnan(float(value)):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise invalid(key, value, "a number")

    def size(self, key: str, default: Any = ABSENT, *, least: int = 1, inferable: bool = True) -> int:
        return whole(key, self.get(key, default, inferable=inferable) or 0, least)

    def sizes(self, key: str, default: Any = ABSENT) -> list[int]:
        value = self.get(key, default)
        if value is not None and (not isinstance(value, list | tuple) or len(value) > _MAX_LAYERS):
            raise invalid(key, value, "a list of layer sizes, such as [64,64]")
        return [whole(key, item) for item in value or []]


def _alias(key: str) -> str:
    return key.replace("policy_model_config.", "policy_model.")


def setting_text(value: Any) -> str:
    """Return a value as --set takes it."""
    if isinstance(value, str | Stub):
        return short_name(value.name) if isinstance(value, Stub) else value
    return json.dumps(value, separators=(",", ":"), default=repr, skipkeys=True)


def truth(key: str, value: Any) -> bool:
    if value is not None and not (isinstance(value, int | np.bool_) and value in (0, 1)):
        raise invalid(key, value, "true or false")
    return bool(value)


def whole(key: str, value: Any, least: int = 1) -> int:
    try:
        if least <= float(value) <= _MAX_SIZE and float(value) == int(value):
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise invalid(key, value, f"a whole number from {least} to {_MAX_SIZE}")


def invalid(key: str, value: object, expected: str) -> Error:
    shown = (
        brief(value) if isinstance(value, str | int | float | Stub | None) else f"a {type(value).__name__}"
    )
    return Error(
        "needs-settings", f"{key} is {shown}, and must be {expected}. Give it with --set {key}=VALUE."
    )


_ALIASES = {
    "swish": "silu",
    "identity": "linear",
    "leakyrelu": "leaky_relu_0.01",  # torch.nn.LeakyReLU
    "leaky_relu": "leaky_relu_0.2",  # tf.nn.leaky_relu
}
_FRAMEWORK_MODULES = (
    "torch.nn.modules.",
    "tensorflow.python.ops.",
    "keras.activations.",
    "keras.src.activations.",
)


def activation(key: str, value: object) -> str:
    """Return our name for a config's activation, which is a name, or a framework's own class or function."""
    if value is None:
        return "linear"
    name = class_name(value) or ""
    if name.startswith(_FRAMEWORK_MODULES):
        name = name.rpartition(".")[2]
    name = _ALIASES.get(name.lower(), name.lower())
    if name not in ACTIVATIONS:
        raise Error(
            "unsupported",
            f"The activation {brief(value)} is not supported. If it equals one of "
            f"{', '.join(ACTIVATIONS)}, say so with --set {key}=NAME.",
        )
    return name
