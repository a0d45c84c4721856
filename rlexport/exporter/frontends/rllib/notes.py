"""The assumptions, deviations and refusals that are gathered while a policy is converted."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlexport.errors import Error
from rlexport.formats.spec import Assumption

# When there are several, the code is that of the one that the user must deal with first.
_URGENCY = ("no-weights", "corrupt", "not-finite", "needs-code", "unsupported", "needs-spaces")

EXAMPLES = "ray.rllib.examples."


class Notes:
    def __init__(self) -> None:
        self.assumptions: list[Assumption] = []
        self.deviations: list[str] = []
        self._refusals: list[Error] = []

    def assume(self, message: str, settle: str) -> None:
        if Assumption(message, settle) not in self.assumptions:
            self.assumptions.append(Assumption(message, settle))

    def deviate(self, message: str) -> None:
        if message not in self.deviations:
            self.deviations.append(message)

    def refuse(self, error: Error) -> None:
        """Note a refusal and go on, so that the user hears of everything at once."""
        if error.message not in [known.message for known in self._refusals]:
            self._refusals.append(error)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.refuse(error)

    def raise_refusals(self) -> None:
        if self._refusals:
            raise combined(self._refusals, "\n".join(error.message for error in self._refusals))


def combined(errors: list[Error], message: str) -> Error:
    codes = [error.code for error in errors]
    return Error(
        min(codes, key=lambda code: _URGENCY.index(code) if code in _URGENCY else len(_URGENCY)), message
    )


def code_option(name: str) -> str:
    """Return the --code to advise for a class, by the name under which it was imported where that is recorded."""
    module, _, own = name.rpartition(".")
    if not is_importable(name):
        return "--code PATH"
    return f"--code {module}" if name.startswith(EXAMPLES) else f"--code {module}:{own}"


def is_importable(name: str) -> bool:
    *module, own = name.split(".")
    is_plain = len(name) < 160 and name.isascii() and all(part.isidentifier() for part in (*module, own))
    return is_plain and bool(module) and module[0] != "__main__"
