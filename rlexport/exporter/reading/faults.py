"""Turn whatever goes wrong with stored data into an Error that names the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlexport.exporter.reading.limits import PastLimit
from rlexport.formats.errors import Error, brief

COPY_AGAIN = "Copy the checkpoint again from where it was written, or use an earlier one."
# Stored data can have any shape, so code that walks it fails in these ways.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def quoted(path: Path) -> str:
    """A path for a message. Its end tells the most."""
    text = str(path)
    return repr(text if len(text) <= 300 else "..." + text[-300:])


@contextmanager
def blaming(subject: Path | str) -> Iterator[None]:
    name = quoted(subject) if isinstance(subject, Path) else subject
    try:
        yield
    except EOFError as error:
        raise Error(
            "corrupt", f"{name} is truncated: it ends in the middle of its data. {COPY_AGAIN}"
        ) from error
    except PastLimit as error:
        raise Error("too-large", f"{name} is past a limit of the reader: {error}.") from error
    except MemoryError as error:
        raise Error("too-large", f"{name} does not fit in this machine's free memory.") from error
    except OSError as error:
        failed = quoted(Path(error.filename)) if isinstance(error.filename, str) else name
        raise Error("io", f"Cannot read {failed}: {error.strerror or error}.") from error
    except _MALFORMED as error:
        cause = brief(str(error), 160)[1:].rstrip("'\"")
        if isinstance(error, KeyError):
            cause = f"it lacks the entry {cause}"
        raise Error(
            "corrupt", f"{name} is damaged, or not what RLlib writes ({cause}). {COPY_AGAIN}"
        ) from error


@contextmanager
def noting(problems: list[Error], subject: Path | str) -> Iterator[None]:
    """Keep a failure as one policy's problem, so that the other policies can still be converted."""
    try:
        with blaming(subject):
            yield
    except Error as error:
        problems.append(Error(error.code, error.message))  # A traceback would keep the file's bytes alive.
