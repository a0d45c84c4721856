"""spec.json: its fields, and how it is written and checked."""

import hashlib
import json
from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any, Final, Literal

import msgspec
from msgspec import UNSET, UnsetType

from rlexport.errors import Error, brief, listing
from rlexport.formats.spaces import KeyPath, Space

FORMAT = "rlexport"
FORMAT_VERSION: Final = 2
SPEC_FILE = "spec.json"
WEIGHTS_FILE = "weights.safetensors"
PROBES_FILE = "probes.safetensors"
TRAINING_FILE = "training.safetensors"
SMALLEST_NOISE = 2.0**-25  # The explore graph keeps its noise this far from 0, and twice as far from 1.

GraphName = Literal["act", "explore", "value"]
Scaling = Literal["none", "clip", "unsquash", "clip-then-unsquash", "unsquash-then-clip"]
Sha256 = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
_DESCRIPTIVE = ("layers", "constants", "assumptions", "deviations")
_FOLDER = "[a-z0-9_][a-z0-9_-]*"


class _Part(msgspec.Struct, frozen=True):
    """A field that version 1 lacks comes last and defaults to UNSET, so that old specs and pickles stay whole."""


class Tensor(_Part, frozen=True, omit_defaults=True):
    """A graph's input or output. `shape` leaves out the batch axis; `keys` leads to a nested space's leaf."""

    name: str
    dtype: Literal["float32", "float64", "int64", "uint8"]
    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]
    keys: KeyPath = ()


class Graph(_Part, frozen=True):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]


class Layer(_Part, frozen=True):
    """A layer, for people and for warm starts. Its tensors' names begin with its own."""

    name: str
    kind: str
    shape: tuple[int, ...]
    activation: str | None = None
    inputs: tuple[str, ...] | UnsetType = UNSET  # The names of the layers that feed it.


class Assumption(_Part, frozen=True):
    """Something that the checkpoint does not record. `settle` is the option that confirms or changes it."""

    message: str
    settle: str


class Wrapper(_Part, frozen=True):
    """A wrapper that RLlib put around the environment, and that the policy therefore expects."""

    name: str
    arguments: dict[str, int] = {}


class Folding(_Part, frozen=True):
    """The environment's wrappers that lie inside the graphs. The policy's own spaces are those outside them."""

    wrappers: tuple[str, ...]  # Outermost first.
    after: str | None  # The wrapper that the caller still applies, with those inside it.
    observation_space: Space
    action_space: Space  # What `distribution`, `action_scaling` and `dist_inputs` refer to.


