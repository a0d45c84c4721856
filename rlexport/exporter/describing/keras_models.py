"""A Keras model as a whole policy. Its output is the scores of a discrete action, or a Box action itself."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rlexport.exporter.building.description import Description, PolicyDescription
from rlexport.exporter.building.layers import scalar
from rlexport.exporter.building.nodes import cast
from rlexport.exporter.building.recurrent import previous_reward
from rlexport.exporter.describing.context import Hints
from rlexport.exporter.describing.environments import SpacePair, env_spaces, shown_env
from rlexport.exporter.describing.features import observed
from rlexport.exporter.describing.given_spaces import read_spaces
from rlexport.exporter.describing.q_values import GREEDY
from rlexport.exporter.tracing.child import run_script
from rlexport.exporter.tracing.exchange import Refusal
from rlexport.exporter.tracing.scripts import nests
from rlexport.exporter.tracing.scripts.keras_actor import trace_live
from rlexport.exporter.tracing.scripts.keras_audit import needs_code
from rlexport.exporter.tracing.traces import in_child, trace
from rlexport.formats.errors import Error, brief
from rlexport.formats.spaces import Box, Discrete, leaves
from rlexport.formats.spec import Layer, Source

POLICY_ID = "default_policy"


def keras_source(model: Any, env: Any = None) -> Source:
    return Source(
        checkpoint=model.name if isinstance(model, Path) else "a live model",
        layout="keras",
        algorithm="Keras",
        framework="tf",
        env=shown_env(env if isinstance(env, str) else None),
    )


def describe_keras(model: Any, hints: Hints) -> Description:
    """`model` is a file's Path, or a live model."""
    is_file = isinstance(model, Path)
    if hints.policies or hints.agents or (not is_file and (hints.code or hints.python)):
        raise Error(
            "bad-argument", "A Keras model takes no --policy or --agent, and a live one no code or python."
        )
    policy_id, (observations, actions) = _spaces(model, hints)
    for _, leaf in leaves(actions):
        if (isinstance(leaf, Discrete) and leaf.start) or (isinstance(leaf, Box) and not leaf.is_float):
            raise Error("unsupported", f"The action space {leaf} is not supported for a Keras model.")
    options = {key.rpartition(".")[2]: value for key, value in hints.settings.items()}
    request = {
        "path": str(model.resolve()) if is_file else None,
        "code": hints.code and str(hints.code),
        "framework": "tf2",
        "weights": None,
        "dtypes": {},
        "config": {"model": options},
        "observation_space": msgspec.to_builtins(observations),
        "action_space": msgspec.to_builtins(actions),
        "num_outputs": GREEDY.width(actions),
        "choices": {
            path: (leaf.start, leaf.n) for path, leaf in leaves(observations) if isinstance(leaf, Discrete)
        },
    }
    inputs = {
        "obs": nests.apply(lambda feature: feature.node, observed(observations)),
        "reward": previous_reward(),
    }
    tracer = in_child("keras_actor", hints.python) if is_file else partial(_in_process, model)
    outputs = trace(tracer, request, inputs, (observations, actions)).outputs
    scores, value = cast(outputs["dist_inputs",]), outputs.get(("value",))
    scores.layer = Layer("model", "traced", scores.shape)
    policy = PolicyDescription(observations, actions, scores, value and scalar(cast(value)), GREEDY)
    return Description(keras_source(model, hints.env), {policy_id: policy})


def _in_process(model: Any, request: dict[str, Any]) -> dict[str, Any]:
    try:
        return trace_live(model, {**request, "has_tf2onnx": False})
    except Refusal as refusal:
        raise Error(refusal.code, str(refusal)) from refusal  # type: ignore[arg-type]


def _spaces(model: Any, hints: Hints) -> tuple[str, SpacePair]:
    if hints.env is not None:
        return POLICY_ID, env_spaces(hints.env)
    if hints.spaces is None:
        raise needs_spaces(model, hints)
    (policy_id, pair), *others = read_spaces(hints.spaces).items()
    if others:
        raise Error("bad-argument", "A Keras model is one policy, and the spaces are given for several.")
    return policy_id or POLICY_ID, pair


def needs_spaces(model: Any, hints: Hints) -> Error:
    """It says what the file shows of them, and whether it holds code."""
    shape: Any = ["SIZE"]
    shown = remark = ""
    if isinstance(model, Path):
        found = run_script(
            "scripts.keras_audit", str(model), python=hints.python, purpose="Reading the Keras file"
        )
        layers = [
            brief(kind)[1:-1] + (f" {units}" if isinstance(units, int) else "")
            for kind, units in found["layers"]
        ]
        inputs = " and ".join(brief(item) for item in found["inputs"]) or "an unrecorded shape"
        shown = (
            f" This one (Keras {brief(found['version'])[1:-1]}) takes {inputs}: {' > '.join(layers[:40])}."
            if layers
            else " This file holds only weights."
        )
        shape = found["inputs"][0] if len(found["inputs"]) == 1 else shape
        remark = f"\n{needs_code(found['code'])}" if found["code"] and not hints.code else ""
    form = {"observation": {"type": "Box", "shape": shape}, "action": {"type": "Discrete", "n": "COUNT"}}
    return Error(
        "needs-code" if remark else "needs-spaces",
        f"A Keras model does not record what its input and output mean.{shown}\n"
        f"Give --env ID, or --spaces FILE with this filled in:\n  {json.dumps(form)}\n"
        f"  A Discrete action is the output's argmax, and a Box action is the output itself.{remark}",
    )
