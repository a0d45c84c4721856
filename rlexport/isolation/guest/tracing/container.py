"""One policy of a custom MultiRLModule, such as one behind a shared encoder, made to look like an RLModule."""

from __future__ import annotations

import copy
import importlib
import inspect
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from ..configs import revive
from ..errors import Refusal
from ..project import Code
from . import nests
from .messages import TraceRequest
from .module_copies import saved_tensors
from .module_specs import module_spec
from .traceable import as_array


def build_container(request: TraceRequest, code: Code, inference_only: Collection[str]) -> ContainedPolicy:
    try:
        spec_class = importlib.import_module("ray.rllib.core.rl_module.multi_rl_module").MultiRLModuleSpec
    except ImportError:
        spec_class = importlib.import_module("ray.rllib.core.rl_module.marl_module").MultiAgentRLModuleSpec
    accepted = inspect.signature(spec_class).parameters
    class_key = "multi_rl_module_class" if "multi_rl_module_class" in accepted else "marl_module_class"
    specs_key = "rl_module_specs" if "rl_module_specs" in accepted else "module_specs"
    options: dict[str, Any] = {
        class_key: code.find_class("RLModule", request.container_class),
        specs_key: {
            name: module_spec(item, code, name in inference_only, None)
            for name, item in request.members.items()
        },
    }
    if request.container_config:
        options["model_config"] = revive(request.container_config, code)
    return ContainedPolicy(spec_class(**options).build(), request)


class ContainedPolicy(torch.nn.Module):  # type: ignore[misc]
    """Holds every module's weights, and passes one policy's batch through the container."""

    def __init__(self, container: Any, request: TraceRequest) -> None:
        super().__init__()
        members = {name: container[name] for name in request.members}
        # Not as attributes, which torch would list among the modules a second time.
        self.__dict__.update(_container=container, _members=members, _own=members[request.policy_id])
        self._modules.update(
            (name, item) for name, item in members.items() if isinstance(item, torch.nn.Module)
        )
        self._request, self._is_checked = request, False
        self.get_initial_state = self._own.get_initial_state
        self.get_inference_action_dist_cls = self._own.get_inference_action_dist_cls
        self.get_exploration_action_dist_cls = self._own.get_exploration_action_dist_cls

    def forward_inference(self, batch: dict[str, Any]) -> Any:
        if not self._is_checked:
            self._require_independence(batch)
            self._is_checked = True
        return self._own_output(self._container.forward_inference({self._request.policy_id: batch}))

    def forward_exploration(self, batch: dict[str, Any], **options: Any) -> Any:
        return self._own_output(
            self._container.forward_exploration({self._request.policy_id: batch}, **options)
        )

    def make_target_networks(self) -> None:
        """Add them to each module that saved more tensors than it has."""
        for name, module in self._modules.items():
            saved = sum(key.startswith(f"{name}.") for key in self._request.weights)
            if hasattr(module, "make_target_networks") and saved > len(saved_tensors(module)):
                module.make_target_networks()

    def _own_output(self, outputs: Any) -> Any:
        found = outputs.get(self._request.policy_id, {})
        if not {"actions", "action_dist_inputs", "actions_for_env"} & set(found):
            raise Refusal(
                "unsupported",
                f"{type(self._container).__name__} gives no action for {self._request.policy_id!r}. If that "
                "module is no policy, name the others with --policy.",
            )
        return found

    def _require_independence(self, batch: dict[str, Any]) -> None:
        """Refuse a policy that answers otherwise, or only, when the other policies' batches come with its own."""
        own = self._request.policy_id
        others = [name for name in self._request.policy_ids if name != own]
        drawn = {name: self._batch_like(batch, name) for name in others}
        for given in (batch, _varied(batch)) if others else ():
            first, last = {own: given, **drawn}, {**drawn, own: given}
            try:
                alone = self._answer({own: given})
            except Refusal:
                raise
            except Exception:
                if given is not batch:  # A model may reject what its environment never gives.
                    continue
                self._answer(first)
                alone = None
            for batches in (first, last, {own: given}):
                if alone is None or not _agree(alone, self._answer(batches)):
                    raise Refusal(
                        "unsupported",
                        f"In {type(self._container).__name__}, the answer of {own!r} depends on the other "
                        "policies' observations. An artifact's policy sees only its own.",
                    )

    def _answer(self, batches: dict[str, Any]) -> nests.Flat:
        with torch.random.fork_rng([]):  # Random numbers are refused elsewhere, under their own name.
            torch.manual_seed(0)
            found = self._own_output(self._container.forward_inference(nests.apply(torch.clone, batches)))
        kept = {key: found[key] for key in ("actions", "action_dist_inputs", "state_out") if key in found}
        return {path: as_array(item) for path, item in nests.flatten(kept).items()}

    def _batch_like(self, batch: dict[str, Any], name: str) -> dict[str, Any]:
        """Return a batch for another policy, with as many rows, since a container may join them side by side."""
        rows = len(next(iter(nests.flatten(batch["obs"]).values())))
        module = self._members[name]
        space = copy.deepcopy(
            (module if hasattr(module, "observation_space") else module.config).observation_space
        )
        space.seed(0)
        state = module.get_initial_state()
        is_recurrent = bool(nests.flatten(state))

        def repeated(item: Any) -> Any:
            return torch.from_numpy(np.stack([as_array(item)] * rows))

        observation = nests.apply(repeated, space.sample())
        if not is_recurrent:
            return {"obs": observation}
        return {
            "obs": nests.apply(lambda item: item.unsqueeze(1), observation),
            "state_in": nests.apply(repeated, state),
        }


def _varied(batch: dict[str, Any]) -> dict[str, Any]:
    """Return a batch with other numbers, since zeros would hide a product with another policy's."""
    return {
        **batch,
        "obs": nests.apply(
            lambda item: 0.5 * item + 0.25 if item.is_floating_point() else item, batch["obs"]
        ),
    }


def _agree(ours: nests.Flat, theirs: nests.Flat) -> bool:
    return ours.keys() == theirs.keys() and all(
        ours[path].shape == theirs[path].shape
        and np.allclose(ours[path], theirs[path], 1e-4, 1e-5, equal_nan=True)
        for path in ours
    )
