"""The `rlexport` command. Command modules import what they need when run, so that --help stays quick."""

import sys
from typing import Annotated

import typer

import rlexport
from rlexport.cli import bench, convert, doctor, evaluate, export, inspect, serve, verify, watch
from rlexport.cli.flags import with_flags
from rlexport.cli.terminal import paragraph
from rlexport.errors import Error

app = typer.Typer(
    name="rlexport",
    help="Convert Ray RLlib checkpoints to portable artifacts, and serve them without Ray.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(with_flags(convert.convert))
app.command()(with_flags(serve.serve))
app.command()(inspect.inspect)
app.command()(with_flags(bench.bench, without=("engine", "device")))
app.command()(with_flags(verify.verify))
app.command("eval")(with_flags(evaluate.evaluate))
app.command()(with_flags(watch.watch))
app.command()(export.export)
app.command()(doctor.doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rlexport {rlexport.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A name in a checkpoint may not fit a Windows console's encoding.
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="rlexport")
    except Error as error:
        print(f"error ({error.code}): {paragraph(error.message)}", file=sys.stderr)
        sys.exit(1)
    except OSError as error:  # Such as a folder that may not be read.
        print(f"error (io): {paragraph(str(error))}", file=sys.stderr)
        sys.exit(1)
