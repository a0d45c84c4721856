"""Finding the user's class that a checkpoint names."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

from ..errors import Refusal
from ..importing import defined_in
from .messages import TraceRequest


def descends_from(item: Any, *bases: str) -> bool:
    """Return whether a class has a base of one of these names, so that nothing need be imported to ask."""
    return inspect.isclass(item) and any(base.__name__ in bases for base in item.__mro__)


def find_class(request: TraceRequest, module: ModuleType, base: str, recorded: str | None) -> Any:
    """Return the user's subclass of `base` that the checkpoint calls `recorded`.

    Neither :Name nor being the only candidate counts where the policies have different classes.
    """
    named = getattr(module, request.name or "", None)
    if request.has_one_model and descends_from(named, base):
        return named
    known = _registered(base, recorded or "") or getattr(module, (recorded or "").rpartition(".")[2], None)
    if descends_from(known, base):
        return known
    every = [item for item in vars(module).values() if descends_from(item, base)]
    own = [item for item in every if item in defined_in(module)]
    candidates = own or [item for item in every if not item.__module__.startswith("ray.")]
    if len(candidates) == 1 and request.has_one_model and "." not in (recorded or ""):
        return candidates[0]
    wanted = f"the checkpoint's {recorded!r}" if recorded else "the policy's"
    if not candidates:
        raise Refusal("needs-code", f"{request.code[0]} has no {base} subclass, so none is {wanted}.")
    one_policy = "" if request.has_one_model else ", with --policy for one policy at a time"
    raise Refusal(
        "needs-code",
        f"{request.code[0]} has {', '.join(item.__name__ for item in candidates)}, and nothing says which is "
        f"{wanted}. Choose with --code {request.code[0]}:Name{one_policy}.",
    )


def _registered(base: str, name: str) -> Any:
    from ray.tune import registry

    category = {"ModelV2": registry.RLLIB_MODEL, "ActionDistribution": registry.RLLIB_ACTION_DIST}.get(base)
    known = category and registry._global_registry.contains(category, name)
    return registry._global_registry.get(category, name) if known else None
