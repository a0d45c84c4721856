"""`rlexport export`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rlexport.cli.terminal import printable
from rlexport.errors import Error


def export(
    artifact: Annotated[
        str, Argument(help="An artifact or a folder of versions: a path, an archive or a URL.")
    ],
    to: Annotated[Literal["onnx", "savedmodel"], Option(help="The format to write.")],
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The .onnx file, or the folder of the SavedModel's versions. It may be a URL.",
        ),
    ],
    policy: Annotated[
        str | None, Option(metavar="ID", help="The policy or agent, where there are several.")
    ] = None,
    graph: Annotated[
        Literal["act", "explore", "value"] | None,
        Option(help="The graph for the ONNX file. By default, act."),
    ] = None,
    opset: Annotated[
        int | None, Option(metavar="N", help="The ONNX opset: 15 to 17 for older runtimes. By default, 18.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an existing ONNX file and its JSON.")
    ] = False,
) -> None:
    from rlexport.formats.artifact import is_artifact, read_bundle
    from rlexport.formats.fetching import fetched_artifact
    from rlexport.formats.graph_check import OPSET
    from rlexport.storage.stores import output_place

    if to == "savedmodel" and (graph or opset is not None or overwrite):
        raise Error(
            "bad-argument",
            "--graph, --opset and --overwrite are for --to onnx. A SavedModel holds every graph, "
            "and each export adds a version.",
        )
    target = output_place(output, "-o")
    place, holder = target.resolve() if isinstance(target, Path) else target, None
    with suppress(Error):  # Credentials may end at the folder that was named.
        holder = next(filter(is_artifact, [place, *place.parents]), None)
    if holder:
        raise Error(
            "bad-argument", f"{target} is inside the artifact {holder}. Choose another output with -o."
        )
    with fetched_artifact(artifact) as folder:
        bundle = read_bundle(folder, policy)
    if to == "onnx":
        from rlexport.targets.onnx_file import export_onnx

        opset = OPSET if opset is None else opset
        model, manifest = export_onnx(bundle, target, graph=graph or "act", opset=opset, overwrite=overwrite)
    else:
        from rlexport.targets.saved_model import export_saved_model

        model, manifest = export_saved_model(bundle, target)
    print(printable(f"Wrote {model}, which passes the probes."))
    print(printable(f"Its inputs, outputs, initial state and test vectors are in {manifest}"))
    for assumption in bundle.policy.assumptions:
        print(printable(f"Assumed at conversion: {assumption.message}"))
