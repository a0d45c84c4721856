"""Asking a real RLlib, in a worker, for the answers that an artifact is compared with.

The worker gets only the checkpoint's path. It shares neither the converter's rules nor its choice of files.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from rlexport.errors import Error, listing, shell_word
from rlexport.formats.names import tensor_name
from rlexport.formats.spaces import Array, Dict, Discrete, KeyPath, MultiDiscrete, Space, Tuple
from rlexport.formats.spaces.sampling import realistic, sample_many
from rlexport.formats.spec import Spec
from rlexport.isolation.launcher import call_guest
from rlexport.runtime.local import LocalPolicy
from rlexport.storage.paths import StrPath
from rlexport.workflows.verify.comparison import Comparison, compare
from rlexport.workflows.verify.options import VerifyOptions

# Settings that tell `convert` about the environment or the files. RLlib has no such keys.
_NOT_RLLIBS = (
    "algorithm",
    "code_defaults",
    "connectors",
    "dict_order",
    "env_to_module_connector",
    "module_to_env_connector",
    "ray_version",
    "trial_config",
)


@dataclass(frozen=True)
class Verdict:
    ray_version: str
    comparisons: dict[str, Comparison]
    notes: list[str]  # What the comparison rests on.
    unchecked: list[str]  # Guesses that RLlib had to share, so that agreeing proves nothing.


def verify_against(
    spec: Spec,
    policies: Mapping[str, LocalPolicy],
    checkpoint: Path,
    options: VerifyOptions,
) -> Verdict:
    """Compare the policies with RLlib's sampler, which unpickles the checkpoint for this."""
    if spec.source.algorithm == "MADDPG":
        raise Error(
            "unsupported",
            "--against can't check MADDPG, whose sampler always adds noise. Use `rlexport eval`.",
        )
    entries = [spec.policies[name] for name in policies]
    folding = next((entry.folding for entry in entries if entry.folding and entry.folding.wrappers), None)
    if folding and options.wrappers is None:
        raise Error(
            "needs-code",
            f"The artifact holds the wrappers {listing(folding.wrappers)}, so RLlib needs them too. Name the "
            "environment as for convert: --wrappers ENV",
        )
    settings, episodes, python = options.settings, options.episodes, options.python
    scripts = {
        name: _episodes(spec, policy, settings, episodes, options.seed) for name, policy in policies.items()
    }
    request = {
        "checkpoint": str(checkpoint.absolute()),
        "algorithm": spec.source.algorithm.partition("+")[0],
        "settings": {
            key: value for key, value in settings.items() if key.partition(".")[0] not in _NOT_RLLIBS
        },
        "code": options.code,
        "wrappers": options.wrappers if folding else None,
        "after_wrapper": folding.after if folding else None,
        "after": next((entry.after for entry in entries if entry.after), None),
        "raw_actions": settings.get("module_to_env_connector", "") is None,
        "framework": spec.source.framework,
        "spaces": msgspec.to_builtins(
            {name: (entry.observation_space, entry.action_space) for name, entry in spec.policies.items()}
        ),
        "agents": {name: list(policy.agents) for name, policy in spec.policies.items()},
        "take_the_mode": any(spec.policies[name].deviations for name in policies),
        "episodes": [episode for script in scripts.values() for episode in script],
    }
    try:
        result = call_guest(
            ".verify.answer:main",
            request,
            python=python,
            purpose="Asking RLlib",
            environment=_environment(spec, python),
        )
    except Error as error:
        raise Error(error.code, "\n".join([error.message, *_advice(error, spec, options)])) from None
    comparisons = {
        name: compare(
            policies[name],
            spec.policies[name].action_space,
            script,
            result["answers"][at * episodes : (at + 1) * episodes],
        )
        for at, (name, script) in enumerate(scripts.items())
    }
    notes = dict.fromkeys([*_notes(spec, list(policies), result), *_order_notes(spec, comparisons)])
    unchecked = dict.fromkeys(_unchecked(spec, list(policies), settings, result))
    return Verdict(result["ray_version"], comparisons, list(notes), list(unchecked))


def _environment(spec: Spec, python: StrPath | None) -> dict[str, str]:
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
        "orders": [[path, keys] for path, keys, _ in dict_orders(entry.observation_space, settings) if keys],
    }
    return [{**draw_episode(entry.observation_space, weights, random), **facts} for _ in range(count)]


def _advice(error: Error, spec: Spec, options: VerifyOptions) -> Iterator[str]:
    if options.python is None and spec.source.ray_version and error.code in ("code-failed", "needs-extra"):
        yield (
            f"Ray {spec.source.ray_version} wrote the checkpoint, and other releases may not read it. "
            'See "An environment for an old Ray" in docs/verifying.md.'
        )
    layers = next(iter(spec.policies.values())).layers
    sizes = [
        item.shape[0] for item in layers if item.kind == "dense" and item.name.startswith("actor.encoder.")
    ]
    if sizes and error.code == "code-failed" and re.search(r"size mismatch|\b[Ss]hapes?\b", error.message):
        yield (
            "Without the run's config, RLlib builds its default network. State yours, as in "
            f"--set {shell_word('model.fcnet_hiddens=' + str(sizes).replace(' ', ''))}"
        )


