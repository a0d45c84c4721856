"""What a PolicySpec, or the spec of an RLModule, says of one policy."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Any

from rlexport.exporter.frontends.rllib.checkpoint.configs import fields_of, plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.connectors import read_policy_connectors
from rlexport.exporter.frontends.rllib.checkpoint.files import collect_errors
from rlexport.exporter.frontends.rllib.checkpoint.spaces import before_preprocessing, is_space, read_space
from rlexport.exporter.frontends.rllib.checkpoint.stored import StoredPolicy
from rlexport.exporter.safe_load.limits import PastLimit
from rlexport.exporter.safe_load.stubs import Stub, class_name, kind_of
from rlexport.formats.spaces import Space

DEFAULT_ID = "default_policy"


@dataclass(frozen=True)
class PolicySpec:
    """A policy's spec, whose parts are still as they are stored."""

    policy_class: Any = None
    observation_space: Any = None
    action_space: Any = None
    config: Any = None


def read_policy_spec(stored: Any) -> PolicySpec:
    """Read a policy's spec.

    It has been a tuple, a named tuple, an object and a dict. JSON may have left only its repr.
    """
    if isinstance(stored, Stub):
        stored = stored.args or stored.attributes
    if isinstance(stored, dict):
        stored = [
            stored.get(name) for name in ("policy_class", "observation_space", "action_space", "config")
        ]
    return PolicySpec(*stored) if isinstance(stored, tuple | list) else PolicySpec()


def policy_id(stored: object) -> str:
    if not isinstance(stored, str | int):
        raise ValueError(f"a policy's id is stored as {kind_of(stored)}")
    return str(stored)


def noted_space(policy: StoredPolicy, stored: Any, role: str) -> Space | None:
    """Read a space. One that cannot be read becomes the policy's problem."""
    if is_space(stored):
        with collect_errors(policy.problems, f"The {role} space"):
            return read_space(stored)
    return None


def add_policy_spaces(policy: StoredPolicy, spec: PolicySpec) -> None:
    """Record the spaces from the spec of a built Policy, whose observation space is the one after preprocessing."""
    policy.model_observation_space = noted_space(policy, spec.observation_space, "observation")
    if policy.model_observation_space is not None:
        with collect_errors(policy.problems, "The observation space"):
            original = before_preprocessing(spec.observation_space)
            unchanged = original is spec.observation_space
            policy.observation_space = policy.model_observation_space if unchanged else read_space(original)
    policy.action_space = policy.model_action_space = noted_space(policy, spec.action_space, "action")


def add_policy_connectors(policy: StoredPolicy, state: Any) -> None:
    if isinstance(state, dict) and "connector_configs" in state:
        with collect_errors(policy.problems, "The list of connectors"):
            sides = fields_of(state["connector_configs"])
            policy.observation_connectors = read_policy_connectors(sides.get("agent"))
            policy.action_connectors = read_policy_connectors(sides.get("action"))


def add_module_spec(policy: StoredPolicy, fields: dict[Any, Any]) -> None:
    """Take what a module's spec, its RLModuleConfig or its keyword arguments say, spaces aside."""
    policy.model_config = model_config_of(fields)
    policy.catalog_class = class_name(fields.get("catalog_class", fields.get("catalog_class_path"))) or None


def model_config_of(fields: dict[Any, Any]) -> dict[str, Any]:
    return plain_dict(fields.get("model_config", fields.get("model_config_dict")))


MAX_POLICIES = 10_000


def check_policy_count(policies: Sized) -> None:
    if len(policies) > MAX_POLICIES:
        raise PastLimit(f"it has more than {MAX_POLICIES:,} policies")
