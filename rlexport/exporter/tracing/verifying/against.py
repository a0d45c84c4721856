"""Asking a real RLlib, in a child process, for the answers that an artifact is compared with."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rlexport.exporter.reading.checkpoint import Checkpoint
from rlexport.exporter.reading.markers import tune_metadata
from rlexport.exporter.reading.modules import is_module, modules_folder
from rlexport.exporter.reading.trials import trial_of
from rlexport.exporter.tracing.child import Python, run_script
from rlexport.exporter.tracing.verifying.comparison import Comparison, compare
from rlexport.exporter.tracing.verifying.episodes import draw_episode, needs_ordered_dicts
from rlexport.formats.errors import Error, listing
from rlexport.formats.spaces import KeyPath, Space, leaves
from rlexport.formats.spec import Spec
from rlexport.runtime.local import LocalPolicy

# Settings that tell `convert` about the environment or the files. RLlib has no such keys.
_NOT_RLLIBS = ("algorithm", "connectors", "dict_order", "env_to_module_connector", "ray_version")


@dataclass(frozen=True)
class Verdict:
    ray_version: str
    comparisons: dict[str, Comparison]
    notes: list[str]  # What the comparison rests on, and what it can't show.


def verify_against(
    spec: Spec,
    policies: Mapping[str, LocalPolicy],
    checkpoint: Checkpoint,
    *,
    python: Python,
    code: str | None,
    settings: Mapping[str, Any],
    episodes: int,
    seed: int,
) -> Verdict:
    """RLlib unpickles the checkpoint for this. `settings` has dotted keys."""
    known = {*checkpoint.policies, *checkpoint.agent_spaces}
    if unknown := [name for name in policies if name not in known]:
        raise Error(
            "mismatch",
            f"The artifact has {listing(unknown)}, and the checkpoint's policies are {listing(checkpoint.policies)}.",
        )
    scripts = {name: _episodes(spec, policy, settings, episodes, seed) for name, policy in policies.items()}
    request = {
        "checkpoint": str(checkpoint.path.absolute()),
        "stored_ids": list(checkpoint.policies),
        "algorithms": [*checkpoint.algorithm_names, spec.source.algorithm.partition("+")[0]],
        "modules": _module_folders(checkpoint, list(policies)),
        **_config(checkpoint),
        "settings": {
            key: value for key, value in settings.items() if key.partition(".")[0] not in _NOT_RLLIBS
        },
        "code": code,
        "is_eager": spec.source.framework == "tf2",
        "spaces": _spaces(spec, checkpoint),
        "agents": {name: list(policy.agents) for name, policy in spec.policies.items()},
        "take_the_mode": any(spec.policies[name].deviations for name in policies),
        "episodes": [episode for script in scripts.values() for episode in script],
    }
    wanted = f" (the checkpoint's is {checkpoint.ray_version})" if checkpoint.ray_version else ""
    result = run_script(
        "verifying.scripts.answer",
        request,
        python=python,
        purpose=f"Asking the installed RLlib{wanted}",
        environment=_environment(spec, python),
    )
    comparisons = {
        name: compare(
            policies[name],
            spec.policies[name].action_space,
            script,
            result["answers"][at * episodes : (at + 1) * episodes],
        )
        for at, (name, script) in enumerate(scripts.items())
    }
    notes = dict.fromkeys(_notes(spec, list(policies), checkpoint, result))
    return Verdict(result["ray_version"], comparisons, list(notes))


def _environment(spec: Spec, python: Python) -> dict[str, str]:
    if spec.source.framework == "torch":
        # TensorFlow's import would take longer than all the rest. Early RLModules lie in torch's pickles.
        return {"RLLIB_TEST_NO_TF_IMPORT": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    return {"TF_USE_LEGACY_KERAS": "1"} if python is None else {}  # Ours has Keras 3, which RLlib can't use.


def _episodes(
    spec: Spec, policy: LocalPolicy, settings: Mapping[str, Any], count: int, seed: int
) -> list[dict[str, Any]]:
    entry, weights, random = spec.policies[policy.name], policy.weights, np.random.default_rng(seed)
    facts = {
        "policy": policy.name,
        "has_value": "value" in entry.graphs,
        "ordered": settings.get("dict_order") == "space" or needs_ordered_dicts(entry.observation_space),
    }
    return [{**draw_episode(entry.observation_space, weights, random), **facts} for _ in range(count)]


def _spaces(spec: Spec, checkpoint: Checkpoint) -> dict[str, Any]:
    """The action space is the checkpoint's where it has one, so that wrong bounds in the artifact show."""
    pairs = {name: (entry.observation_space, entry.action_space) for name, entry in spec.policies.items()}
    for name, stored in checkpoint.policies.items():
        observed, acted = pairs.get(name, (stored.observation_space, None))
        if acted and stored.action_space and _paths(acted) != _paths(stored.action_space):
            raise Error(
                "mismatch", f"The artifact's actions are {acted}, and the checkpoint's {stored.action_space}."
            )
        if observed and (acted := stored.action_space or acted):
            pairs[name] = observed, acted
    plain: dict[str, Any] = msgspec.to_builtins(pairs)
    return plain


