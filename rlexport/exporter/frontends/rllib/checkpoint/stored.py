"""What reading yields: the facts that a checkpoint's files record, and no guesses."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rlexport.errors import Error
from rlexport.formats.spaces import Array, Space

Layout = Literal["single-file", "policy", "rlmodule", "weights"]
# By name, a positional list (eager TensorFlow), or one flat vector (early releases, ES and ARS).
Weights: TypeAlias = dict[str, Array] | list[Array] | Array


@dataclass(frozen=True)
class Filter:
    """A MeanStdFilter's statistics. Over a nested space: a list entry for each leaf, by sorted key."""

    count: int
    means: list[Array]
    sums_of_squares: list[Array]
    demean: bool
    destd: bool
    clip: float | None


@dataclass(frozen=True)
class Connector:
    """One stored connector. Those of a nested pipeline stand in its place, in order."""

    name: str  # The qualified class name, or on the Policy stack the registered one.
    arguments: dict[str, Any] = field(default_factory=dict)  # Keyword arguments or stored parameters.
    positional: tuple[Any, ...] = ()
    filters: dict[str | None, Filter] = field(default_factory=dict)  # By agent id; None for the only agent.
    state: dict[str, Any] = field(default_factory=dict)  # What a custom connector's `get_state` gave.
    may_be_leftover: bool = False  # The files don't tell whether an earlier save left its folder.


def maps_agents(connectors: list[Connector]) -> bool:
    """Return whether these are the env-to-module connectors of a multi-agent run."""
    return any(item.name.endswith(".AgentToModuleMapping") for item in connectors)


@dataclass(frozen=True)
class Container:
    """A MultiRLModule of the user's, whose code stands between the connectors and its modules."""

    class_name: str
    model_config: dict[str, Any] | None
    modules: dict[str, "StoredPolicy"]  # All of them, a shared encoder too.


@dataclass
class StoredPolicy:
    """One policy or RLModule. None always means that the files don't record it."""

    weights: Weights | None
    # RLlib config as it applies to this policy, under the keys of AlgorithmConfig.to_dict().
    config: dict[str, Any] = field(default_factory=dict)
    # "overrides": only what the user set (params.*), so an absent key had its default.
    config_kind: Literal["merged", "overrides"] | None = None
    # The file that the config came from, where that is not the checkpoint's own state.
    config_source: Literal[".tune_metadata", "result.json", "params.pkl", "params.json"] | None = None
    # False where that file lies beside the checkpoint, and nothing shows that they are of one run.
    config_is_own: bool = True
    state_keys: frozenset[str] = frozenset()  # Of what wraps the weights, such as "_state" or "weights".
    # The algorithm's own, where the files have it. The sampler reads that, whatever a policy overrides.
    sampler_config: dict[str, Any] = field(default_factory=dict)
    # By dotted key: a model option's other value, where the policy's files and the algorithm's disagree.
    disputed: dict[str, Any] = field(default_factory=dict)
    class_name: str | None = None  # The policy's or module's class, qualified where that is known.

    # As the environment has them. On the Policy stack: `original_space` where there is one.
    observation_space: Space | None = None
    action_space: Space | None = None
    # What the network takes, after preprocessors or connectors.
    model_observation_space: Space | None = None
    model_action_space: Space | None = None

    filter: Filter | None = None  # The rollout worker's or ES's, outside any connector.
    observation_connectors: list[Connector] | None = None
    action_connectors: list[Connector] | None = None
    # False before Ray 2.39, whose files have no arguments, and tell the order of only RLlib's own connectors.
    connectors_in_order: bool = True

    # RLModules only, those inside a Policy too, from the module's own constructor arguments or its spec.
    module_class: str | None = None
    model_config: dict[str, Any] | None = None
    catalog_class: str | None = None
    container: Container | None = None  # None for RLlib's own, which only hands each module its batch.
    # Whether the weights and `model_config` are those of a ModelV2 inside a module.
    is_migrated: bool = False

    # What could not be read, such as a space or a filter of an unknown kind. Only this policy is refused.
    problems: list[Error] = field(default_factory=list)

    @property
    def has_no_network(self) -> bool:
        """Whether RLlib saved no weights for it, as for a random or scripted opponent."""
        return self.weights is None and any(problem.code == "no-weights" for problem in self.problems)

    @property
    def has_vector_env(self) -> bool:
        """Whether the files show a single-agent EnvRunner, which steps through Gymnasium's vector env."""
        connectors = self.observation_connectors or []
        return any(item.name.endswith(".BatchIndividualItems") for item in connectors) and not maps_agents(
            connectors
        )


@dataclass
class Checkpoint:
    path: Path  # The checkpoint's own file or folder, which may lie below the path that the user gave.
    layout: Layout
    policies: dict[str, StoredPolicy]
    ray_version: str | None = None
    # Names that may tell the algorithm, best first: its class, that class's bases, Tune's trainable name.
    algorithm_names: list[str] = field(default_factory=list)
    env: str | None = None  # The id or class name in the config.
    iteration: int | None = None
    unread_policies: list[str] = field(default_factory=list)  # The others, where the path named one module.
    # Multi-agent RLModule checkpoints: the environment's (observation, action) spaces by agent id.
    agent_spaces: dict[str, tuple[Space, Space]] = field(default_factory=dict)
    agent_ids: dict[str, Any] = field(
        default_factory=dict
    )  # Those that are no text, as stored, by their text.
    # The keys of the outer pickle, of the worker's state and of the training counters. They date a file
    # that records no release, and hint at its algorithm.
    state_keys: frozenset[str] = frozenset()
    ignored: Counter[str] = field(default_factory=Counter)  # Such as {"actor handle": 1}.
    leftovers: list[Path] = field(default_factory=list)  # What earlier saves left in the folder.
    notes: list[str] = field(default_factory=list)  # For the user, on files that were passed over.
