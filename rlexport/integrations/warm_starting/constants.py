"""The few numbers of a network that are in its graph and not among its weights."""

import math
from dataclasses import dataclass

import onnx
from onnx import numpy_helper


@dataclass(frozen=True)
class Constants:
    filter_clip: float
    log_std_clip: float | None
    centres_actions: (
        bool  # Whether dueling subtracts the mean over actions. Some releases take that over atoms.
    )


def read_constants(act_graph: bytes) -> Constants:
    nodes = onnx.load_model_from_string(act_graph).graph.node
    makers = {output: node for node in nodes for output in node.output}

    def number(name: str) -> float:
        return float(numpy_helper.to_array(makers[name].attribute[0].t).item())

    def follows_filter(name: str) -> bool:
        while name in makers and makers[name].op_type == "Cast":
            name = makers[name].input[0]
        return name in makers and any(item.startswith("weights/filter") for item in makers[name].input)

    clips = [node for node in nodes if node.op_type == "Clip"]
    on_filter = (number(clip.input[2]) for clip in clips if follows_filter(clip.input[0]))
    on_log_std = (number(clip.input[2]) for clip in clips if clip.output[0] in makers["dist_inputs"].input)
    return Constants(
        next(on_filter, math.inf),
        next(on_log_std, None),
        any(node.op_type == "ReduceMean" and number(node.input[1]) == 1 for node in nodes),
    )
