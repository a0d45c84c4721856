"""`rlexport inspect`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlexport.cli.terminal import command_line, print_json, print_rows, print_summary, print_table, printable

if TYPE_CHECKING:
    from rlexport.exporter.frontends.rllib.tune.locate import CheckpointInfo


def inspect(
    path: Annotated[
        str, Argument(help="An artifact, a folder of versions, a checkpoint, a trial or an experiment.")
    ],
    metric: Annotated[
        str | None, Option(help="The score to list for each checkpoint. By default, the mean return.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    starter: Annotated[
        str | None,
        Option(
            metavar="FILE", help="Write a network that fits the tensors, with blanks to fill in, for --code."
        ),
    ] = None,
    policy: Annotated[str | None, Option(help="The policy that --starter is for.")] = None,
) -> None:
    from rlexport.cli.inspect_versions import show_versions
    from rlexport.errors import Error
    from rlexport.exporter.frontends.rllib.tune.locate import list_checkpoints
    from rlexport.exporter.frontends.rllib.tune.trials import fetched
    from rlexport.formats.artifact import is_artifact
    from rlexport.storage.fetching import source_place
    from rlexport.storage.paths import local_path
    from rlexport.storage.stores import Location

    if policy is not None and starter is None:
        raise Error("bad-argument", "--policy chooses the policy for --starter. Give both, or neither.")
    target = None if starter is None else local_path(starter, "--starter")
    place = source_place(path)
    if isinstance(place, Location) and not target and show_versions(path, place, as_json):
        return
    with fetched(path) as root:
        if target and is_artifact(root):
            raise Error(
                "bad-argument", "--starter needs a checkpoint. This is an artifact, which needs no code."
            )
        if target:
            _write_starter(path, root, policy, target, as_json)
        elif is_artifact(root):
            _show_artifact(root, as_json)
        elif len(found := list_checkpoints(root)) > 1:
            _show_experiment(path, root, found, metric, as_json)
        elif found or not show_versions(path, root, as_json):
            _show_checkpoint(path, root, as_json)


def _show_artifact(folder: Path, as_json: bool) -> None:
    from rlexport.formats.artifact import check_files
    from rlexport.formats.spec import spec_to_json

    spec = check_files(folder)
    if as_json:
        print_json({"kind": "artifact", **spec_to_json(spec)})
        return
    size = sum(file.size for file in spec.files.values())
    print(f"Artifact {spec.id}, format {spec.format_version}, {size / 1e6:.2f} MB, files intact")
    print_summary(spec.source, spec.policies)


def _show_checkpoint(given: str, path: Path, as_json: bool) -> None:
    import msgspec

    from rlexport.exporter.frontends.registry import find_frontend

    found = find_frontend(path).inspect(path)
    if as_json:
        refusals = {
            name: {"code": error.code, "error": error.message} for name, error in found.refusals.items()
        }
        parts = {
            "kind": "checkpoint",
            "source": found.source,
            "policies": found.policies,
            "refused": refusals,
        }
        print_json(msgspec.to_builtins(parts))
        return
    print(printable(f"Checkpoint {found.source.checkpoint}, in the {found.source.layout} layout"))
    print_summary(found.source, found.policies)
    for name, error in found.refusals.items():
        print_rows([("policy", name), ("refused", error.message)])
    if found.policies and not found.refusals:
        print(f"Next: {command_line('rlexport', 'convert', given)}")
    _offer_starters(
        given, path, [name for name, error in found.refusals.items() if error.code == "needs-code"]
    )


def _offer_starters(given: str, path: Path, policies: list[str]) -> None:
    """Print the command that writes a starter, for each of these policies that can have one."""
    from rlexport.errors import Error
    from rlexport.exporter.frontends.rllib.frontend import read_chosen
    from rlexport.exporter.frontends.rllib.starter import make_starter
    from rlexport.exporter.options import ConvertOptions

    if not policies:
        return
    try:
        checkpoint = read_chosen(path, ConvertOptions())
    except Error:  # It is another frontend's.
        return
    for name in policies:
        with suppress(Error):
            make_starter(checkpoint, name)
            choice = ["--policy", name] if len(checkpoint.policies) > 1 else []
            command = command_line("rlexport", "inspect", given, "--starter", "net.py", *choice)
            print(f"If the code is gone, start from the tensors: {command}")


def _write_starter(given: str, path: Path, policy: str | None, target: Path, as_json: bool) -> None:
    from rlexport.exporter.frontends.rllib.frontend import read_chosen
    from rlexport.exporter.frontends.rllib.starter import make_starter, write_starter
    from rlexport.exporter.options import ConvertOptions

    starter = make_starter(read_chosen(path, ConvertOptions()), policy)
    write_starter(starter, target)
    if as_json:
        print_json({"kind": "starter", "path": str(target), "options": starter.options})
        return
    print(
        printable(f"Wrote {target}. Replace each fill_in(...) in it: the tensors don't show those answers.")
    )
    print(f"Next: {command_line('rlexport', 'convert', given, '--code', target, *starter.options)}")


def _show_experiment(
    given: str, root: Path, found: "list[CheckpointInfo]", metric: str | None, as_json: bool
) -> None:
    from rlexport.errors import Error, brief, listing
    from rlexport.exporter.frontends.rllib.tune.locate import RETURNS

    recorded = sorted({name for item in found for name in item.metrics})
    if metric and metric not in recorded:
        raise Error(
            "not-found", f"No checkpoint has the metric {brief(metric)}. There are {listing(recorded, 20)}."
        )
    metric = metric or next((name for name in RETURNS if name in recorded), None)
    places = [item.path.resolve().relative_to(root.resolve()).as_posix() for item in found]
    if as_json:
        checkpoints = [
            {"trial": item.trial, "path": place, "iteration": item.iteration, "metrics": item.metrics}
            for item, place in zip(found, places, strict=True)
        ]
        print_json({"kind": "experiment", "checkpoints": checkpoints})
        return
    trials = len({item.trial for item in found})
    print(f"{len(found)} checkpoints of {trials} {'trial' if trials == 1 else 'trials'}")
    scores = [f"{item.metrics[metric]:.6g}" if metric in item.metrics else "-" for item in found]
    iterations = ["-" if item.iteration is None else str(item.iteration) for item in found]
    print_table(["iteration", metric or "score", "checkpoint"], zip(iterations, scores, places, strict=True))
    print(
        f"Next: {command_line('rlexport', 'convert', given, *(['--best', metric] if metric else ['--all']))}"
    )
