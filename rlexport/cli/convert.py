"""`rlexport convert`."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from rlexport.cli.pairs import read_pairs, read_settings
from rlexport.cli.terminal import command_line, paragraph, printable
from rlexport.errors import Error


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
            help="The artifact's folder. By default it is named after the run.",
        ),
    ] = None,
    policy: Annotated[
        list[str] | None, Option(metavar="ID", help="Convert only this policy. Repeatable.")
    ] = None,
    spaces: Annotated[
        Path | None, Option(metavar="FILE", help="The spaces as JSON, for a checkpoint that records none.")
    ] = None,
    env: Annotated[
        str | None,
        Option(metavar="ENV", help="Take the spaces from this environment: an id, or FILE.py:CALLABLE."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option(
            "--set",
            metavar="KEY=VALUE",
            help="RLlib config, such as model.fcnet_activation=relu. Repeatable.",
        ),
    ] = None,
    agent: Annotated[
        list[str] | None, Option(metavar="AGENT=POLICY", help="Which policy an agent used. Repeatable.")
    ] = None,
    code: Annotated[
        str | None,
        Option(metavar="FILE[:NAME]", help="The file or module that defines a custom model. It is run."),
    ] = None,
    python: Annotated[
        str | None,
        Option(metavar="PATH", help="Run --code under this Python, such as the training environment's."),
    ] = None,
    best: Annotated[
        str | None, Option(metavar="METRIC", help="Take the best checkpoint by this Tune metric.")
    ] = None,
    mode: Annotated[
        Literal["max", "min"], Option(help="Whether the best is the largest or smallest.")
    ] = "max",
    every: Annotated[
        bool, Option("--all", help="Convert every checkpoint, to OUTPUT/TRIAL/ITERATION.")
    ] = False,
    weights_only: Annotated[
        bool, Option("--weights-only", help="Only write the stored tensors, to one safetensors file.")
    ] = False,
    strict: Annotated[bool, Option("--strict", help="Refuse in place of making an assumption.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing artifact.")] = False,
) -> None:
    """Convert a checkpoint into an artifact."""
    from rlexport.exporter.convert import ASSUMPTION_WARNING, NOTE_WARNING
    from rlexport.exporter.options import ConvertOptions
    from rlexport.storage.paths import local_path

    if every and (best or weights_only):
        raise Error("bad-argument", "--all can't be combined with --best or --weights-only.")
    target = None if output is None else local_path(output, "-o")
    options: dict[str, Any] = {
        "policies": policy,
        "spaces": spaces,
        "env": _environment(env),
        "settings": read_settings(settings),
        "agents": read_pairs("--agent", agent, "AGENT=POLICY"),
        "code": code,
        "python": python,
        "strict": strict,
        "overwrite": overwrite,
    }
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {paragraph(str(message))}", file=sys.stderr
        )
        if weights_only:
            from rlexport.exporter.weights_only import write_weights

            path, count = write_weights(
                checkpoint, target, ConvertOptions(policy or [], best=best, mode=mode, overwrite=overwrite)
            )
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
            _convert_one(checkpoint, target, {**options, "best": best, "mode": mode})


def _environment(name: str | None) -> Any:
    """Make the environment if a callable is named, as `eval` does. `convert` itself looks up an id."""
    if name is None or not re.fullmatch(r".+:[A-Za-z_][\w.]*", name):
        return name
    from rlexport.workflows.evaluation.rollout import made_env

    return made_env(name)


def _convert_one(checkpoint: str, output: Path | None, options: dict[str, Any]) -> None:
    from rlexport.cli.summaries import print_summary
    from rlexport.exporter.convert import convert
    from rlexport.formats.artifact import read_spec

    artifact = convert(checkpoint, output, **options)
    shown, spec = output or Path(os.path.relpath(artifact.path)), read_spec(artifact.path)
    print(printable(f"Converted {spec.source.checkpoint} to {shown} (id {spec.id})"))
    print_summary(spec.source, spec.policies)
    print(f"Next: {command_line('rlexport', 'serve', shown)}")
