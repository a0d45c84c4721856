"""A torch RLModule or catalog, built from a spec and called as an EnvRunner would."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from ..errors import Refusal
from ..project import Code
from . import nests
from .messages import Member, TraceRequest
from .module_specs import module_spec
from .traceable import TraceableModel, as_array

if TYPE_CHECKING:
    from .module_copies import Copies

_LOG_STD_LIMIT = "log_std_clip_param_const"
_SAMPLED_STEPS = (1, 10**9)  # An EnvRunner gives its count when it explores, and a module may anneal by it.
_RLLIBS = ("ray.rllib.core.", "ray.rllib.models.")
_DISTRIBUTIONS = {
    **dict.fromkeys(("TorchCategorical", "TorchMultiCategorical", "TorchDiagGaussian"), "gaussian"),
    "TorchSquashedGaussian": "squashed-gaussian",
}


def build(request: TraceRequest, code: Code) -> TraceableModel:
    import torch

    copies = _copies(request, code)
    model, critic = copies.acting, copies.saved
    initial_state = model.get_initial_state()
    is_first = True
    # Up to Ray 2.40, DQN's modules have it under the second name.
    q_values = getattr(model, "compute_q_values", None) or (
        request.family == "dqn" and getattr(model, "_qf", None)
    )

    def batch(inputs: dict[str, Any]) -> dict[str, Any]:
        inputs = nests.apply(lambda item: item, inputs)  # Modules take their batch apart.
        if not nests.flatten(initial_state):
            return {"obs": inputs["obs"]}
        state = nests.flatten(inputs["state"])
        for path, first in nests.flatten(initial_state).items():
            dtype = torch.as_tensor(first).dtype
            # A graph's state has these as int64.
            if dtype in (torch.bool, torch.uint8, torch.int8, torch.int16):
                state[path] = state[path].to(dtype)
        return {
            "obs": nests.apply(lambda item: item.unsqueeze(1), inputs["obs"]),
            "state_in": nests.fill(inputs["state"], state),
        }

    def step(inputs: dict[str, Any]) -> dict[str, Any]:
        nonlocal is_first
        found = model.forward_inference(batch(inputs))
        if "actions_for_env" in found or not ("actions" in found or "action_dist_inputs" in found):
            raise Refusal(
                "unsupported",
                f"{type(model).__name__}.forward_inference returns {sorted(found)}. It must return "
                "action_dist_inputs or actions, and actions_for_env is not supported.",
            )
        if is_first:
            traceable.uses_unsent = _depends_on(
                copies.unsent(), lambda: model.forward_inference(batch(inputs))
            )
            traceable.distribution, is_first = _distribution(model, found, lambda: batch(inputs)), False
        dist_inputs, action = found.get("action_dist_inputs"), found.get("actions")
        if action is None and not traceable.distribution:
            action = (
                model.get_inference_action_dist_cls().from_logits(dist_inputs).to_deterministic().sample()
            )
        if dist_inputs is None and q_values:
            dist_inputs = q_values(batch(inputs))["qf_preds"]
        elif dist_inputs is None:
            dist_inputs = torch.cat(
                [item.reshape(item.shape[0], -1).float() for item in nests.flatten(action).values()], 1
            )
        return {"dist_inputs": dist_inputs, "action": action, "state": found.get("state_out")}

    def value(inputs: dict[str, Any]) -> Any:
        if hasattr(critic, "compute_values"):
            return critic.compute_values(batch(inputs))
        return critic.forward_exploration(batch(inputs))["vf_preds"]

    def restore(tensors: dict[str, Any]) -> None:
        copies.restore(tensors)
        traceable.initial_state = model.get_initial_state()  # It may be learned.

    # What a container gives its modules' critics, only its Learner knows.
    has_value = request.family == "actor-critic" and not request.container_class
    traceable = TraceableModel(copies.layers, step, value if has_value else None, initial_state)
    traceable.tensors, traceable.restore = copies.tensors, restore
    return traceable


def _copies(request: TraceRequest, code: Code) -> Copies:
    """Build the copy that acts, and the one that was saved, whose tensors' names differ least from the stored ones.

    A mismatch then names the real gap.
    """
    from .module_copies import Copies, has_acting_copy, saved_tensors

    stored, everyone = set(request.weights), {request.policy_id, *request.members}
    builds = [_construct(request, code, ())]
    own, light = set(saved_tensors(builds[0])), None
    if own - stored:  # An EnvRunner's copy may have been saved.
        light = _construct(request, code, everyone)
        builds.append(light)
    if stored - own and hasattr(builds[0], "make_target_networks"):  # Or a Learner's.
        builds.append(_construct(request, code, ()))
        builds[-1].make_target_networks()
    saved = min(builds, key=lambda model: len(stored ^ set(saved_tensors(model))))
    if saved is light or not (request.inference_only and has_acting_copy()):
        return Copies(saved, saved)
    return Copies(saved, _construct(request, code, request.inference_only))


def _construct(request: TraceRequest, code: Code, inference_only: Collection[str]) -> Any:
    """Build the policy's module or container. `inference_only` has the ids of the modules that get that flag."""
    if request.container_class:
        from .container import build_container

        model = build_container(request, code, inference_only)
    else:
        member = Member(
            request.module_class,
            request.catalog_class,
            request.config["model"],
            request.model_space,
            request.action_space,
        )
        model = module_spec(
            member, code, request.policy_id in inference_only, is_only=request.has_one_model
        ).build()
    if not any(name.endswith(_LOG_STD_LIMIT) for name in request.weights):
        _remove_log_std_limits(model)
    return model


