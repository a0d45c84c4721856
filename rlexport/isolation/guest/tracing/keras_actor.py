"""A Keras model that is a whole policy: the observation goes in, and scores or the action come out."""

from __future__ import annotations

import importlib
import os
import re
from functools import partial
from typing import Any

import numpy as np

from ..errors import Refusal
from ..project import Code
from . import keras_audit, nests, plain
from .messages import TraceRequest, TraceResult
from .trace import import_tensorflow, open_model, trace
from .traceable import TraceableModel


def main(request: TraceRequest) -> TraceResult:
    version, config = keras_audit.read_config(request.path)
    is_legacy = not version.startswith("3")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    code = factory = None
    if request.code:
        code = Code(request.code)
        import_tensorflow(is_legacy)
        code.open()
        factory = next(iter(code.named), None)
    if not factory and not config:
        raise Refusal(
            "needs-code", "The file holds only weights. Give --code FILE:function, which builds the model."
        )
    own = _custom_objects(code, config) if code and not factory else {}
    found = [] if factory else keras_audit.code_in(config, set(own))
    if found:
        raise keras_audit.needs_code(found)
    import_tensorflow(is_legacy)

    def build() -> TraceableModel:
        if factory and code:
            return _traceable(_rebuild(factory, request, code), request)
        return _traceable(_load(request.path, is_legacy, own), request)

    traced = trace(partial(open_model, "tf2", build, request), request)
    if code:
        code.raise_caught_failure()
        traced.assumptions = code.assumptions
    return traced


def trace_live(model: Any, request: TraceRequest) -> TraceResult:
    """Trace a live model, in the user's own process."""
    import tensorflow as tf

    from .tf_model import EagerModel

    if not tf.executing_eagerly() or not isinstance(model, tf.__internal__.tracking.Trackable):
        raise Refusal(
            "unsupported",
            "A live model needs TensorFlow in eager mode, which importing RLlib turns off. "
            'Save it with model.save("model.keras"), and convert that file.',
        )
    with tf.device("CPU"):
        return trace(lambda _: EagerModel(partial(_traceable, model, request), request, None), request)


def _custom_objects(code: Code, config: Any) -> dict[str, Any]:
    """Return what the named files hold, and what else of the code the config may name."""
    own = {name: item for module in code.modules for name, item in vars(module).items() if callable(item)}
    keras = importlib.import_module("tensorflow").keras
    for name in sorted(_custom_names(config) - set(own)):
        is_stock = hasattr(keras.layers, name) or hasattr(keras.activations, name)
        is_defined = code.index.defining(name, code.index.named)
        found = code.find(f"__main__.{name}") if is_defined and not is_stock else None
        if found:
            own[name] = found
    return own


def _custom_names(value: Any) -> set[str]:
    """Return the names of the classes and functions in a config, but for those that it says are Keras's own."""
    if isinstance(value, list):
        return set().union(*map(_custom_names, value))
    if not isinstance(value, dict):
        return set()
    names = _custom_names(list(value.values()))
    if not str(value.get("module")).startswith(("keras", "tf_keras")):
        given = (value.get(key) for key in ("class_name", "config", "activation"))
        names |= {item.rpartition(">")[2] for item in given if isinstance(item, str)}
    return names


def _load(path: str, is_legacy: bool, own: dict[str, Any]) -> Any:
    import tensorflow as tf

    keras = tf.keras if is_legacy else importlib.import_module("keras")
    try:
        return keras.models.load_model(path, custom_objects=own, compile=False)
    except (ValueError, TypeError) as error:
        unknown = re.search(r"(?:Unknown [\w ]+:|Could not locate \w+) '?(\w+)", str(error))
        if unknown:
            raise keras_audit.needs_code([repr(unknown[1])]) from error
        raise


def _rebuild(factory: Any, request: TraceRequest, code: Code) -> Any:
    model = plain.make(factory, request, code)
    if not model.built:
        _traceable(model, request).step(nests.apply(lambda array: array[:1], request.samples))
    try:
        model.load_weights(request.path)
    except ValueError as error:
        raise Refusal(
            "mismatch", f"The file's weights don't fit the model that the code builds: {str(error)[:400]}"
        ) from error
    return model


def _traceable(model: Any, request: TraceRequest) -> TraceableModel:
    def step(inputs: dict[str, Any]) -> dict[str, Any]:
        outputs = list(nests.flatten(model(_fed(model, inputs["obs"], request), training=False)).values())
        sizes = [int(np.prod(item.shape.as_list()[1:], dtype=object) or 0) for item in outputs]
        wanted = request.num_outputs
        if sorted(sizes) not in ([wanted], [1, wanted]) or sizes == [1, 1]:
            raise Refusal(
                "mismatch",
                f"The model's outputs have the sizes {sizes}. The action space calls for one output of {wanted}, "
                "beside which there may be a value if the sizes tell them apart.",
            )
        dist_inputs = outputs.pop(sizes.index(wanted))
        return {"dist_inputs": dist_inputs, "value": outputs[0] if outputs else None}

    return TraceableModel(model, step)


def _fed(model: Any, observation: Any, request: TraceRequest) -> Any:
    """Return the observation as the model's inputs.

    A Dict's members go to the inputs of their names, and a Tuple's in order.
    """
    import tensorflow as tf

    slots, members = getattr(model, "inputs", None), nests.flatten(observation)
    if not slots:
        return nests.apply(lambda item: tf.cast(item, tf.float32), observation)
    names = [re.sub(r":\d+$", "", slot.name) for slot in slots]
    by_name = isinstance(observation, dict) and len(slots) > 1
    paths = [(name,) for name in names] if by_name else list(members)
    if len(slots) != len(members) or set(paths) != set(members):
        raise Refusal(
            "mismatch",
            f"The model has the inputs {names}, and the observation space the members {[list(p) for p in members]}. "
            "Give a Box for one input, and for several a Tuple in their order or a Dict with their names.",
        )
    fed = []
    for path, slot in zip(paths, slots):
        item, shape = members[path], tuple(slot.shape)[1:]
        own = tuple(item.shape)[1:]
        choices = request.choices.get(path)
        if choices and shape == (choices[1],) and choices[1] > 1:
            item = tf.one_hot(item - choices[0], choices[1])
        elif None not in shape and [size for size in shape if size != 1] == [
            size for size in own if size != 1
        ]:
            item = tf.reshape(item, (-1, *shape))
        elif len(shape) != len(own) or any(size not in (None, other) for size, other in zip(shape, own)):
            raise Refusal("mismatch", f"The model takes the shape {shape}, and the observation has {own}.")
        fed.append(tf.cast(item, slot.dtype))
    structure = getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", None))
    if isinstance(structure, (dict, list, tuple)):
        return tf.nest.pack_sequence_as(structure, fed)
    return fed if len(fed) > 1 else fed[0]
