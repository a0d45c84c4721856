"""Letting the weights choose, where several of the user's classes may be the one that was trained."""

from __future__ import annotations

from typing import Any, Callable

from ..errors import Refusal
from ..project import Ambiguous, Code, Unavailable


def open_fitting(code: Code, open_model: Callable[[], Any]) -> Any:
    """Return what `open_model` does, with `code.chosen` set to the only classes that the weights fit."""
    try:
        return open_model()
    except Ambiguous as ambiguous:
        question = ambiguous
    errors: list[tuple[type | None, Exception]] = [(None, failure) for failure in question.failures]
    fitting = _fitting(code, open_model, question, errors)
    if len(fitting) > 1:
        key = next(
            key for key in fitting[0] if any(other.get(key) is not fitting[0][key] for other in fitting)
        )
        classes = list(dict.fromkeys(choice[key] for choice in fitting if key in choice))
        raise Refusal("needs-code", code.choice(classes, "and the weights fit each of them"))
    if not fitting:
        for _, error in errors:
            if isinstance(error, ImportError):
                raise error
        reasons = "".join(f"\n  {item.__name__}: {_summary(error)}" for item, error in errors[:12] if item)
        message = code.choice(question.classes, "and none of them takes the weights")
        raise Refusal("mismatch", f"{message}\nWhat goes wrong:{reasons}")
    code.chosen = fitting[0]
    untried = [_without_paths(item, error) for item, error in errors if not _is_mismatch(error)]
    if untried:
        code.doubts.append(
            f"The weights fit {code.chosen[question.key].__name__}, which is assumed to be the class that was "
            f"trained. Other candidates could not be tried ({'; '.join(dict.fromkeys(untried))}). "
            "--code FILE:Name also settles it."
        )
    return open_model()


def _fitting(
    code: Code,
    open_model: Callable[[], Any],
    question: Ambiguous,
    errors: list[tuple[type | None, Exception]],
) -> list[dict[tuple[str, str], type]]:
    """Return each set of choices with which the model opens, and add to `errors` for the others."""
    fitting, before = [], code.chosen
    for candidate in question.classes:
        code.chosen = {**before, question.key: candidate}
        try:
            open_model()
            fitting.append(code.chosen)
        except Ambiguous as further:
            errors += [(None, failure) for failure in further.failures]
            fitting += _fitting(code, open_model, further, errors)
        except Exception as error:
            errors.append((candidate, error))
        code.forget_caught_failures()
    code.chosen = before
    return fitting


def _is_mismatch(error: Exception) -> bool:
    """Return whether an error rules a class out. Any other may be this environment's fault."""
    return isinstance(error, Refusal) and error.code == "mismatch"


def _without_paths(candidate: type | None, error: Exception) -> str:
    if isinstance(error, Unavailable):
        return f"{error.place}: {error.reason}"
    return f"{getattr(candidate, '__name__', '')}: it raises {type(error).__name__}"


def _summary(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines()[:2]]
    return lines[-1] if isinstance(error, Refusal) else f"{type(error).__name__}: {' '.join(lines)[:200]}"
