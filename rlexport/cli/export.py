"""`rlexport export`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rlexport.cli.terminal import printable
from rlexport.errors import Error

_BY_SUFFIX: dict[str, Literal["onnx", "c"]] = {".onnx": "onnx", ".c": "c", ".h": "c"}


def export(
    artifact: Annotated[
        str, Argument(help="An artifact or a folder of versions: a path, an archive or a URL.")
    ],
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The .onnx or .c file, or the folder of the SavedModel's versions. It may be a URL.",
        ),
    ],
    to: Annotated[
        Literal["onnx", "savedmodel", "c"] | None,
        Option(help="The format. By default, what the output's suffix says."),
    ] = None,
    policy: Annotated[
        str | None, Option(metavar="ID", help="The policy or agent, where there are several.")
    ] = None,
    graph: Annotated[
        Literal["act", "explore", "value"] | None,
        Option(help="The graph for the ONNX file, by default act. For C, the only one besides act."),
    ] = None,
    opset: Annotated[
        int | None, Option(metavar="N", help="The ONNX opset: 15 to 17 for older runtimes. By default, 18.")
    ] = None,
    prefix: Annotated[
        str | None, Option(metavar="NAME", help="What the C names begin with. By default, the file's name.")
    ] = None,
    float32: Annotated[bool, Option("--float32", help="Use no float64, if the probes allow it.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing ONNX or C files.")] = False,
) -> None:
    from rlexport.formats.artifact import is_artifact, read_bundle
    from rlexport.formats.fetching import fetched_artifact
    from rlexport.formats.graph_check import OPSET
    from rlexport.runtime.probes import TOLERANCE
    from rlexport.storage.stores import output_place

    target = output_place(output, "-o")
    to = to or _BY_SUFFIX.get(Path(target.name).suffix.lower())
    if to is None:
        raise Error("bad-argument", "Give an output that ends in .onnx or .c, or name the format with --to.")
    if (prefix is not None and to != "c") or (opset is not None and to == "c"):
        raise Error("bad-argument", "--prefix is for --to c, and --opset for --to onnx.")
    if to == "savedmodel" and (graph or opset is not None or overwrite):
        raise Error(
            "bad-argument",
            "--graph, --opset and --overwrite are for --to onnx. A SavedModel holds every graph, "
            "and each export adds a version.",
        )
    place, holder = target.resolve() if isinstance(target, Path) else target, None
    with suppress(Error):  # Credentials may end at the folder that was named.
        holder = next(filter(is_artifact, [place, *place.parents]), None)
    if holder:
        raise Error(
            "bad-argument", f"{target} is inside the artifact {holder}. Choose another output with -o."
        )
    with fetched_artifact(artifact) as folder:
        bundle = read_bundle(folder, policy)
    if float32:
        from rlexport.targets.float32 import as_float32

        bundle, moved = as_float32(bundle)
        print(f"In float32 the probes move by up to {moved:.2g}, and {TOLERANCE} is allowed.")
    if to == "c":
        from rlexport.targets.c_files import export_c

        (source, header, test), untested = export_c(
            bundle, target, prefix=prefix, graph=graph, overwrite=overwrite
        )
        outcome = f"but did not run it. {untested}" if untested else "which passes the probes."
        lines = [
            f"Wrote {source}, {outcome}",
            f"{header} says how to call it, and {test} tests it on your target.",
        ]
    else:
        if to == "onnx":
            from rlexport.targets.onnx_file import export_onnx

            opset = OPSET if opset is None else opset
            model, manifest = export_onnx(
                bundle, target, graph=graph or "act", opset=opset, overwrite=overwrite
            )
        else:
            from rlexport.targets.saved_model import export_saved_model

            model, manifest = export_saved_model(bundle, target)
        lines = [
            f"Wrote {model}, which passes the probes.",
            f"Its inputs, outputs, initial state and test vectors are in {manifest}",
        ]
    for line in (*lines, *(f"Assumed at conversion: {item.message}" for item in bundle.policy.assumptions)):
        print(printable(line))