def _notes(spec: Spec, names: list[str], result: Mapping[str, Any]) -> Iterator[str]:
    if result["written_by"] not in (None, result["ray_version"]):
        yield (
            f"Ray {result['written_by']} wrote the checkpoint, and Ray {result['ray_version']} answered. "
            "Releases differ in how they act: name the training environment with --python PATH."
        )
    for name in names:
        for deviation in spec.policies[name].deviations:
            yield f"{deviation} RLlib was made to do the same for this comparison."
    if not result["has_own_config"]:
        yield "The checkpoint holds no config. RLlib ran on --set, any params.* beside it, and its defaults."
    if result["without_spaces"]:
        yield "The checkpoint records no spaces. RLlib got the artifact's, so their bounds are as you gave them."
    if others := [name for name in result["policies"] if name not in spec.policies]:
        yield f"RLlib also restores {listing(others)}, which the artifact does not have under that name."
    if result["absent"]:
        yield f"These do not import here, and the sampler did not call them: {listing(result['absent'])}."


def _order_notes(spec: Spec, comparisons: Mapping[str, Comparison]) -> Iterator[str]:
    for name, comparison in comparisons.items():
        if comparison.first_mismatch and any(dict_orders(spec.policies[name].observation_space, {})):
            yield (
                "If your environment orders a dict's keys otherwise than its space, RLlib needs that here too, as in "
                """--set 'dict_order.observation=["FIRST","SECOND"]'"""
            )


def _unchecked(
    spec: Spec, names: list[str], settings: Mapping[str, Any], result: Mapping[str, Any]
) -> Iterator[str]:
    for name in names:
        entry = spec.policies[name]
        for path, _, setting in dict_orders(entry.observation_space, settings):
            own = tensor_name("dict_order.observation", path)
            assumed, is_stated = f"--set {own}=space", "dict_order" in settings or own in settings
            if not is_stated and any(item.settle == assumed for item in entry.assumptions):
                yield (
                    f"Your code depends on the order of the keys of {tensor_name('observation', path)}, and RLlib "
                    f"got the one that convert assumed. If your environment returns that, say so here too: {assumed}"
                )
            elif setting and result["flattens"]:
                yield (
                    f"The keys of {setting.removeprefix('dict_order.')} are not sorted, and nothing records whether "
                    f"your environment returned a plain dict there or an OrderedDict. Say which: "
                    f"--set {setting}=sorted or --set {setting}=space"
                )
        for assumption in [] if result["has_own_config"] else entry.assumptions:
            key = re.match(r"--set ([\w.]+)=", assumption.settle)
            # The release that answers stands in for the unknown one, and the orders are dealt with above.
            if key and key[1] not in settings and not key[1].startswith(("ray_version", "dict_order")):
                yield f"{assumption.message} If that is so, say it here too: {assumption.settle}"


STEPS = 25


def draw_episode(space: Space, weights: dict[str, Array], random: np.random.Generator) -> dict[str, Any]:
    """Draw one episode's observations and rewards.

    `rewards[i]` is what the action for `observations[i]` earns.
    """
    strategy = realistic(weights.get("filter.mean"), weights.get("filter.scale"))
    observations = sample_many(space, random, STEPS, strategy)
    return {"observations": observations, "rewards": (random.integers(-128, 129, STEPS) / 64).tolist()}


def dict_orders(
    space: Space, settings: Mapping[str, Any], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, list[str] | None, str | None]]:
    """Yield each Dict's path, its keys if it is to be an OrderedDict, and its setting if that choice is a guess.

    It is no guess if the user states it, or if the members would not fit the space's slots in sorted order.
    """
    if isinstance(space, Dict):
        own, setting = list(space.spaces), tensor_name("dict_order.observation", path)
        fits = [_slot(space.spaces[key]) for key in sorted(own)] == list(map(_slot, space.spaces.values()))
        stated = settings.get(setting, settings.get("dict_order") if fits else "space")
        if isinstance(stated, list | tuple) and sorted(map(str, stated)) == sorted(own):
            yield path, list(map(str, stated)), None
        elif stated in ("space", "sorted", None):
            is_guess = stated is None and own != sorted(own)
            yield path, {"space": own, "sorted": sorted(own)}.get(stated), setting if is_guess else None
        else:
            raise Error("bad-argument", f"{setting} must be sorted, space, or a list of {listing(own)}.")
    if isinstance(space, Dict | Tuple):
        for key, item in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
            yield from dict_orders(item, settings, (*path, key))


def _slot(space: Space) -> object:
    """Return what two members have in common if each fits the other's slot."""
    if isinstance(space, Dict):
        return sorted(repr(_slot(item)) for item in space.spaces.values())
    if isinstance(space, Tuple):
        return tuple(map(_slot, space.spaces))
    return space if isinstance(space, Discrete | MultiDiscrete) else math.prod(space.shape)
