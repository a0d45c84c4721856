"""One RLModule's folder, and the folder of a MultiRLModule."""

from contextlib import suppress
from pathlib import Path

from rlexport.exporter.reading.checkpoint import StoredPolicy
from rlexport.exporter.reading.configs import fields_of
from rlexport.exporter.reading.connectors import CONSTRUCTOR_FILE, read_constructor
from rlexport.exporter.reading.faults import COPY_AGAIN, blaming, noting, quoted
from rlexport.exporter.reading.files import load, load_json, state_file, subfolders
from rlexport.exporter.reading.records import class_name
from rlexport.exporter.reading.specs import add_module_spec, noted_space, policy_id
from rlexport.exporter.reading.weights import policy_from_weights
from rlexport.formats.errors import Error, brief

EARLY_MARKER = "rl_module_metadata.json"  # What a module had before it had a constructor file.
# Where the modules' folders lie below an algorithm's checkpoint.
MODULE_PLACES = (
    ("learner_group", "learner", "rl_module"),
    ("learner", "learner", "rl_module"),
    ("learner", "module_state"),
)
_CONTAINERS = (
    "ray.rllib.core.rl_module.multi_rl_module.MultiRLModule",
    "ray.rllib.core.rl_module.marl_module.MultiAgentRLModule",
)


def modules_folder(path: Path) -> Path | None:
    """The folder of modules in a checkpoint of an algorithm, of its learner group or of a learner."""
    tails = [place[start:] for place in MODULE_PLACES for start in range(len(place))]
    return next((folder for tail in tails if subfolders(folder := path.joinpath(*tail))), None)


def is_module(folder: Path) -> bool:
    has_weights = state_file(folder, "module_state") is not None
    return (folder / EARLY_MARKER).is_file() or (has_weights and (folder / CONSTRUCTOR_FILE).is_file())


def read_members(folder: Path, only: str | None = None) -> dict[str, StoredPolicy]:
    """Read the modules of a MultiRLModule, or only the named one."""
    container, listed = _container(folder)
    saved = {
        item.name: item for item in subfolders(folder) if item.name in listed or is_module(item) or not listed
    }
    policies = {}
    for name in [only] if only else sorted({*saved, *listed}):
        if name in saved:
            policies[name] = read_module(saved[name])
        else:
            message = (
                f"{quoted(folder)} lists the module {brief(name)}, whose folder is missing. {COPY_AGAIN}"
            )
            policies[name] = StoredPolicy(None, problems=[Error("corrupt", message)])
        if container not in (None, *_CONTAINERS):
            message = (
                f"The modules run inside {brief(container, 160)}, whose code may change what goes into them "
                "and what comes out. Only RLlib's own MultiRLModule is supported."
            )
            policies[name].problems.append(Error("unsupported", message))
    return policies


def listed_modules(folder: Path) -> set[str]:
    return _container(folder)[1]


def _container(folder: Path) -> tuple[str | None, set[str]]:
    """The MultiRLModule's class and its modules' ids, as far as its own files tell."""
    cls, listed = None, set()
    with suppress(Error), blaming(folder):
        if (folder / EARLY_MARKER).is_file():
            spec = load_json(folder / EARLY_MARKER)["module_spec_dict"]
            cls, members = spec["marl_module_class"], spec["module_specs"]
        else:
            cls, args, kwargs = read_constructor(folder)
            members = kwargs.get("rl_module_specs") or fields_of(args[0])["modules"]
        listed = set(map(policy_id, members))
    return class_name(cls), listed


def read_module(folder: Path) -> StoredPolicy:
    policy = StoredPolicy(None)
    with noting(policy.problems, folder):
        policy = policy_from_weights(load(_weights_file(folder)))
    with noting(policy.problems, folder):
        if (folder / EARLY_MARKER).is_file():
            spec = load_json(folder / EARLY_MARKER)["module_spec_dict"]
            cls, fields = spec["module_class"], spec["module_config"]
        else:
            cls, args, fields = read_constructor(folder)
            if "observation_space" not in fields:  # Before Ray 2.38 an RLModuleConfig holds everything.
                fields = fields_of(args[0] if args else fields.get("config", fields))
        policy.class_name = policy.module_class = class_name(cls)
        add_module_spec(policy, fields)
        policy.model_observation_space = noted_space(policy, fields.get("observation_space"), "observation")
        policy.model_action_space = noted_space(policy, fields.get("action_space"), "action")
    return policy


def _weights_file(folder: Path) -> Path:
    early = folder / "module_state_dir"
    if (early / "module_state.index").is_file():
        raise Error(
            "unsupported",
            f"{quoted(early)} holds a TensorFlow RLModule in TensorFlow's own checkpoint format, which is "
            "not supported. Where the algorithm's checkpoint has a `policies` folder, convert that.",
        )
    place = early if early.is_dir() else folder
    return state_file(place, "module_state") or place / "module_state.pkl"