def _paths(space: Space, *, sort: bool = True) -> list[KeyPath]:
    return [path for path, _ in leaves(space, sort=sort)]


def _module_folders(checkpoint: Checkpoint, names: Sequence[str]) -> dict[str, str]:
    if checkpoint.layout != "rlmodule":
        return {}
    root = checkpoint.path.absolute()
    parent = modules_folder(root) or root
    return {name: str(parent / name if is_module(parent / name) else root) for name in checkpoint.policies}


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Where a single file's config is: the trial's pickle, or failing that the plain part of what was read."""
    stored, path = next(iter(checkpoint.policies.values())), checkpoint.path
    if checkpoint.layout != "single-file" or stored.config_source is None:
        return {"config_file": None, "config": {}}
    trial = trial_of(path, tune_metadata(path))
    files = [trial / "params.pkl"] if trial else []
    if stored.config_source == ".tune_metadata":
        folder = path if path.is_dir() else path.parent
        files = [Path(f"{path}.tune_metadata"), folder / ".tune_metadata", *files]
    file = next(filter(Path.is_file, files), None)
    return {"config_file": file and str(file.absolute()), "config": {} if file else _plain(stored.config)}


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without classes and functions, of which JSON keeps only a text such as "<class 'X'>"."""
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if isinstance(value, dict | list | tuple | int | float | None)
        or (isinstance(value, str) and value[:1] != "<")
    }


def _notes(spec: Spec, names: list[str], checkpoint: Checkpoint, result: Mapping[str, Any]) -> Iterator[str]:
    if checkpoint.ray_version not in (None, result["ray_version"]):
        yield (
            f"Ray {checkpoint.ray_version} wrote the checkpoint, and Ray {result['ray_version']} answered. "
            "Releases differ in how they act: name the training environment with --python PATH."
        )
    if checkpoint.iteration != spec.source.iteration:
        yield f"The artifact is of iteration {spec.source.iteration}, and this checkpoint of {checkpoint.iteration}."
    for name in names:
        for deviation in spec.policies[name].deviations:
            yield f"{deviation} RLlib was made to do the same for this comparison."
        observed = spec.policies[name].observation_space
        if checkpoint.layout != "rlmodule" and _paths(observed) != _paths(observed, sort=False):
            yield "The observation's keys are unsorted. This can't confirm the order that your environment gave them."
        if (stored := checkpoint.policies.get(name)) is None:
            continue
        if stored.config_kind is None:
            yield "The checkpoint records no config. RLlib ran on its defaults and --set, which this can't confirm."
        if not (stored.action_space or stored.model_action_space):
            yield "The checkpoint records no spaces. RLlib got the artifact's, so this can't confirm their bounds."
    if result["absent"]:
        yield f"These do not import here, and the sampler did not call them: {listing(result['absent'])}."
