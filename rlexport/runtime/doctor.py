"""Which engines and devices work on this machine. Each is tried on a small network, as `load` would."""

import sys
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
import safetensors.numpy

from rlexport.errors import Error
from rlexport.formats.artifact import Bundle
from rlexport.formats.graph_check import IR_VERSION, OPSET
from rlexport.formats.spec import FORMAT, FORMAT_VERSION, Spec
from rlexport.runtime.engines.gpus import Gpu, list_gpus
from rlexport.runtime.engines.registry import FRAMEWORKS
from rlexport.runtime.engines.selection import start_engine
from rlexport.runtime.options import EngineOptions

# A convolution and a matrix product, so that cuDNN and cuBLAS must both load.
_NETWORK = f"""
<ir_version: {IR_VERSION}, opset_import: ["" : {OPSET}]>
act (float[batch, 1, 2, 2] observation) => (float[batch, 2] dist_inputs)
<float[1, 1, 1, 1] kernel = {{2}}, float[4, 2] matrix = {{1, 0, 1, 0, 0, 1, 0, -1}}>
{{
    doubled = Conv(observation, kernel)
    flat = Flatten(doubled)
    dist_inputs = Gemm(flat, matrix)
}}
"""


class Finding(NamedTuple):
    engine: str
    version: str | None
    device: str
    problem: str | None


class Examination(NamedTuple):
    gpus: list[Gpu]
    no_gpus: Error | None  # Why there are none.
    findings: list[Finding]


def working_pairs() -> list[tuple[str, str]]:
    """Return each (engine, device) that works here. It imports every framework, which takes seconds."""
    return [(found.engine, found.device) for found in examine().findings if found.problem is None]


def examine() -> Examination:
    """Find the GPUs, and try each engine on the CPU and on each of them."""
    try:
        gpus, no_gpus = list_gpus(), None
    except Error as error:
        gpus, no_gpus = [], error
    bundle, findings = _small_policy(), []
    for engine in FRAMEWORKS:
        problems = {gpu.device if gpu else "cpu": _problem(engine, bundle, gpu) for gpu in (None, *gpus)}
        if no_gpus:
            problems["cuda"] = no_gpus.message
        version = getattr(sys.modules.get(engine), "__version__", None)
        findings += [Finding(engine, version and str(version), *item) for item in problems.items()]
    return Examination(gpus, no_gpus, findings)


def _problem(engine: str, bundle: Bundle, gpu: Gpu | None) -> str | None:
    try:
        start_engine(engine, bundle, EngineOptions(), gpu)
    except Error as error:
        return error.message
    return None


def _small_policy() -> Bundle:
    graph = {
        "inputs": [{"name": "observation", "dtype": "float32", "shape": [1, 2, 2]}],
        "outputs": [{"name": "dist_inputs", "dtype": "float32", "shape": [2]}],
    }
    space = {"type": "Discrete", "n": 2}
    policy = {"folder": "doctor", "observation_space": space, "action_space": space, "graphs": {"act": graph}}
    spec = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "id": "0" * 16,
        "source": dict.fromkeys(("checkpoint", "layout", "algorithm", "framework"), ""),
        "policies": {"doctor": {**policy, "distribution": "", "action_scaling": "none"}},
        "files": {},
        **dict.fromkeys(("written_by", "checksum"), ""),
    }
    probes = {
        "input/observation": np.array([[[[1, 2], [3, 5]]]], np.float32),
        "act/dist_inputs": np.array([[6, -4]], np.float32),
    }
    model = onnx.parser.parse_model(_NETWORK).SerializeToString()
    save = safetensors.numpy.save
    return Bundle(msgspec.convert(spec, Spec), "doctor", save({}), {"act": model}, save(probes))