def _remove_log_std_limits(model: Any) -> None:
    """Make RLlib's heads as they were before Ray 2.38, which brought both the clipping and its stored limit."""
    for part in model.modules():
        if hasattr(part, _LOG_STD_LIMIT):
            delattr(part, _LOG_STD_LIMIT)
            part.clip_log_std = False


def _depends_on(parameters: list[Any], forward: Callable[[], dict[str, Any]]) -> bool:
    """Return whether the action changes with these parameters."""
    import torch

    def answer() -> list[Any]:
        found = forward()
        kept = [found[key] for key in ("actions", "action_dist_inputs") if key in found]
        return [as_array(item) for item in nests.flatten(kept).values()]

    if not parameters:
        return False
    before, trained = answer(), [item.data for item in parameters]
    noise = torch.Generator().manual_seed(0)
    try:
        for item in parameters:
            item.data = item.data + torch.randn(item.shape, generator=noise).to(item.dtype)
        return not all(np.allclose(*pair, equal_nan=True) for pair in zip(before, answer()))
    finally:
        for item, data in zip(parameters, trained):
            item.data = data


def _distribution(model: Any, found: dict[str, Any], batch: Callable[[], dict[str, Any]]) -> str | None:
    """Return the built-in distribution by which the module both acts and explores, if there is one."""
    if "actions" in found:
        return None
    logits = found["action_dist_inputs"]
    for steps in _SAMPLED_STEPS:
        try:
            explored = model.forward_exploration(batch(), t=steps)
        except TypeError:  # Early EnvRunners give no `t`, so their modules need not take it.
            explored = model.forward_exploration(batch())
        if "actions" in explored or "action_dist_inputs" not in explored:
            return None
        if not np.allclose(explored["action_dist_inputs"].detach(), logits.detach(), equal_nan=True):
            return None
    kinds: set[str | None] = set()
    for maker in (model.get_inference_action_dist_cls, model.get_exploration_action_dist_cls):
        kinds |= _kinds(maker().from_logits(logits)) if _is_rllibs(maker()) else {None}
    return kinds.pop() if len(kinds) == 1 else None


def _is_rllibs(kind: Any) -> bool:
    """Return whether only RLlib's code makes a distribution. A user's `from_logits` may return one of RLlib's."""
    bases = [base for base in getattr(kind, "__mro__", ()) if hasattr(base, "from_logits")]
    # A partial class keeps its arguments, a MultiDistribution's members among them, to itself.
    fixed = kind._merge_kwargs() if hasattr(kind, "_merge_kwargs") else {}
    members = nests.flatten(fixed.get("child_distribution_cls_struct")).values()
    is_own = all(part.__module__.startswith(_RLLIBS) for part in [kind.from_logits, *bases])
    return is_own and all(map(_is_rllibs, members))


def _kinds(distribution: Any) -> set[str | None]:
    own = type(distribution)
    if own.__name__ == "TorchMultiDistribution":
        return {kind for child in distribution._flat_child_distributions for kind in _kinds(child)}
    return {_DISTRIBUTIONS.get(own.__name__)}
