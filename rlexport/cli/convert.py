"""`rlexport convert`."""

import os
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rlexport.cli.terminal import command_line, paragraph, print_summary, printable
from rlexport.errors import Error
from rlexport.exporter.options import ConvertOptions

if TYPE_CHECKING:
    from rlexport.storage.stores import Place


def convert(
    checkpoint: Annotated[
        str, Argument(help="A checkpoint, trial or experiment: a path, an archive or a URL.")
    ],
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The artifact's folder or URL. By default it is named after the run.",
        ),
    ] = None,
    *,
    options: ConvertOptions,
    every: Annotated[
        bool, Option("--all", help="Convert every checkpoint, to OUTPUT/TRIAL/ITERATION.")
    ] = False,
    weights_only: Annotated[
        bool, Option("--weights-only", help="Only write the stored tensors, to one safetensors file.")
    ] = False,
) -> None:
    from rlexport.exporter.convert import ASSUMPTION_WARNING, NOTE_WARNING
    from rlexport.storage.paths import local_path
    from rlexport.storage.stores import output_place

    if every and (options.best or weights_only):
        raise Error("bad-argument", "--all can't be combined with --best or --weights-only.")
    target = None if output is None else output_place(output, "-o")
    options = replace(options, env=_environment(options.env))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {paragraph(str(message))}", file=sys.stderr
        )
        if weights_only:
            from rlexport.exporter.weights_only import write_weights

            file = None if output is None else local_path(output, "--weights-only")
            path, count = write_weights(checkpoint, file, options)
            print(
                f"Wrote {count} tensors to {printable(str(path))}. They are as RLlib stored them, and no artifact."
            )
        elif every:
            from rlexport.cli.convert_all import convert_all

            warnings.filterwarnings("ignore", f"{NOTE_WARNING}: .*--all")
            convert_all(checkpoint, target, options)
        else:
            for in_the_summary in (ASSUMPTION_WARNING, NOTE_WARNING):
                warnings.filterwarnings("ignore", in_the_summary)
            _convert_one(checkpoint, target, options)


def _environment(name: str | None) -> Any:
    """Make the environment if a callable is named, as `eval` does. `convert` itself looks up an id."""
    if name is None or not re.fullmatch(r".+:[A-Za-z_][\w.]*", name):
        return name
    from rlexport.workflows.evaluation.rollout import made_env

    return made_env(name)


def _convert_one(checkpoint: str, output: "Place | None", options: ConvertOptions) -> None:
    from rlexport.exporter.convert import convert_source
    from rlexport.formats.artifact import read_spec

    artifact = convert_source(checkpoint, output, options)
    shown, spec = output or Path(os.path.relpath(artifact.path)), read_spec(output or artifact.path)
    print(printable(f"Converted {spec.source.checkpoint} to {shown} (id {spec.id})"))
    print_summary(spec.source, spec.policies)
    if spec.source.layout != "keras":
        given = [
            *(("--code", item) for item in options.code or ()),
            ("--wrappers", options.wrappers),
            ("--python", options.python),
        ]
        same = [word for pair in given if pair[1] for word in pair]
        print(
            f"To check it against RLlib: {command_line('rlexport', 'verify', shown, '--against', checkpoint, *same)}"
        )
    print(f"Next: {command_line('rlexport', 'serve', shown)}")
