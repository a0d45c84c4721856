"""`rlexport eval`."""

import sys
from typing import Annotated

from typer import Argument, Option

from rlexport.cli.terminal import (
    LogLevelOption,
    print_json,
    print_rows,
    print_table,
    show_logs,
    stdout_kept_clean,
)
from rlexport.workflows.evaluation.options import ENV_FORMS, EvaluationOptions


def evaluate(
    artifact: Annotated[str, Argument(help="An artifact: a folder, an archive or a URL.")],
    env: Annotated[str, Option("--env", metavar="ENV", help=ENV_FORMS)],
    options: EvaluationOptions,
    video: Annotated[
        str | None, Option(metavar="FILE", help="Save the first episode as .mp4, .webm or .gif.")
    ] = None,
    log_level: LogLevelOption = "warning",
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON, with every episode.")] = False,
) -> None:
    from rlexport.workflows.evaluation.evaluate import run
    from rlexport.workflows.evaluation.results import return_text

    show_logs(log_level)
    with stdout_kept_clean():
        result = run(artifact, options, progress=sys.stderr.isatty(), video=video)
    if as_json:
        print_json(result.to_dict())
        return
    capped = f"; {result.capped} cut off" if result.capped else ""
    rows = [
        ("episodes", f"{options.episodes}, from the seed {options.seed}{capped}"),
        ("mean return", return_text(result)),
        ("range", f"{min(result.returns):.5g} to {max(result.returns):.5g}"),
        ("mean length", f"{result.mean_length:.5g}"),
    ]
    print_rows(rows, indent=0)
    if result.agents:
        print()
        print_table(
            ("policy", "mean return of an agent", "agents"),
            ((name, return_text(part), ", ".join(part.agents)) for name, part in result.policies.items()),
        )
