"""One RLModule's folder, and the folder of a MultiRLModule."""

from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.rllib.checkpoint.configs import differences, fields_of, plain_dict
from rlexport.exporter.frontends.rllib.checkpoint.connectors import CONSTRUCTOR_FILE, read_constructor
from rlexport.exporter.frontends.rllib.checkpoint.files import (
    NAME_BACK,
    collect_errors,
    load,
    load_json,
    policy_folders,
    quoted,
    state_file,
    state_files,
    wrap_errors,
)
from rlexport.exporter.frontends.rllib.checkpoint.specs import (
    add_module_spec,
    model_config_of,
    noted_space,
    policy_id,
)
from rlexport.exporter.frontends.rllib.checkpoint.stored import Container, StoredPolicy
from rlexport.exporter.frontends.rllib.checkpoint.weights import policy_from_weights
from rlexport.exporter.safe_load.stubs import class_name

EARLY_MARKER = "rl_module_metadata.json"  # What a module had before it had a constructor file.
# Where the modules' folders lie below an algorithm's checkpoint.
MODULE_PLACES = (
    ("learner_group", "learner", "rl_module"),
    ("learner", "learner", "rl_module"),
    ("learner", "module_state"),
)
# An algorithm's config has none of these.
_MODULE_FIELDS = {"catalog_class", "catalog_class_path", "rl_module_specs", "modules"}
_CONTAINERS = (
    "ray.rllib.core.rl_module.multi_rl_module.MultiRLModule",
    "ray.rllib.core.rl_module.marl_module.MultiAgentRLModule",
)


def modules_folder(path: Path, places: Sequence[tuple[str, ...]] = MODULE_PLACES) -> Path | None:
    """Return the folder of modules in a checkpoint of an algorithm, of its learner group or of a learner."""
    tails = [place[start:] for place in places for start in range(len(place))]
    return next((folder for tail in tails if policy_folders(folder := path.joinpath(*tail))), None)


def is_module(folder: Path) -> bool:
    has_weights = bool(state_files(folder, "module_state"))
    return (folder / EARLY_MARKER).is_file() or (has_weights and (folder / CONSTRUCTOR_FILE).is_file())


def saved_last_by_module(folder: Path) -> bool:
    """Return whether the constructor file, which every save to a folder replaces, is a module's."""
    if state_files(folder, "module_state"):
        with suppress(Error), wrap_errors(folder):
            return bool(_module_fields(folder)[1].keys() & _MODULE_FIELDS)
    return False


def member_ids(folder: Path, configured: Set[str] = frozenset()) -> tuple[list[str], list[Path]]:
    """Return the ids of a MultiRLModule's modules, and the folders that earlier saves left.

    `configured` are the ids in the algorithm's config. Where neither that nor the container lists any, as
    when their files are missing, every folder counts.
    """
    listed = listed_modules(folder)
    saved = {item.name: item for item in policy_folders(folder)}
    if not listed:
        listed = saved.keys() & configured or set(saved)
    members = sorted(listed | (saved.keys() & configured))
    return members, [item for name, item in saved.items() if name not in members and is_module(item)]


def helper_ids(folder: Path, configured: Set[str]) -> list[str]:
    """Return the modules of a custom MultiRLModule that are no policy of the config, such as a shared encoder."""
    cls, listed, _ = _container(folder)
    is_custom = cls not in (None, *_CONTAINERS)
    return sorted(listed.keys() - configured) if is_custom and listed.keys() & configured else []


