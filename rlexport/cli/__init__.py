"""The `rlexport` command. Command modules import what they need when run, so that --help stays quick."""

import os
import sys
from collections.abc import Callable, Container
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import rlexport
from rlexport.cli.terminal import paragraph
from rlexport.errors import Error
from rlexport.storage.paths import without_secrets

# Each is the function of that name in the module of that name.
_COMMANDS = {
    "convert": "Convert a checkpoint into an artifact.",
    "serve": "Answer POST /act with the actions of one or more policies.",
    "inspect": "Show what an artifact or a checkpoint holds.",
    "bench": "Measure a policy's latency and throughput on this machine.",
    "verify": "Check an artifact's files, its probes on every engine and device, and its answers against RLlib's.",
    "eval": "Play episodes with an artifact, and report the mean return.",
    "compare": "Show how two artifacts differ: in their specs, their actions and their returns.",
    "watch": "Convert and evaluate a running experiment's checkpoints, and publish the best.",
    "export": "Write a policy as one ONNX file, a SavedModel or C source, to run without rlexport.",
    "doctor": "Show which engines and devices work here, and why the others don't.",
}


class _Program(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Run a command. A usage error quotes the words that it can't place, and one may be a signed URL."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):
                for word in sys.argv[1:]:
                    message = message.replace(word, without_secrets(word, "***"))
                vars(error)["message"] = message
            raise


def make_app(wanted: Container[str] = _COMMANDS) -> typer.Typer:
    """Return the program. Only the wanted commands are imported and get their flags, which takes time."""
    app = typer.Typer(
        name="rlexport",
        cls=_Program,
        help="Convert Ray RLlib checkpoints to portable artifacts, and serve them without Ray.",
        callback=_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for name, summary in _COMMANDS.items():
        app.command(name, help=summary)(_command(name) if name in wanted else lambda: None)
    return app


def _command(name: str) -> Callable[..., None]:
    from rlexport.cli.flags import with_flags

    name = "evaluate" if name == "eval" else name
    function = getattr(import_module(f"{__name__}.{name}"), name)
    return with_flags(function, without=("engine", "device") if name == "bench" else ())


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rlexport {rlexport.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run `rlexport COMMAND`. It exits with 0, with 1 after an error or a failed check, or with 2 for wrong usage.

    Each flag of `serve`, and each engine flag of any command, has a variable, such as `RLEXPORT_MAX_BODY` for
    `--max-body`, and `RLEXPORT_PATH` has its paths. The flag wins.
    `--version` gives the version, and `--install-completion` or `--show-completion` sets
    up your shell.
    """
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A name in a checkpoint may not fit a Windows console's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        # A shell that completes a word passes it in the environment.
        make_app(_COMMANDS if "_RLEXPORT_COMPLETE" in os.environ else sys.argv[1:])(prog_name="rlexport")
    except Error as error:
        print(f"error ({error.code}): {paragraph(error.message)}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:  # Such as a folder that may not be read.
        print(f"error (io): {paragraph(str(error))}", file=sys.stderr)
        sys.exit(1)
