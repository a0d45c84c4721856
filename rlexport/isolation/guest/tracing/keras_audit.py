"""Reading a Keras file's layer list without Keras, which would run the code that a file can hold."""

from __future__ import annotations

import json
import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from ..errors import Refusal

_MAX_CONFIG_BYTES = 2**26
_MEMBERS = {"config.json", "metadata.json", "model.weights.h5"}
# These hold bytecode or a pickle, or open a file that the config names.
_CODE_BEARING = re.compile(
    r"Lambda|__lambda__|TFSMLayer|TorchModuleWrapper|(Jax|Flax)Layer|\w*Lookup|TextVectorization"
)
_OWN_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|models|engine|initializers|regularizers|constraints|dtype_policies|"
    r"mixed_precision|ops\.(numpy|nn|math)|legacy\.layers)(\.\w+)*)?"
)
_ACTIVATIONS = re.compile(
    r"[cegrs]?elu|relu6|leaky_relu|(hard_|log_)?(sigmoid|silu|swish|tanh)|(log_)?softmax|soft(plus|sign)|"
    r"mish|exponential|linear"
)
# What Keras 2 stores for `x / 255` and the like. It would call any TensorFlow function by name.
_FUNCTIONS = re.compile(
    r"(math|nn|linalg|__operators__)\.\w+|cast|concat|clip_by_value|expand_dims|reshape|squeeze|stack|split|"
    r"where|one_hot|identity|convert_to_tensor|compat\.v1\.(shape|squeeze|transpose)"
)
_OPERATORS = re.compile(
    r"Add(V2)?|Sub|Mul|RealDiv|Neg|Exp|Log|Sqrt|Square|Tanh|Sigmoid|Relu|Softmax|Cast|Mean|Sum|Max(imum)?|"
    r"Min(imum)?|ConcatV2|Reshape|Squeeze|ExpandDims|StridedSlice|Identity"
)


def main(path: str) -> dict[str, Any]:
    """Return a summary of a Keras file, for a message."""
    version, config = read_config(path)
    listed = _settings(config).get("layers")
    layers = [item for item in listed if isinstance(item, dict)] if isinstance(listed, list) else []
    firsts = [item for item in layers if item.get("class_name") == "InputLayer"]
    settings = map(_settings, firsts or layers[:1])
    shapes = [item.get("batch_shape") or item.get("batch_input_shape") for item in settings]
    return {
        "version": version,
        "inputs": [shape[1:] for shape in shapes if isinstance(shape, list)],
        "layers": [
            (str(item.get("class_name")), _settings(item).get("units"))
            for item in layers
            if item not in firsts
        ],
        "code": code_in(config, set()),
    }


def read_config(path: str) -> tuple[str, Any]:
    """Return the version of Keras that wrote the file, and the model's config: None if it has only weights."""
    try:
        if not zipfile.is_zipfile(path):
            with open(path, "rb") as file:
                version, text = _read_hdf5(file)
            return version, text and json.loads(text)
        with zipfile.ZipFile(path) as archive:
            others = sorted(
                name for name in archive.namelist() if name not in _MEMBERS and not name.endswith("/")
            )
            if others:
                raise Refusal(
                    "unsupported", f"The Keras archive also holds {others[:4]}, which is not supported."
                )
            if (
                max(archive.getinfo(name).file_size for name in ("config.json", "metadata.json"))
                > _MAX_CONFIG_BYTES
            ):
                raise Refusal(
                    "too-large", f"The Keras config is past the limit of {_MAX_CONFIG_BYTES >> 20} MiB."
                )
            with archive.open("model.weights.h5") as weights:
                _read_hdf5(weights)
            version = str(json.loads(archive.read("metadata.json"))["keras_version"])
            return version, json.loads(archive.read("config.json"))
    except (OSError, KeyError, ValueError, RecursionError, zipfile.BadZipFile) as error:
        raise Refusal(
            "corrupt", f"This is not a whole Keras file ({str(error)[:200]!r}). Copy or save it again."
        ) from error


def code_in(config: Any, defined: set[str]) -> list[str]:
    """Return what in the config would run code, apart from the names that the user's own code has `defined`."""
    found: list[str] = []
    for item in _objects(config):
        kind, settings, module = str(item.get("class_name")), _settings(item), item.get("module")
        name = str(item.get("config")) if kind == "function" else kind
        is_users = name in defined and str(item.get("registered_name") or name).rpartition(">")[2] in (
            name,
            kind,
        )
        if _CODE_BEARING.fullmatch(kind):
            is_safe = False
        elif kind == "function":
            is_safe = is_users or bool(_ACTIVATIONS.fullmatch(name))
        elif kind.endswith("OpLambda"):
            is_safe = bool(_FUNCTIONS.fullmatch(str(settings.get("function"))))
        elif kind == "TensorFlowOpLayer":
            is_safe = bool(_OPERATORS.fullmatch(str(dict(settings.get("node_def") or {}).get("op"))))
        else:
            is_safe = is_users or module is None or bool(_OWN_MODULES.fullmatch(str(module)))
        if not is_safe and not (kind == "__lambda__" and found):  # Its layer is named already.
            found.append(
                f"{name[:80]!r}" + (f" (layer {str(settings['name'])[:80]!r})" if "name" in settings else "")
            )
    return found


def needs_code(found: list[str]) -> Refusal:
    return Refusal(
        "needs-code",
        f"The model has {', '.join(found[:8])}, which would run code that the file holds or names. "
        "Give --code FILE, which defines a custom layer, or --code FILE:function, which builds the whole model: "
        "then only the weights are read.",
    )


def _objects(config: Any) -> Iterator[dict[str, Any]]:
    """Yield everything that Keras would make an object of, in order. How the model was compiled is never loaded."""
    stack = [config]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            if "class_name" in item or "module" in item:
                yield item
            stack += reversed(
                [part for key, part in item.items() if item is not config or key != "compile_config"]
            )
        elif isinstance(item, list):
            stack += reversed(item)


def _settings(item: Any) -> dict[str, Any]:
    settings = item.get("config") if isinstance(item, dict) else None
    if isinstance(settings, list):  # An early Sequential.
        return {"layers": settings}
    return settings if isinstance(settings, dict) else {}


def _read_hdf5(file: IO[bytes]) -> tuple[str, str | None]:
    import h5py

    with h5py.File(file, "r") as root:
        groups, seen = [root], {root.id}
        for group in groups:
            for name in group:
                is_inside = isinstance(group.get(name, getlink=True), h5py.HardLink)
                item = group[name] if is_inside else None
                if item is None or (isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)):
                    raise Refusal("unsupported", f"The file's entry {name[:80]!r} points to data elsewhere.")
                if isinstance(item, h5py.Group) and item.id not in seen:
                    groups.append(item)
                    seen.add(item.id)
        values = (root.attrs.get(name) for name in ("keras_version", "model_config"))
        version, text = (value.decode() if isinstance(value, bytes) else value for value in values)
        return str(version or 3), text  # Only Keras 3 leaves its version out of a file of weights.
