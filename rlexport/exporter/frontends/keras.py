"""A Keras model as a whole policy. Its output is the scores of a discrete action, or a Box action itself."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.environments import env_spaces, shown_env
from rlexport.exporter.frontends.given_spaces import read_spaces
from rlexport.exporter.frontends.registry import Inspection
from rlexport.exporter.frontends.rllib.shared_layers import GREEDY
from rlexport.exporter.graph.ir import ArtifactIR, PolicyIR
from rlexport.exporter.graph.layers import scalar
from rlexport.exporter.graph.nodes import cast
from rlexport.exporter.graph.recurrent import previous_reward
from rlexport.exporter.graph.transforms import observed
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.folders import model_name
from rlexport.formats.spaces import Box, Discrete, SpacePair, leaves
from rlexport.formats.spec import Assumption, Layer, Source
from rlexport.isolation.guest.tracing import nests
from rlexport.isolation.guest.tracing.keras_audit import needs_code
from rlexport.isolation.guest.tracing.messages import TraceRequest, TraceResult
from rlexport.isolation.launcher import call_guest, refusals_as_errors

_POLICY_ID = "default_policy"


def _source(model: Any, env: Any = None) -> Source:
    return Source(
        checkpoint=model_name(model) if isinstance(model, Path) else "a live model",
        layout="keras",
        algorithm="Keras",
        framework="tf",
        env=shown_env(env if isinstance(env, str) else None),
    )


def detect(source: object) -> bool:
    if isinstance(source, Path):
        return source.suffix.lower() in (".keras", ".h5", ".hdf5") and source.is_file()
    return hasattr(source, "layers") and callable(source)


def inspect(path: Path) -> Inspection:
    return Inspection(_source(path), {}, {_POLICY_ID: _needs_spaces(path, ConvertOptions())})


def load(model: Any, options: ConvertOptions) -> ArtifactIR:
    from rlexport.exporter.tracing.wrappers import with_wrappers

    if options.wrappers is None:
        return _traced(model, options)
    return with_wrappers(lambda given, _: _traced(model, given), options, {})


def _traced(model: Any, options: ConvertOptions) -> ArtifactIR:
    """Trace a saved or a live model."""
    # Slow to import, and `detect` does without it.
    from rlexport.exporter.tracing.tracer import in_worker, trace

    is_file = isinstance(model, Path)
    if (
        options.best
        or options.policies
        or options.agents
        or options.after
        or (not is_file and (options.code or options.python))
    ):
        raise Error(
            "bad-argument",
            "A Keras model takes no --best, --policy, --agent or connector, and a live one no code or python.",
        )
    policy_id, (observations, actions) = _spaces(model, options)
    for _, leaf in leaves(actions):
        if (isinstance(leaf, Discrete) and leaf.start) or (isinstance(leaf, Box) and not leaf.is_float):
            raise Error("unsupported", f"The action space {leaf} is not supported for a Keras model.")
    model_options = {key.rpartition(".")[2]: value for key, value in options.settings.items()}
    request = TraceRequest(
        path=str(model.resolve()) if is_file else "",
        code=list(options.code or ()),
        framework="tf2",
        config={"model": model_options},
        observation_space=msgspec.to_builtins(observations),
        action_space=msgspec.to_builtins(actions),
        num_outputs=GREEDY.width(actions),
        choices={
            path: (leaf.start, leaf.n) for path, leaf in leaves(observations) if isinstance(leaf, Discrete)
        },
    )
    inputs = {
        "obs": nests.apply(lambda feature: feature.node, observed(observations)),
        "reward": previous_reward(),
    }
    tracer = in_worker("keras_actor", options.python) if is_file else partial(_in_process, model)
    outputs, result = trace(tracer, request, inputs, (observations, actions))
    scores, value = cast(outputs["dist_inputs",]), outputs.get(("value",))
    scores.layer = Layer("model", "traced", scores.shape)
    policy = PolicyIR(observations, actions, scores, value and scalar(cast(value)), GREEDY)
    policy.assumptions = [Assumption(*pair) for pair in result.assumptions]
    return ArtifactIR(_source(model, options.env), {policy_id: policy}, model if is_file else None)


def _in_process(model: Any, request: TraceRequest) -> TraceResult:
    from rlexport.isolation.guest.tracing.keras_actor import trace_live

    with refusals_as_errors():
        return trace_live(model, request)


def _spaces(model: Any, options: ConvertOptions) -> tuple[str, SpacePair]:
    if options.env is not None:
        return _POLICY_ID, env_spaces(options.env)
    if options.spaces is None:
        raise _needs_spaces(model, options)
    (policy_id, pair), *others = read_spaces(options.spaces).items()
    if others:
        raise Error("bad-argument", "A Keras model is one policy, and the spaces are given for several.")
    return policy_id or _POLICY_ID, pair


def _needs_spaces(model: Any, options: ConvertOptions) -> Error:
    """Return the refusal that asks for spaces, with what the file shows of them and whether it holds code."""
    shape: Any = ["SIZE"]
    shown = remark = ""
    if isinstance(model, Path):
        found = call_guest(
            ".tracing.keras_audit:main", str(model), python=options.python, purpose="Reading the Keras file"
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
        remark = f"\n{needs_code(found['code'])}" if found["code"] and not options.code else ""
    form = {"observation": {"type": "Box", "shape": shape}, "action": {"type": "Discrete", "n": "COUNT"}}
    return Error(
        "needs-code" if remark else "needs-spaces",
        f"A Keras model does not record what its input and output mean.{shown}\n"
        f"Give --env ID, or --spaces FILE with this filled in:\n  {json.dumps(form)}\n"
        f"  A Discrete action is the output's argmax, and a Box action is the output itself.{remark}",
    )
