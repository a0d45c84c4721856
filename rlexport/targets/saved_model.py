"""A SavedModel, as the next version in a folder that TensorFlow Serving can watch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.formats.spaces import Array
from rlexport.formats.spec import GraphName
from rlexport.runtime.engines.base import Engine
from rlexport.runtime.engines.on_tensorflow import tf
from rlexport.runtime.engines.on_tensorflow.graph import eagerly, trace
from rlexport.runtime.probes import replay_probes
from rlexport.storage.atomic import new_folder
from rlexport.storage.stores import Location, Place, names_in
from rlexport.storage.uploading import uploaded_folder
from rlexport.targets.manifest import encode_manifest, graph_entry

_SIGNATURES: dict[GraphName, str] = {"act": "serving_default", "explore": "explore", "value": "value"}
# TensorFlow leaves this folder to others.
_MANIFEST = "assets.extra/rlexport.json"
_GRAPH = "saved_model.pb"


def export_saved_model(bundle: Bundle, output: Place) -> Sequence[Place]:
    """Write the next version of a SavedModel, and return its folder and its manifest.

    It has been loaded again, and has passed the probes.
    """
    logging.getLogger("absl").addFilter(_worth_logging)
    target = output / str(_next_version(output))
    if isinstance(target, Location):
        staged = uploaded_folder(target, _require_absent, last=_GRAPH)
    else:
        staged = new_folder(target, _require_absent)
    try:
        with staged as stage:
            (stage / _MANIFEST).parent.mkdir()
            with eagerly(), tf.device("/CPU:0"):
                _save(bundle, stage)
                replay_probes(bundle, _Reloaded(bundle, stage))
            signatures = {_SIGNATURES[name]: graph_entry(bundle, name) for name in bundle.graphs}
            (stage / _MANIFEST).write_bytes(encode_manifest(bundle, signatures=signatures))
    except tf.errors.OpError as error:
        raise Error("io", f"TensorFlow can't write {output}: {error.message}") from error
    return [target, target / _MANIFEST]


def _require_absent(version: Place) -> None:
    if version.exists():
        raise Error("exists", f"Something else has just written {version}. Export again.")


def _next_version(output: Place) -> int:
    entries = [output.name] if output.is_file() else [name for name in names_in(output) if name[0] != "."]
    numbers = [name for name in entries if name.isdecimal()]
    # In a store, a first upload that stopped leaves its manifest.
    marks = (_GRAPH, _MANIFEST) if isinstance(output, Location) else (_GRAPH,)
    has_versions = any((output / name / mark).exists() for name in numbers for mark in marks)
    if entries and not has_versions:
        raise Error(
            "exists", f"{output} exists and holds no numbered SavedModels. Choose another output with -o."
        )
    return 1 + max(map(int, numbers), default=0)


def _save(bundle: Bundle, folder: Path) -> None:
    variables: dict[str, Any] = {}
    with tf.device(None):  # The server chooses the device.
        signatures = {
            _SIGNATURES[name]: trace(onnx.load_model_from_string(data), bundle.weights, variables)
            for name, data in bundle.graphs.items()
        }
    root = tf.Module()
    root.weights = list(variables.values())
    tf.saved_model.save(root, str(folder), signatures)


def _worth_logging(record: logging.LogRecord) -> bool:
    """Return whether a log record is of any use.

    TensorFlow warns that it renames an input with a dot, but the signatures keep the name.
    """
    return "not a valid tf.function parameter name" not in record.getMessage()


class _Reloaded(Engine):
    name, device = "The SavedModel", "cpu"

    def __init__(self, bundle: Bundle, folder: Path) -> None:
        self._graphs, self._model = bundle.policy.graphs, tf.saved_model.load(str(folder))

    def run(self, graph: GraphName, inputs: Sequence[Array]) -> Sequence[Array]:
        interface = self._graphs[graph]
        named = {
            tensor.name: tf.constant(array) for tensor, array in zip(interface.inputs, inputs, strict=True)
        }
        outputs = self._model.signatures[_SIGNATURES[graph]](**named)
        return [outputs[tensor.name].numpy() for tensor in interface.outputs]
