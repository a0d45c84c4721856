"""Today's names for the modules and NumPy aliases that older code uses."""

from __future__ import annotations

import ast
import builtins
import re
from typing import Any, Callable

import numpy as np

NUMPY_HOOK = "__numpy_attribute__"
# The start of a module's name, and what it became. A name may have moved more than once.
_MOVES = (
    ("gym", "gymnasium"),
    ("ray.rllib.agents", "ray.rllib.algorithms"),
    ("ray.rllib.utils.torch_ops", "ray.rllib.utils.torch_utils"),
    ("ray.rllib.utils.tf_ops", "ray.rllib.utils.tf_utils"),
    ("ray.rllib.utils.space_utils", "ray.rllib.utils.spaces.space_utils"),
    ("ray.rllib.models.tf.fcnet_v2", "ray.rllib.models.tf.fcnet"),
    ("ray.rllib.models.tf.visionnet_v2", "ray.rllib.models.tf.visionnet"),
    ("ray.rllib.models.tf.recurrent_tf_modelv2", "ray.rllib.models.tf.recurrent_net"),
    ("ray.rllib.models.torch.recurrent_torch_model", "ray.rllib.models.torch.recurrent_net"),
    ("ray.rllib.models.torch.torch_distributions", "ray.rllib.core.distribution.torch.torch_distribution"),
    ("ray.rllib.models.distributions", "ray.rllib.core.distribution.distribution"),
    ("ray.rllib.examples.models", "ray.rllib.examples._old_api_stack.models"),
    ("ray.rllib.examples.env", "ray.rllib.examples.envs.classes"),
    ("ray.rllib.examples.rl_module", "ray.rllib.examples.rl_modules.classes"),
    ("ray.rllib.core.rl_module.marl_module", "ray.rllib.core.rl_module.multi_rl_module"),
)
_MEMBERS = {
    "RecurrentTFModelV2": "RecurrentNetwork",
    "RecurrentTorchModel": "RecurrentNetwork",
    "SingleAgentRLModuleSpec": "RLModuleSpec",
    "MultiAgentRLModule": "MultiRLModule",
    "MultiAgentRLModuleSpec": "MultiRLModuleSpec",
}
_NUMPY_BUILTINS = ("bool", "int", "float", "complex", "object", "str")
_NUMPY = {
    **{name: name for name in _NUMPY_BUILTINS},
    "product": "prod",
    "cumproduct": "cumprod",
    "alltrue": "all",
    "sometrue": "any",
    "round_": "round",
    "row_stack": "vstack",
    "trapz": "trapezoid",
    "float_": "float64",
    "bool8": "bool_",
    "Inf": "inf",
    "Infinity": "inf",
    "infty": "inf",
    "PINF": "inf",
    "NaN": "nan",
    "NAN": "nan",
}

Note = Callable[[str, str], None]  # Is told each old name and the new one.


def moved(name: str) -> str | None:
    """Return a module's name of today, or None if it has not moved."""
    for old, new in _MOVES:
        if f"{name}.".startswith(f"{old}."):
            return new + name[len(old) :]
    return None


def import_moved(name: str, members: Any, note: Note) -> Any:
    """Do what `__import__` does, with today's name for each one that does not import."""
    today = moved(name)
    try:
        module: Any = builtins.__import__(name, {}, {}, members)
    except Exception as error:  # RLlib keeps some old modules only to raise a ValueError.
        if not today:
            raise
        try:
            module = builtins.__import__(today, {}, {}, members or ["__name__"])
        except ImportError:
            raise error from None
        note(name, today)
        if not members:
            return _top_package(name, today, module)
    for member in members or ():
        if member == "*" or not name.startswith("ray.") or hasattr(module, member):
            continue
        submodule = moved(f"{name}.{member}")
        if hasattr(module, _MEMBERS.get(member, member)):
            note(member, _MEMBERS[member])
            module = _Overlay(module, member, getattr(module, _MEMBERS[member]))
        elif submodule and not today:
            module = _Overlay(module, member, import_moved(f"{name}.{member}", ["__name__"], note))
    return module


def _top_package(old: str, today: str, module: Any) -> Any:
    """Return what `import a.b.c` binds, such that the old path leads from it to the module."""
    if not old.startswith("ray."):
        return builtins.__import__(today)
    while "." in old:
        old, _, member = old.rpartition(".")
        parent = import_moved(old, ["__name__"], lambda *_: None)
        module = _Overlay(parent, member, module)
    return module


class _Overlay:
    """A module with one more member. The module itself stays as it is, for everyone else."""

    def __init__(self, module: Any, name: str, member: Any) -> None:
        self._module = module
        setattr(self, name, member)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def numpy_attribute(owner: Any, name: str, note: Note) -> Any:
    """Return `np.float` or the like. Only where this NumPy has dropped it does the replacement stand in."""
    if owner is not np or hasattr(np, name):
        return getattr(owner, name)
    if name in _NUMPY_BUILTINS:
        note(f"numpy.{name}", name)
        return getattr(builtins, name)
    note(f"numpy.{name}", f"numpy.{_NUMPY[name]}")
    return getattr(np, _NUMPY[name])


class NumpyAliases(ast.NodeTransformer):
    """Sends each read of a dropped alias through NUMPY_HOOK, so that NumPy itself need not be changed."""

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = node.value
        is_numpy = isinstance(owner, ast.Name) and re.fullmatch(r"_?o?np|numpy", owner.id)
        if not (is_numpy and node.attr in _NUMPY and isinstance(node.ctx, ast.Load)):
            return self.generic_visit(node)
        call = ast.parse(f"{NUMPY_HOOK}({is_numpy[0]}, {node.attr!r})", mode="eval").body
        for part in ast.walk(call):
            ast.copy_location(part, node)
        return call