class PolicySpec(_Part, frozen=True):
    folder: Annotated[str, msgspec.Meta(pattern=f"^{_FOLDER}$")]
    observation_space: Space
    action_space: Space
    distribution: str
    action_scaling: Scaling
    graphs: dict[GraphName, Graph]
    layers: tuple[Layer, ...] = ()
    agents: tuple[str, ...] = ()
    env_wrappers: tuple[Wrapper, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    deviations: tuple[str, ...] = ()
    # Settings that lie inside the graphs, for warm starts: filter_clip, log_std_clip, dueling_centres_actions.
    constants: dict[str, float] | UnsetType = UNSET
    folding: Folding | UnsetType = UNSET
    after: str | UnsetType = UNSET  # The connector or preprocessor whose output the observation is.
    # The user's connectors and preprocessors that are in the graphs.
    traced: tuple[str, ...] | UnsetType = UNSET
    # Whether a folded wrapper or a traced connector changes the action that the network chose.
    maps_actions: bool | UnsetType = UNSET
    action_memory: tuple[str, ...] | UnsetType = UNSET  # See `action_state`.

    def __post_init__(self) -> None:
        if "act" not in self.graphs:
            raise ValueError("a policy needs an act graph")

    @property
    def state(self) -> tuple[Tensor, ...]:
        return tuple(tensor for tensor in self.graphs["act"].inputs if tensor.name.startswith("state."))

    @property
    def action_state(self) -> tuple[str, ...]:
        """The names of the state that holds the latest actions, oldest first. Version 1 has one name for it."""
        if self.action_memory is not UNSET:
            return self.action_memory
        return tuple(item.name for item in self.state if item.name.startswith("state.previous_actions"))

    @property
    def uses_reward(self) -> bool:
        return any(tensor.name == "reward" for graph in self.graphs.values() for tensor in graph.inputs)

    @property
    def stateful(self) -> bool:
        return bool(self.state) or self.uses_reward


class Source(_Part, frozen=True):
    """Where the artifact came from. `checkpoint` is a bare name, never a path."""

    checkpoint: str
    layout: str
    algorithm: str
    framework: str
    ray_version: str | None = None
    env: str | None = None
    iteration: int | None = None
    ignored: dict[str, int] = {}
    notes: tuple[str, ...] | UnsetType = UNSET  # On the files, checkpoints and policies that were left out.
    policy_count: int | UnsetType = UNSET  # How many the checkpoint has, converted or not.
    # What `--best` or `watch` knew: the trial's bare name, the environment steps that it had trained for, and the
    # metric that decided with its value.
    trial: str | UnsetType = UNSET
    steps: int | UnsetType = UNSET
    metric: str | UnsetType = UNSET
    score: float | UnsetType = UNSET


class File(_Part, frozen=True):
    size: Annotated[int, msgspec.Meta(ge=0)]
    sha256: Sha256


class Spec(_Part, frozen=True):
    """The description of an rlexport artifact."""

    format: Literal["rlexport"]
    format_version: Literal[1, 2]
    id: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    written_by: str
    source: Source
    policies: Annotated[dict[str, PolicySpec], msgspec.Meta(min_length=1)]
    files: dict[Annotated[str, msgspec.Meta(pattern=rf"^({_FOLDER}/)?[a-z]+\.(onnx|safetensors)$")], File]
    checksum: str

    def policy_of(self, agent: str) -> str | None:
        """Return the policy that is paired with an agent, or else has its name.

        The pairing comes first, since an agent may have the name of a policy that does not play it.
        """
        paired = (name for name, policy in self.policies.items() if agent in policy.agents)
        return next(paired, agent if agent in self.policies else None)

    @property
    def shared_policy(self) -> str | None:
        """The policy that played every agent, if the checkpoint had only one."""
        (name, policy), *others = self.policies.items()
        count = self.source.policy_count
        return name if not others and (not policy.agents if count is UNSET else count == 1) else None

    def choose_policy(self, wanted: object) -> str:
        """Return the id of the wanted policy, of the wanted agent's, or of the only one."""
        if wanted is None and len(self.policies) == 1:
            return next(iter(self.policies))
        if wanted is None:
            raise Error(
                "bad-argument",
                f"There are several policies: set `policy` to one of {listing(self.policies)}.",
            )
        if isinstance(wanted, Mapping):
            raise Error(
                "bad-argument",
                "A policy for each agent goes with an observation for each agent, and in Python with multi_agent=True.",
            )
        if isinstance(wanted, Integral) and not isinstance(wanted, bool):
            wanted = str(wanted)
        if isinstance(wanted, str) and wanted in self.policies:
            return wanted
        for name, policy in self.policies.items():
            if wanted in policy.agents:
                return name
        agents = [agent for policy in self.policies.values() for agent in policy.agents]
        paired = f", which play the agents {listing(agents)}" if agents else ""
        raise Error(
            "not-found", f"There is no policy {brief(wanted)}, only {listing(self.policies)}{paired}."
        )


def network_id(files: Mapping[str, File]) -> str:
    """Hash the weights and graphs, which is the whole id in version 1.

    Probes are left out, since their last bits depend on the processor.
    """
    counted = sorted(name for name in files if name.endswith((".onnx", WEIGHTS_FILE)))
    lines = "".join(f"{files[name].sha256}  {name}\n" for name in counted)
    return hashlib.sha256(lines.encode()).hexdigest()[:16]


def artifact_id(files: Mapping[str, File], policies: Mapping[str, Any]) -> str:
    """Hash everything that can change an answer. `policies` is that field of spec.json, as JSON.

    Only what is listed as descriptive is left out, so a new field counts unless it is added there.
    """
    acting = {
        name: {key: value for key, value in policy.items() if key not in _DESCRIPTIVE}
        | {"agents": sorted(policy.get("agents", ()))}
        for name, policy in policies.items()
    }
    return _digest({"networks": network_id(files), "policies": acting})[:16]


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """Return the content of spec.json, with its checksum."""
    content: dict[str, Any] = json.loads(msgspec.json.encode(spec))
    return {**content, "checksum": _checksum(content)}


def encode_spec(spec: Spec) -> bytes:
    return json.dumps(spec_to_json(spec), indent=1, allow_nan=False).encode() + b"\n"


def decode_spec(data: bytes, where: str) -> Spec:
    try:
        content = json.loads(data)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise Error("corrupt", f'{where} is not an rlexport spec: it lacks "format": "{FORMAT}".')
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise Error(
                "newer-format",
                f"{where} has format version {version}, and this rlexport reads up to {FORMAT_VERSION}. "
                "Upgrade rlexport.",
            )
        spec = msgspec.convert(content, Spec)
        expected = network_id(spec.files) if version == 1 else artifact_id(spec.files, content["policies"])
        intact = spec.checksum == _checksum(content) and spec.id == expected
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Error(
            "corrupt", f"{where} is damaged ({brief(str(error), 200)}). Copy or convert it again."
        ) from error
    if not intact:
        raise Error("corrupt", f"{where} was changed after it was written. Copy or convert it again.")
    return spec


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Spec)}


def _checksum(content: Mapping[str, Any]) -> str:
    """Hash the content and not the bytes, so that Git's line ends or a formatter do no harm."""
    return _digest({key: value for key, value in content.items() if key != "checksum"})


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
