"""Making a command's flags from its declared options, and reading the flags' text."""

import ast
import inspect
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_origin

from typer import Option

from rlexport.errors import Error, brief
from rlexport.options import Option as Declared
from rlexport.options import Options
from rlexport.server.options import ProcessOptions


def with_flags(command: Callable[..., None], without: tuple[str, ...] = ()) -> Callable[..., None]:
    """Return the command as Typer takes it: each parameter whose type is an Options becomes its flags.

    A parameter of the command hides an option of the same name, and gives that option its value.
    """
    own = inspect.signature(command).parameters
    kinds = {name: item.annotation for name, item in own.items() if _is_options(item.annotation)}
    parameters = []
    for name, item in own.items():
        if name in kinds:
            declared = kinds[name].declared().items()
            parameters += [_parameter(*pair) for pair in declared if pair[0] not in (*own, *without)]
        else:
            parameters.append(item.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    flags = {name: _flag(name, item) for kind in kinds.values() for name, item in kind.declared().items()}
    flags |= {"policy": "--policy"} if "policy" in own else {}

    def run(**given: Any) -> None:
        values = {name: _READERS[name](value) if name in _READERS else value for name, value in given.items()}
        try:
            command(**{name: kinds[name].gather(values) if name in kinds else values[name] for name in own})
        except Error as error:
            raise Error(error.code, _with_flag_names(error.message, flags)) from None

    annotations = {item.name: item.annotation for item in parameters}
    run.__name__, run.__doc__, run.__annotations__ = command.__name__, command.__doc__, annotations
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _with_flag_names(message: str, flags: dict[str, str]) -> str:
    """Return a message that names the flag where it named Python's keyword."""
    first, rest = message.partition(" must be ")[::2]
    if first in flags:
        return f"{flags[first]} must be {rest}"
    for name, flag in flags.items():
        message = message.replace(f"set `{name}` to ", f"give {flag} with ").replace(
            f"Leave `{name}` ", f"Leave {flag} "
        )
    return message


def _flag(name: str, declared: Declared) -> str:
    return declared.flag or f"--{name.replace('_', '-')}"


def _is_options(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)


def _parameter(name: str, declared: Declared) -> inspect.Parameter:
    flag, kind, default = _flag(name, declared), declared.type, declared.default
    if declared.repeatable:
        kind = list[str]
    elif name in _READERS or not (kind in (bool, int, float) or get_origin(kind) is Literal):
        kind, default = str, None if default is None else str(default)
    variable = f"RLEXPORT_{name.upper()}" if declared.has_variable else None
    option = Option(flag, help=declared.help, metavar=declared.metavar, envvar=variable)
    annotation = Annotated[kind | None if default is None else kind, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def read_pairs(option: str, items: list[str] | None, form: str = "KEY=VALUE") -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items or []:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not (key and equals and value):
            raise Error("bad-argument", f"{option} takes {form}, not {brief(item)}.")
        if pairs.setdefault(key, value) != value:
            raise Error(
                "bad-argument",
                f"{option} gives {brief(key)} twice, as {brief(pairs[key])} and {brief(value)}.",
            )
    return pairs


def read_settings(items: list[str] | None) -> dict[str, Any]:
    """Read the values of --set.

    A value is JSON, or Python as in a training script, or else plain text.
    """
    return {
        key: text if key == "ray_version" else _value(text)
        for key, text in read_pairs("--set", items).items()
    }


def _value(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def read_env_config(text: str | None) -> dict[str, Any] | None:
    """Read --env-config: JSON or a dict as in a training script, given as text or in a file."""
    if text is None:
        return None
    content: str | bytes = text.strip()
    if os.path.isfile(text):
        try:
            content = Path(text).read_bytes()
        except OSError as error:
            raise Error("io", f"{text} can't be read: {error.strerror}.") from error
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        try:
            config = ast.literal_eval(content if isinstance(content, str) else content.decode("utf-8-sig"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise Error(
                "bad-argument",
                f"--env-config takes a JSON object or a file with one, and {brief(text)} is neither: {error}.",
            ) from None
    if not isinstance(config, dict):
        raise Error("bad-argument", f"--env-config takes a JSON object, not {brief(config)}.")
    return config


def read_port(text: str) -> int:
    if text.startswith("tcp://") and text == os.environ.get("RLEXPORT_PORT"):
        return ProcessOptions.port  # Kubernetes sets this for a Service that is named rlexport.
    if not (text.isascii() and text.strip().isdigit() and len(text) < 9 and int(text) < 2**16):
        raise Error("bad-argument", f"The port must be a number from 0 to 65535, not {brief(text)}.")
    return int(text)


def _read_api_key(text: str | None) -> str | None:
    """Keep an empty variable, which Typer drops: a secret that failed to arrive must not leave the server open."""
    return os.environ.get("RLEXPORT_API_KEY") if text is None else text


# By option, for those whose text is not yet their value.
_READERS: dict[str, Callable[[Any], Any]] = {
    "agents": lambda items: read_pairs("--agent", items, "AGENT=POLICY"),
    "api_key": _read_api_key,
    "env_config": read_env_config,
    "port": read_port,
    "settings": read_settings,
    "spaces": lambda text: text and Path(text),
}
