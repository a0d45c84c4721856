"""`rlexport compare`."""

import sys
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlexport.cli.terminal import (
    LogLevelOption,
    print_json,
    print_rows,
    print_table,
    printable,
    show_logs,
    stdout_kept_clean,
)
from rlexport.errors import Error
from rlexport.workflows.comparing.options import CompareOptions
from rlexport.workflows.evaluation.options import ENV_FORMS

if TYPE_CHECKING:
    from rlexport.workflows.comparing.results import Comparison


def compare(
    old: Annotated[str, Argument(help="The artifact in use: a folder, an archive or a URL.")],
    new: Annotated[str, Argument(help="The artifact that may replace it.")],
    options: CompareOptions,
    env: Annotated[
        str | None, Option("--env", metavar="ENV", help=f"Play both with the same seeds. {ENV_FORMS}")
    ] = None,
    log_level: LogLevelOption = "warning",
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    from rlexport.workflows.comparing.compare import run

    show_logs(log_level)
    with stdout_kept_clean():
        result = run(old, new, options, progress=sys.stderr.isatty())
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result, options)
    if result.failures:
        sys.stdout.flush()
        raise Error("mismatch", "\n".join(result.failures))


def _print(result: "Comparison", options: CompareOptions) -> None:
    from rlexport.workflows.comparing import tables

    print_rows(tables.summary_rows(result), indent=0)
    for item in result.differences:  # Their texts are too long for a table.
        print(f"\n{printable(item.policy)}: {item.field}")
        print_rows([("old", item.old or "-"), ("new", item.new or "-")])
    for table in tables.action_table(result), tables.worst_table(result, 3), tables.return_table(result):
        if table.rows:
            print()
            print_table(*table)
    print()
    if options.html is not None:
        print(printable(f"Wrote {options.html}"))
    print(tables.verdict(result, options.has_threshold))
