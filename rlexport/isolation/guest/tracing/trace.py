"""Build the user's model, load its weights, record its answers and trace it."""

from __future__ import annotations

import importlib.util
import os
import random
import sys
from dataclasses import replace
from functools import partial
from typing import Any, Callable

import numpy as np

from ..errors import Refusal
from ..project import Code, Unavailable, require_imports
from . import model_v2, nests, plain, rl_module, tf_to_onnx
from .classes import open_fitting
from .messages import TraceRequest, TraceResult
from .recording import Recorder
from .traceable import TraceableModel


def main(request: TraceRequest) -> TraceResult:
    code = Code(request.code, request.recorded_classes)
    try:
        traced = _trace_policy(request, code)
        code.raise_caught_failure()
    except Unavailable as failure:
        raise failure.cause from None  # rlexport's advice depends on its type, and on --python.
    traced.assumptions = code.assumptions
    return traced


def _trace_policy(request: TraceRequest, code: Code) -> TraceResult:
    framework = request.framework
    if framework != "torch":
        if "model.custom_model" in request.custom:
            require_imports(code, "ModelV2", request.custom["model.custom_model"])
        import_tensorflow(legacy=True)
    code.open(needs_tensorflow=framework != "torch")
    factory = plain.find_factory(request, code)
    build = (
        partial(plain.build, factory) if factory else (rl_module if request.module_class else model_v2).build
    )
    mode = "tf2" if factory and framework == "tf" else framework

    def opened(asked: TraceRequest, seed: int) -> Any:
        return open_model(mode, partial(build, asked, code), asked, seed)

    def acts_otherwise(*, if_it_fails: bool, **changes: Any) -> bool:
        other = replace(request, **changes)
        model = opened(other, 0)
        try:
            return bool(Recorder(model, other).changed_rows(traced.episodes))
        except Exception:
            return if_it_fails

    traced = trace(partial(opened, request), request, code)
    # Few engines compute in a narrow type, so a model gets one only if its arithmetic wraps or rounds in it.
    narrow = {**request.dtypes, **request.narrow_dtypes}
    if request.narrow_dtypes and acts_otherwise(if_it_fails=False, dtypes=narrow):
        request = replace(request, dtypes=narrow)
        traced = replace(trace(partial(opened, request), request), is_narrow=True)
    traced.depends_on_order = any(
        acts_otherwise(if_it_fails=True, samples=nests.reordered(request.samples, orders))
        for orders in nests.other_orders(request.guessed_orders)
    )
    if not factory:
        traced.ray_version = sys.modules["ray"].__version__
        # A Learner's copy that can't act is not the one that did.
        traced.depends_on_copy = request.guesses_copy and acts_otherwise(if_it_fails=False, inference_only=[])
    return traced


def import_tensorflow(legacy: bool) -> None:
    """Import TensorFlow before RLlib, which would turn eager mode off.

    `legacy` makes tf.keras Keras 2, as RLlib needs it.
    """
    if legacy and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    importlib.import_module("tensorflow")


def open_model(mode: str, build: Callable[[], TraceableModel], request: TraceRequest, seed: int) -> Any:
    random.seed(seed)
    np.random.seed(seed)
    if mode == "torch":
        from .torch_model import TorchModel

        return TorchModel(build, request, seed)
    from .tf_model import EagerModel, GraphModel

    return (GraphModel if mode == "tf" else EagerModel)(build, request, seed)


def trace(
    open_with_seed: Callable[[int], Any], request: TraceRequest, code: Code | None = None
) -> TraceResult:
    def open_twin() -> Any:
        opened = open_with_seed(1)
        Recorder(opened, request)  # A TensorFlow model gets its weights with its first input.
        return opened

    # The twin comes first, since making a TensorFlow model resets Keras.
    twin = open_fitting(code, open_twin) if code else open_twin()
    model = open_with_seed(0)
    recorder = Recorder(model, request)
    episodes = recorder.episodes()
    if not recorder.agrees_with(model):
        raise Refusal(
            "unsupported",
            "The model gives different answers to the same input. It draws random numbers even in evaluation "
            "mode, or it remembers something outside its declared state.",
        )
    if not recorder.agrees_with(twin):
        raise Refusal(
            "no-weights",
            "Two copies of the model with the checkpoint's weights give different answers, so some of its values "
            "were never saved. Look for layers kept in a plain list or dict, and for random tensors made in its "
            "constructor. RLlib would not restore them either.",
        )
    exported = model.export(recorder.example())
    if exported.graph_def and request.has_tf2onnx:
        exported.onnx, exported.graph_def = tf_to_onnx.main(exported), b""
    tied_rows = []
    if b"TopK" in exported.onnx and hasattr(model, "ordering_ties"):
        with model.ordering_ties():
            tied_rows = recorder.changed_rows(episodes)
    depends_on_mode = hasattr(model, "depends_on_mode") and model.depends_on_mode(recorder.example())
    return TraceResult(
        exported,
        recorder.initial_state,
        episodes,
        depends_on_mode,
        model.traceable.distribution,
        uses_unsent=model.traceable.uses_unsent,
        tied_rows=tied_rows,
    )
