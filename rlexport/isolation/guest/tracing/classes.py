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
    unknown = list(question.failures)
    errors: list[tuple[type, BaseException]] = []
    fitting = _fitting(code, open_model, question, errors, unknown)
    if len(fitting) > 1:
        key = next(
            key for key in fitting[0] if any(other.get(key) is not fitting[0][key] for other in fitting)
        )
        classes = list(dict.fromkeys(choice[key] for choice in fitting if key in choice))
        raise Refusal("needs-code", code.choice(classes, "and the weights fit each of them"))
    if not fitting:
        if unknown:
            raise unknown[0]
        reasons = "".join(f"\n  {item.__name__}: {_summary(error)}" for item, error in errors[:12])
        message = code.choice(question.classes, "and none of them takes the weights")
        raise Refusal("mismatch", f"{message}\nWhat goes wrong:{reasons}")
    code.chosen = fitting[0]
    if unknown:
        reasons = "; ".join(dict.fromkeys(f"{item.place}: {item.reason}" for item in unknown))
        code.doubts.append(
            f"The weights fit {code.chosen[question.key].__name__}, which is assumed to be the class that was "
            f"trained. Other candidates could not be tried ({reasons})."
        )
    return open_model()


def _fitting(
    code: Code,
    open_model: Callable[[], Any],
    question: Ambiguous,
    errors: list[tuple[type, BaseException]],
    unknown: list[Unavailable],
) -> list[dict[tuple[str, str], type]]:
    """Return each set of choices with which the model opens, and add to `errors` and `unknown` for the others."""
    fitting, before = [], code.chosen
    for candidate in question.classes:
        code.chosen = {**before, question.key: candidate}
        try:
            open_model()
            fitting.append(code.chosen)
        except Ambiguous as further:
            unknown += further.failures
            fitting += _fitting(code, open_model, further, errors, unknown)
        except Unavailable as failure:
            unknown.append(failure)
        except ImportError as error:
            unknown.append(Unavailable(error, candidate.__name__))
        except Exception as error:
            if isinstance(error, Refusal) and error.code not in ("mismatch", "needs-code"):
                fitting.append(code.chosen)  # It is refused for another reason, so it may well be the one.
            errors.append((candidate, error))
        code.forget_caught_failures()
    code.chosen = before
    return fitting


def _summary(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines()[:2]]
    return lines[-1] if isinstance(error, Refusal) else f"{type(error).__name__}: {' '.join(lines)[:200]}"
