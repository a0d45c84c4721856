"""What `eval` and `watch` share. The options' defaults stand in each command."""

import ast
import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rlexport.cli.terminal import paragraph
from rlexport.errors import Error, brief

ENV_HELP = "A Gymnasium id, MODULE:CALLABLE or FILE.py:CALLABLE."
EnvConfigOption = Annotated[
    str | None, Option(metavar="JSON", help="The environment's config: a JSON object, or a file with one.")
]
EpisodesOption = Annotated[int, Option(metavar="N", help="How many episodes to play.")]
SeedOption = Annotated[int, Option(metavar="S", help="Episode i is reset with the seed S + i.")]
MaxStepsOption = Annotated[int, Option(metavar="N", help="Cut an episode off after this many steps.")]
ExploreOption = Annotated[bool, Option("--explore", help="Sample the actions, in place of taking the best.")]
AgentOption = Annotated[
    list[str] | None,
    Option(metavar="AGENT=POLICY", help="Which policy plays an agent. AGENT may hold a *. Repeatable."),
]
EnvsOption = Annotated[
    int | None,
    Option(
        metavar="N",
        help="Copies of the environment in one batch. By default, a 16th of the episodes, up to 32.",
    ),
]
WorkersOption = Annotated[int, Option(metavar="N", help="How many processes play. With 0, this one does.")]
RayOption = Annotated[
    str | None, Option(metavar="ADDRESS|local", help="Run the workers on this Ray cluster, or on a new one.")
]
PythonOption = Annotated[
    str | None, Option(metavar="PATH", help="Run the environment under this Python or virtual environment.")
]
LogLevelOption = Annotated[
    str,
    Option(
        metavar="LEVEL", help="debug, info, warning, error or critical: for the environment's logging too."
    ),
]


def read_env_config(text: str | None) -> dict[str, Any] | None:
    """JSON, or a dict as in a training script."""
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


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Looked up each time, since a progress bar puts its own stream there.
            print(paragraph(self.format(record)), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_logs(level: str) -> None:
    if level.upper() not in logging.getLevelNamesMapping():
        raise Error(
            "bad-argument", f"--log-level is debug, info, warning, error or critical, not {brief(level)}."
        )
    logging.basicConfig(
        level=level.upper(),
        handlers=[_Lines()],
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        datefmt="%H:%M:%S",
    )


@contextmanager
def stdout_kept_clean() -> Iterator[None]:
    """What an environment prints, even from C, goes to stderr."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
