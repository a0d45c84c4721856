"""What rlexport asks of the tracer, and what it gets back. Spaces are in the spec's JSON form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from .nests import Flat, Orders, Path

# What the old stack's sampler gives a ModelV2 that reads it, and no artifact has, with each one's type.
# They are traced as inputs under SAMPLER, which shows whether an answer depends on one.
SAMPLER = "sampler"
SAMPLER_COLUMNS = {
    **dict.fromkeys(("t", "eps_id", "unroll_id", "agent_index"), "int64"),
    **dict.fromkeys(("rewards", "dones", "terminateds", "truncateds"), "float32"),
}


@dataclass
class Member:
    """What one RLModule is built from. A module that is no policy may have no spaces."""

    module_class: str
    catalog_class: str
    model_config: dict[str, Any]
    observation_space: dict[str, Any] | None
    action_space: dict[str, Any] | None


@dataclass
class TraceRequest:
    framework: str  # "torch", "tf" or "tf2".
    observation_space: dict[str, Any]  # The environment's.
    action_space: dict[str, Any]
    num_outputs: int
    config: dict[str, Any]  # See configs.py for what stands in for a class or a space.
    code: list[str]  # What --code names. A Keras model may need none.
    samples: Any = None  # A nest of arrays: batches of the model's inputs.
    dtypes: dict[Path, str] = field(default_factory=dict)  # Inputs that the model takes in another type.
    narrow_dtypes: dict[Path, str] = field(default_factory=dict)  # Likewise, where that changes an answer.
    guessed_orders: Orders = field(default_factory=dict)  # Of the samples' dicts.
    has_tf2onnx: bool = False  # Whether the worker may convert a TensorFlow graph itself.

    # For a Keras model.
    path: str = ""
    choices: dict[Path, tuple[int, int]] = field(default_factory=dict)  # Each Discrete's start and count.

    # For a policy of RLlib's.
    weights: Any = None
    spare: str = "$^"  # A pattern for the stored tensors that the model need not have.
    policy_id: str = ""
    family: str = ""
    recorded_classes: list[str] = field(default_factory=list)  # Of all the policies that are converted.
    has_one_model: bool = True  # Whether a class that the user names can only be meant for this policy.
    custom: dict[str, str | None] = field(default_factory=dict)  # Each custom class's name, by config key.
    module_class: str = ""
    catalog_class: str = ""
    model_space: dict[str, Any] = field(default_factory=dict)  # After the connectors.
    inference_only: list[str] = field(default_factory=list)  # The modules that act with that flag, by id.
    guesses_copy: bool = False  # Whether that is a guess.
    preprocessed: bool = False
    sees_previous_step: bool = True  # Whether a ModelV2's batch has the previous action and reward.
    always_has_lengths: bool = False  # Whether a ModelV2 without state gets `seq_lens`, and not None.
    wrapped: bool = False  # Whether RLlib's Atari wrappers took the preprocessor's place.

    # For a policy inside a MultiRLModule of the user's.
    container_class: str = ""
    container_config: dict[str, Any] = field(default_factory=dict)
    members: dict[str, Member] = field(default_factory=dict)
    policy_ids: list[str] = field(default_factory=list)  # The members that get a batch.


@dataclass
class ExportedGraph:
    """A traced graph, with the path of each of its inputs and outputs by the name that it has there."""

    inputs: dict[str, Path]
    outputs: dict[str, Path]
    onnx: bytes = b""
    graph_def: bytes = b""  # A frozen TensorFlow graph, which is still to be converted.
    has_no_branches: bool = False  # Whether the Python code was shown not to depend on the data.
    unfollowed_write: str | None = None  # The user's line with a write that this trace may have lost.


@dataclass
class RecordedStep:
    rows: list[int]  # Of the samples.
    outputs: Flat


@dataclass
class TraceResult:
    graph: ExportedGraph
    initial_state: Flat
    episodes: list[list[RecordedStep]]  # The live model's answers.
    depends_on_mode: bool  # Whether it answers otherwise in training mode.
    distribution: str | None  # For an RLModule, the built-in one by which it acts and explores.
    depends_on_copy: bool = False  # Whether a guess of `inference_only` changes an answer.
    depends_on_order: bool = False  # Whether a guess of a dict's order changes an answer.
    is_narrow: bool = False  # Whether it was traced with the request's `narrow_dtypes`.
    uses_unsent: bool = False  # Whether the action needs a layer that no EnvRunner is sent.
    tied_rows: list[int] = field(default_factory=list)  # The samples whose answer depends on topk's order.
    ray_version: str | None = None  # Where RLlib built the model.
    assumptions: list[tuple[str, str]] = field(default_factory=list)  # As `Code.assumptions`.