def read_members(
    folder: Path, names: Iterable[str], is_single_agent: bool = False
) -> dict[str, StoredPolicy]:
    """Read these modules of a MultiRLModule. Each needs all the others, if that is the user's own."""
    cls, listed, model_config = _container(folder)
    saved = {item.name: item for item in policy_folders(folder)}

    def read(name: str) -> StoredPolicy:
        if name in saved:
            policy = read_module(saved[name])
            with suppress(Error), wrap_errors(folder):
                _add_disputes(policy, fields_of(listed.get(name)))
            return policy
        message = f"{quoted(folder)} lists the module {brief(name)}, whose folder is missing. {NAME_BACK}"
        return StoredPolicy(None, problems=[Error("corrupt", message)])

    if cls is None or cls in _CONTAINERS:
        return {name: read(name) for name in names}
    names = list(names)
    container = Container(cls, model_config, {name: read(name) for name in sorted({*listed, *names})})
    problems = _container_problems(folder, container, is_single_agent)
    policies = {}
    for name in names:
        own = container.modules[name]
        others = [problem for problem in problems if problem not in own.problems]
        policies[name] = replace(own, container=container, problems=own.problems + others)
    return policies


def _add_disputes(policy: StoredPolicy, spec: dict[Any, Any]) -> None:
    """Record where a module's options are not those that its MultiRLModule lists, as for another run's folder."""
    listed, own = model_config_of(spec), policy.model_config
    if spec and own is not None:
        policy.disputed = differences(own, dict.fromkeys(own, "default") | listed, "model.")


def _container_problems(folder: Path, container: Container, is_single_agent: bool) -> list[Error]:
    """Return what keeps a custom MultiRLModule from being built as it acted. A module may have no weights."""
    modules, name = container.modules, brief(container.class_name, 160)
    problems = [item for module in modules.values() if not module.has_no_network for item in module.problems]
    with collect_errors(problems, folder):
        file = state_file(folder, "module_state")
        if file and (extra := set(map(str, load(file) or ())) - modules.keys()):
            raise Error(
                "unsupported", f"{name} saves state of its own ({listing(extra)}), which is not supported."
            )
    if is_single_agent:
        message = (
            f"The module learned inside {name}, which a single-agent EnvRunner does not use. A custom "
            "MultiRLModule is supported only in a multi-agent run."
        )
        problems.append(Error("unsupported", message))
    return problems


def listed_modules(folder: Path) -> set[str]:
    return set(_container(folder)[1])


def _container(folder: Path) -> tuple[str | None, dict[str, Any], dict[str, Any] | None]:
    """Return the MultiRLModule's class, its modules' specs by id and its model config, as far as its own files tell."""
    cls, listed, model_config = None, {}, None
    with suppress(Error), wrap_errors(folder):
        if (folder / EARLY_MARKER).is_file():
            spec = load_json(folder / EARLY_MARKER)["module_spec_dict"]
            cls, members = spec["marl_module_class"], spec["module_specs"]
        else:
            cls, args, kwargs = read_constructor(folder)
            members = kwargs.get("rl_module_specs") or fields_of(args[0])["modules"]
            model_config = plain_dict(kwargs.get("model_config"))
        listed = {policy_id(key): spec for key, spec in fields_of(members).items()}
    return class_name(cls), listed, model_config


def read_module(folder: Path) -> StoredPolicy:
    policy = StoredPolicy(None)
    with collect_errors(policy.problems, folder):
        policy = policy_from_weights(load(_weights_file(folder)))
    with collect_errors(policy.problems, folder):
        cls, fields = _module_fields(folder)
        policy.class_name = policy.module_class = class_name(cls)
        add_module_spec(policy, fields)
        policy.model_observation_space = noted_space(policy, fields.get("observation_space"), "observation")
        policy.model_action_space = noted_space(policy, fields.get("action_space"), "action")
    return policy


def _module_fields(folder: Path) -> tuple[Any, dict[Any, Any]]:
    """Return a module's class and what it was built with."""
    if (folder / EARLY_MARKER).is_file():
        spec = load_json(folder / EARLY_MARKER)["module_spec_dict"]
        return spec["module_class"], spec["module_config"]
    cls, args, fields = read_constructor(folder)
    if "observation_space" not in fields:  # Before Ray 2.38 an RLModuleConfig holds everything.
        fields = fields_of(args[0] if args else fields.get("config", fields))
    return cls, fields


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
