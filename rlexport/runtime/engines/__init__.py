"""Choosing an engine and a device."""

from rlexport.formats.artifact import Bundle
from rlexport.formats.errors import Error, brief
from rlexport.runtime.engines.base import Engine, EngineOptions
from rlexport.runtime.probes import replay_probes


def open_engine(bundle: Bundle, options: EngineOptions) -> Engine:
    """An engine that has passed the artifact's probes."""
    from rlexport.runtime.engines.onnx_runtime import OnnxRuntimeEngine

    if options.engine not in ("auto", "onnxruntime") or options.device not in ("auto", "cpu"):
        raise Error("bad-argument", f"There is no engine {brief(options.engine)} on {brief(options.device)}.")
    engine = OnnxRuntimeEngine(bundle, options)
    replay_probes(bundle, engine)
    return engine
