"""Loading a TensorFlow model's weights, running it in the mode that it was trained in, and freezing it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Dict, List, Tuple
from unittest import mock

import tensorflow as tf

from ..errors import Refusal
from . import nests
from .messages import ExportedGraph, TraceRequest
from .traceable import TraceableModel, as_array, weights_mismatch

tf1 = tf.compat.v1
_SCOPE = "policy"
_RECURRENT = ("RNN", "SimpleRNN", "GRU", "LSTM")


class EagerModel:
    """A model in eager TensorFlow.

    With no seed it changes nothing in the process, which may be the user's own.
    """

    def __init__(self, build: Callable[[], TraceableModel], request: TraceRequest, seed: int | None) -> None:
        if seed is not None:
            _start_afresh(seed)
        self.traceable, self._request = build(), request

    def prepare(self, inputs: nests.Flat) -> None:
        """Load the weights, after one call.

        Layers may make their variables on the first call.
        """
        if self._request.weights is not None:
            self.run(inputs)
            for variable, array in match([_variables(self.traceable.model)], self._request, ""):
                variable.assign(array)

    def run(self, inputs: nests.Flat) -> nests.Flat:
        tensors = {path: tf.constant(array) for path, array in inputs.items()}
        return {path: as_array(item) for path, item in _call(self.traceable, self._request, tensors).items()}

    def export(self, inputs: nests.Flat) -> ExportedGraph:
        from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

        paths = list(self.run(inputs))

        def step(*tensors: Any) -> list[Any]:
            outputs = _call(self.traceable, self._request, dict(zip(inputs, tensors)))
            return [outputs[path] for path in paths]

        specs = [tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in inputs.values()]
        try:
            with _unrolled():
                # Autograph turns a branch on the data into an operator, which is then refused by name.
                function = tf.function(step, input_signature=specs).get_concrete_function()
        except (TypeError, NotImplementedError, AttributeError, ValueError) as error:
            reason = [line.strip() for line in str(error).splitlines() if "Error" in line] or [str(error)]
            raise Refusal(
                "unsupported",
                f"The model runs, but not as a tf.function, so it has no graph: {reason[-1][:300]}",
            ) from error
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
        return _exported(
            frozen.graph.as_graph_def(), dict(zip(inputs, frozen.inputs)), dict(zip(paths, frozen.outputs))
        )


class GraphModel:
    def __init__(self, build: Callable[[], TraceableModel], request: TraceRequest, seed: int) -> None:
        _start_afresh(seed)
        self._session, self._request = tf1.Session(graph=tf.Graph()), request
        with self._scope():
            tf1.set_random_seed(seed)
            self.traceable = build()
        self._inputs: nests.Flat = {}
        self._outputs: nests.Flat = {}

    def prepare(self, inputs: nests.Flat) -> None:
        with self._scope():
            self._inputs = {
                path: tf1.placeholder(array.dtype, (None, *array.shape[1:])) for path, array in inputs.items()
            }
            self._outputs = _call(self.traceable, self._request, self._inputs)
            self._session.run(tf1.global_variables_initializer())
            candidates = [tf1.global_variables(), _variables(self.traceable.model)]
            for variable, array in match(candidates, self._request, _SCOPE):
                variable.load(array, self._session)

    def run(self, inputs: nests.Flat) -> nests.Flat:
        feed = {self._inputs[path]: array for path, array in inputs.items()}
        return dict(zip(self._outputs, map(as_array, self._session.run(list(self._outputs.values()), feed))))

    def export(self, inputs: nests.Flat) -> ExportedGraph:
        with self._scope(), _unrolled():
            outputs = {
                path: tf.identity(item)
                for path, item in _call(self.traceable, self._request, self._inputs).items()
            }
        frozen = tf1.graph_util.convert_variables_to_constants(
            self._session, self._session.graph.as_graph_def(), [item.op.name for item in outputs.values()]
        )
        kept = {node.name for node in frozen.node}
        return _exported(
            frozen, {path: item for path, item in self._inputs.items() if item.op.name in kept}, outputs
        )

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self._session.graph.as_default(), self._session.as_default():  # noqa: SIM117
            with tf1.variable_scope(_SCOPE, reuse=tf1.AUTO_REUSE, auxiliary_name_scope=False):
                with tf1.name_scope(_SCOPE + "/"):
                    yield


def _start_afresh(seed: int) -> None:
    """Reset Keras and seed TensorFlow.

    Keras numbers its layers across the process, and the checkpoint has the names of a first model.
    """
    for keras in _kerases():
        keras.backend.clear_session()
    tf.random.set_seed(seed)


def _kerases() -> list[Any]:
    return [
        tf.keras,
        *(sys.modules[name] for name in ("keras", "tf_keras") if hasattr(sys.modules.get(name), "layers")),
    ]


def _variables(model: Any) -> list[Any]:
    return list(model.variables() if callable(model.variables) else model.weights)


def _call(traceable: TraceableModel, request: TraceRequest, tensors: nests.Flat) -> nests.Flat:
    types = request.dtypes
    typed = {path: tf.cast(item, types[path]) if path in types else item for path, item in tensors.items()}
    return traceable.call(request.samples, typed)


def _exported(graph: Any, inputs: nests.Flat, outputs: nests.Flat) -> ExportedGraph:
    return ExportedGraph(
        {item.name: path for path, item in inputs.items()},
        {item.name: path for path, item in outputs.items()},
        graph_def=graph.SerializeToString(),
    )


@contextmanager
def _unrolled() -> Iterator[None]:
    """Run Keras's recurrent layers without their loop, which no artifact may hold.

    An unknown length is one step.
    """

    def with_length(tensor: Any) -> Any:
        if tensor is None or tensor.shape.as_list()[1] is not None:
            return tensor
        return tf.ensure_shape(tensor, [None, 1, *tensor.shape.as_list()[2:]])

    def first_with_length(value: Any) -> Any:
        return [with_length(value[0]), *value[1:]] if isinstance(value, (list, tuple)) else with_length(value)

    def unrolling(plain: Any) -> Any:
        @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
        def call(layer: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
            if options.get("mask") is not None:
                options["mask"] = first_with_length(options["mask"])
            with mock.patch.dict(vars(layer), unroll=True, use_cudnn=False, _could_use_gpu_kernel=False):
                return plain(layer, first_with_length(inputs), *arguments, **options)

        return call

    classes = {getattr(keras.layers, name) for keras in _kerases() for name in _RECURRENT}
    with ExitStack() as stack:
        for layer_class, plain in [(item, item.call) for item in classes]:
            stack.enter_context(mock.patch.object(layer_class, "call", unrolling(plain)))
        yield


_Pairs = List[Tuple[Any, Any]]
_Groups = Dict[str, List[Tuple[str, Any]]]
_OPTIMIZER = re.compile(r".*/(Adam|RMSProp|Momentum)(_\d+)?")


def match(candidates: list[list[Any]], request: TraceRequest, scope: str) -> _Pairs:
    """Pair the first list of variables that fits. Only spare arrays may be left over."""
    weights, spare = request.weights, re.compile(request.spare)
    problems: list[str] = []
    for variables in candidates:
        for pairing in (_by_position,) if isinstance(weights, list) else (_by_name, _by_rank):
            named = [(_short(getattr(item, "path", item.name), re.escape(scope)), item) for item in variables]
            pairs, left = pairing(named, _stored(request))
            found = [f"the checkpoint lacks {name!r}" for name, _, array in pairs if array is None]
            found += [
                f"{name!r} is {array.shape} in the checkpoint and {tuple(variable.shape)} in the model"
                for name, variable, array in pairs
                if array is not None and array.shape != tuple(variable.shape)
            ]
            # Single numbers are the algorithm's coefficients and counters.
            found += [
                f"the model lacks {name!r}"
                for name, array in left
                if array.ndim and not spare.fullmatch(name)
            ]
            if not found:
                return [(variable, array) for _, variable, array in pairs]
            problems = found if not problems or len(found) < len(problems) else problems
    raise weights_mismatch(problems)


def _stored(request: TraceRequest) -> list[tuple[str, Any]]:
    weights = request.weights
    if isinstance(weights, list):
        return [(f"tensor {at}", array) for at, array in enumerate(weights)]
    scope = re.escape(request.policy_id) + r"(_wk\d+)?(_\d+)?"
    stored = [(_short(name, scope), array) for name, array in weights.items()]
    return [(name, array) for name, array in stored if not _OPTIMIZER.fullmatch(name)]


def _short(name: str, scope: str) -> str:
    return re.sub(f"^({scope}/)+|:0$", "", name)


def _by_position(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    arrays = [array for _, array in stored] + [None] * len(variables)
    return [(*item, array) for item, array in zip(variables, arrays)], stored[len(variables) :]


def _by_name(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    left = dict(stored)
    return [(name, variable, left.pop(name, None)) for name, variable in variables], list(left.items())


def _by_rank(variables: list[Any], stored: list[Any]) -> tuple[list[Any], list[Any]]:
    """Pair variables with stored arrays by the order of their names' counters.

    The counter in `dense_7` depends on what was built before, but its order does not.
    """
    pairs, groups = [], _grouped(stored)
    for key, own in _grouped(variables).items():
        theirs = groups.pop(key) if len(groups.get(key, ())) == len(own) else []
        pairs += _by_position(own, theirs)[0]
    return pairs, [item for group in groups.values() for item in group]


def _grouped(items: list[Any]) -> _Groups:
    groups: _Groups = {}
    for item in sorted(items, key=lambda item: _counters(item[0])):
        groups.setdefault(re.sub(r"(_\d+)+(?=/|$)", "", item[0]), []).append(item)
    return groups


def _counters(name: str) -> list[list[int]]:
    ends = (re.search(r"(_\d+)*$", part) for part in name.split("/"))
    return [[int(number) for number in end[0].split("_")[1:]] for end in ends if end]
