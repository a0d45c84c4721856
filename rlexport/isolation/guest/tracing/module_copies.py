"""An RLModule's two copies: the Learner's, which is saved and has the critic, and the EnvRunner's, which acts."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np
import torch

from .traceable import weights_mismatch


class Copies:
    """Restores both copies as RLlib does. They may be one object, and each may be a container's policy."""

    def __init__(self, saved: Any, acting: Any) -> None:
        self.saved, self.acting = saved, acting
        self.layers = torch.nn.ModuleList([acting] if acting is saved else [acting, saved])

    def tensors(self) -> dict[str, Any]:
        return saved_tensors(self.saved)

    def restore(self, tensors: dict[str, Any]) -> None:
        acting = _members(self.acting)
        for prefix, module in _members(self.saved).items():
            _restore(
                module, {name[len(prefix) :]: tensors[name] for name in tensors if name.startswith(prefix)}
            )
            if acting[prefix] is not module:
                _synchronize(module, acting[prefix])

    def unsent(self) -> list[Any]:
        """Return the acting copy's parameters that are declared not to be for inference, and so never reach it."""
        return [
            parameter
            for module in _members(self.acting).values()
            for name, parameter in module.named_parameters()
            if _is_for_training(module, name)
        ]


def has_acting_copy() -> bool:
    """Return whether this Ray can build a module for inference only."""
    from ray.rllib.core.rl_module.torch.torch_rl_module import TorchRLModule

    return "inference_only" in inspect.signature(TorchRLModule.get_state).parameters


def saved_tensors(model: Any) -> dict[str, Any]:
    """Return what a model would save, under the names that a checkpoint's reader gives it."""
    found: dict[str, Any] = {}
    for prefix, module in _members(model).items():
        _map_leaves(
            found.setdefault, module.get_state() if _has_own_state(module) else module.state_dict(), prefix
        )
    return found


def _members(model: Any) -> dict[str, Any]:
    """Return each RLModule by how its tensors' names begin."""
    from ray.rllib.core.rl_module.rl_module import RLModule

    if isinstance(model, RLModule):
        return {"": model}
    return {f"{name}.": module for name, module in model._modules.items()}


def _is_for_training(module: Any, name: str) -> bool:
    """Return whether a tensor belongs to one of the module's non-inference attributes."""
    attributes: list[str] = getattr(module, "get_non_inference_attributes", list)()
    return f"{name}.".startswith(tuple(f"{item}." for item in attributes))


def _has_own_state(module: Any) -> bool:
    methods = (type(module).get_state, type(module).set_state)
    return not all(method.__module__.startswith("ray.rllib.") for method in methods)


def _map_leaves(change: Callable[[str, Any], Any], nest: Any, prefix: str = "") -> Any:
    if isinstance(nest, Mapping):
        return {key: _map_leaves(change, item, f"{prefix}{key}.") for key, item in nest.items()}
    if isinstance(nest, (list, tuple)):
        items = [_map_leaves(change, item, f"{prefix}{at}.") for at, item in enumerate(nest)]
        return items if isinstance(nest, list) else tuple(items)
    return change(prefix[:-1], nest)


def _restore(module: Any, tensors: dict[str, Any]) -> None:
    """Load a module's tensors. Its own `set_state` gets them in the form and types that its `get_state` gives."""

    def stored(name: str, fresh: Any) -> Any:
        if name not in tensors or isinstance(fresh, torch.Tensor):
            return tensors.get(name)
        array = tensors[name].numpy()
        if array.ndim or isinstance(fresh, np.ndarray):
            return array
        return array[()] if isinstance(fresh, np.generic) else array.item()

    if _has_own_state(module):
        module.set_state(_map_leaves(stored, module.get_state()))
    else:
        module.load_state_dict(tensors)


def _synchronize(saved: Any, acting: Any) -> None:
    """Send the Learner's state to the EnvRunner's copy.

    RLlib's recurrent modules turn the flag off again, and get all of it, since the value needs their critic's state.
    """
    state = saved.get_state(inference_only=getattr(acting, "inference_only", True))
    lacking = [] if _has_own_state(acting) else [name for name in acting.state_dict() if name not in state]
    # Ray 2.38 to 2.40 leave the non-inference attributes in the acting copy.
    kept = {
        name: item
        for name, item in saved.state_dict().items()
        if name in lacking and _is_for_training(acting, name)
    }
    if len(kept) < len(lacking):
        raise weights_mismatch([f"the checkpoint lacks {name!r}" for name in lacking if name not in kept])
    acting.set_state({**state, **kept})
    # With the same parameters, the exporter computes once what the action and the value share.
    parameters = dict(acting.named_parameters())
    for prefix, layer in saved.named_modules():
        for name, own in list(layer.named_parameters(recurse=False)):
            other = parameters.get(f"{prefix}.{name}".lstrip("."))
            if other is not None and torch.equal(own, other):
                setattr(layer, name, other)
