"""A torch.nn.Module or Keras model that knows nothing of Ray, from a function or class that makes it."""

from __future__ import annotations

import inspect
from typing import Any

from ..configs import revive
from ..errors import Refusal
from ..project import Code, descends_from
from ..spaces import to_gym
from .messages import TraceRequest
from .traceable import TraceableModel

_RLLIB_BASES = ("ModelV2", "RLModule", "Catalog", "ActionDistribution")
_RLLIB_WORDS = ("register_custom_model", "RLModuleSpec", "SingleAgentRLModuleSpec")
_OTHER_BASES = ("ConnectorV2", "Connector", "Preprocessor")
_NETWORK_BASES = ("Module", "Layer")
_SPACES = ("observation_space", "action_space")


def find_factory(request: TraceRequest, code: Code) -> Any:
    """Return the function or class that makes the model, or None where the code holds RLlib's classes instead."""
    candidates = [item for item in code.named if not descends_from(item, *_RLLIB_BASES, *_OTHER_BASES)]
    if not candidates:
        if _has_rllib_classes(code):
            return None
        candidates = _factories(request, code)
    if not candidates and code.has_subclass(_RLLIB_BASES, code.index.siblings):
        return None
    if not candidates:
        code.raise_import_failure()
    if len(candidates) != 1:
        names = ", ".join(item.__name__ for item in candidates) or "no model and no function"
        raise Refusal("needs-code", f"{code.text} has {names}. Name what makes the model: --code FILE:Name.")
    if not request.has_one_model:
        raise Refusal(
            "needs-code", "The policies have different models. Convert each by itself, with --policy."
        )
    if "model.custom_action_dist" in request.custom:
        raise Refusal(
            "needs-code",
            f"A plain network lacks the action distribution {request.custom['model.custom_action_dist']!r}. "
            "Give the RLlib classes that were trained.",
        )
    return candidates[0]


def _has_rllib_classes(code: Code) -> bool:
    """Return whether the code has RLlib's classes. A file may do nothing but import or register one."""
    items = [*code.named, *(item for module in code.modules for item in list(vars(module).values()))]
    return (
        any(descends_from(item, *_RLLIB_BASES) for item in items)
        or any(code.index.mentioning(word, code.index.named) for word in _RLLIB_WORDS)
        or code.has_subclass(_RLLIB_BASES, code.index.named)
        or any(any(code.subclasses(base)) for base in _RLLIB_BASES)
    )


def _factories(request: TraceRequest, code: Code) -> list[Any]:
    """Return the named files' functions that can be called, or else the networks. A folder's functions are many."""
    files = [source.file for source in code.sources if source.file]
    public = [item for item in code.definitions(files) if not getattr(item, "__name__", "_").startswith("_")]
    known = _arguments(request, code)
    functions = [item for item in public if inspect.isfunction(item) and item.__name__ != "main"]
    networks = [item for item in public if descends_from(item, *_NETWORK_BASES)]
    found = [item for item in functions if not _missing(item, known)] or networks
    if found or len(files) == len(code.sources):
        return found
    return code.subclasses("Module" if request.framework == "torch" else "Model")[0]


def _arguments(request: TraceRequest, code: Code) -> dict[str, Any]:
    """Return what a factory may ask for. The spaces are still plain, since Gymnasium may be absent."""
    config = revive(request.config["model"], code)
    options = config.get("custom_model_config") or config.get("custom_options") or {}
    return {
        **config,
        "model_config": config,
        **options,
        **{name: getattr(request, name) for name in ("num_outputs", *_SPACES)},
    }


def _missing(factory: Any, known: dict[str, Any]) -> list[str]:
    return [
        name
        for name, item in inspect.signature(factory).parameters.items()
        if item.default is item.empty
        and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)
        and name not in known
    ]


def make(factory: Any, request: TraceRequest, code: Code) -> Any:
    known = _arguments(request, code)
    for name in _missing(factory, known):
        raise Refusal(
            "needs-settings",
            f"{factory.__name__} takes {name}, which the checkpoint does not record. "
            f"Give it with --set model.custom_model_config.{name}=VALUE.",
        )
    asked = (name for name in inspect.signature(factory).parameters if name in known)
    model = factory(**{name: to_gym(known[name]) if name in _SPACES else known[name] for name in asked})
    is_torch = request.framework == "torch"
    if not (hasattr(model, "state_dict") if is_torch else hasattr(model, "get_weights")):
        raise Refusal(
            "needs-code",
            f"{factory.__name__} returns a {type(model).__name__}, and these weights need a "
            f"{'torch.nn.Module' if is_torch else 'Keras model'}.",
        )
    return model


def build(factory: Any, request: TraceRequest, code: Code) -> TraceableModel:
    model = make(factory, request, code)
    initial_state = model.get_initial_state() if hasattr(model, "get_initial_state") else None
    options = {} if request.framework == "torch" else {"training": False}

    def step(inputs: dict[str, Any]) -> dict[str, Any]:
        state = [] if initial_state is None else [inputs["state"]]
        found = model(inputs.get("parts", inputs["obs"]), *state, **options)
        results = list(found) if isinstance(found, (tuple, list)) else [found]
        if not 1 <= len(results) - len(state) <= 2:
            raise Refusal(
                "unsupported",
                f"The model returns {len(results)} results. It must return the distribution's inputs, then "
                "optionally the value, then the next state if it has get_initial_state().",
            )
        next_state = results.pop() if state else None
        return {"dist_inputs": results[0], "value": results[1] if results[1:] else None, "state": next_state}

    return TraceableModel(model, step, initial_state=() if initial_state is None else initial_state)
