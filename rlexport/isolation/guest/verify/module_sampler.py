"""Having an EnvRunner of the RLModule stack play the script, with exploration off and the filters frozen."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ..errors import Refusal
from .release import (
    DEFAULT_ID,
    RELEASE,
    algorithm_class,
    lookup,
    replace,
    with_settings,
)
from .replay import MultiAgentReplay, Script, SingleAgentReplay, registered
from .restoring import CONSTRUCTOR, Restored, require_restored
from .unpickling import Loader

_PIPELINES = {"env_to_module_connector": "_env_to_module", "module_to_env_connector": "_module_to_env"}
_ALONE = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 1,
    "num_gpus_per_env_runner": 0,
    "gym_env_vectorize_mode": "sync",
    "disable_env_checking": True,
    "restart_failed_sub_environments": False,
    "env_config": {},
}
_MAPPING_TRIES = 32


def play(
    script: Script, request: dict[str, Any], restored: Restored, loader: Loader, facts: dict[str, Any]
) -> None:
    config, folders = _config(restored, request), dict(restored.folders)
    pipelines = _pipeline_folders(restored, config)
    script.env_config = dict(config.env_config or {})
    vars(config).update(_ALONE)
    if request["after"] and pipelines:
        _begin_after(
            request["after"], config, loader.file(pipelines["env_to_module_connector"] / CONSTRUCTOR)
        )
    if request["raw_actions"]:
        vars(config).update(_module_to_env_connector=None, normalize_actions=False, clip_actions=False)
    entries = list(dict.fromkeys(episode["policy"] for episode in script.episodes))
    is_whole = restored.config is not None
    if not is_whole and len(folders) == len(entries) == 1:  # A module saved alone does not know its id.
        folders = dict(zip(entries, folders.values()))
    facts.update(policies=list(map(str, folders)), has_own_config=is_whole, without_spaces=[], flattens=False)
    if is_whole and list(folders) != [DEFAULT_ID]:
        spaces = _agent_spaces(pipelines, loader)
        require_restored(entries, list(folders), list(spaces))
        runner = _multi_agent_runner(config, script, request, folders, spaces, loader)
    else:
        require_restored(entries, list(folders), [])
        if len(entries) > 1:
            raise Refusal(
                "unsupported", "Modules saved without their algorithm are checked singly: use --policy."
            )
        modules = {
            entries[0]: _module(folders[entries[0]], loader, script, _is_inference_only(config, entries[0]))
        }
        runner = _single_agent_runner(config, script, request, modules, is_whole)
    for name, folder in pipelines.items():
        getattr(runner, _PIPELINES[name]).restore_from_path(folder)
    for connector in runner._env_to_module.connectors:
        replace(connector, "_update_stats", False)
    script.rewind()
    with torch.no_grad():
        while True:
            runner.sample(num_episodes=1, explore=False)


def _begin_after(name: str, config: Any, saved: dict[str, Any]) -> None:
    """Make the config build only the connectors after the named one, whose own code may be absent."""
    listed, make = saved["ctor_args_and_kwargs"][1].get("connectors"), config._env_to_module_connector

    def later(*arguments: Any) -> list[Any]:
        if listed is None:  # Before Ray 2.39, only the config's function knows them.
            made = lookup("utils:force_list")(make(*arguments))
            return list(made[[type(item).__name__ for item in made].index(name) + 1 :])
        last = max(at for at, item in enumerate(listed) if item[0].__name__ == name)
        return [kind(*args, **kwargs) for kind, args, kwargs in listed[last + 1 :]]

    vars(config).update(
        _env_to_module_connector=later, add_default_connectors_to_env_to_module_pipeline=listed is None
    )


def _is_inference_only(config: Any, name: str) -> bool:
    """Return the `inference_only` with which an EnvRunner builds a module.

    Only a module that a multi-agent run's spec lists keeps a flag of its own.
    """
    spec = config._rl_module_spec
    listed = getattr(spec, "rl_module_specs", None) or getattr(spec, "module_specs", None)
    is_listed = isinstance(listed, dict) and name in listed and list(config.policies) != [DEFAULT_ID]
    built = getattr(listed[name], "inference_only", False) if listed and is_listed else True
    return bool(getattr(config, "inference_only", built))  # The artifact's settings may say.


def _module(folder: Path, loader: Loader, script: Script, inference_only: bool) -> Any:
    """Load the copy that acts, and listen to it. The value is the saved copy's, since the other may drop its head."""
    if not (folder / CONSTRUCTOR).is_file():
        module = lookup("core.rl_module.rl_module:RLModule").from_checkpoint(str(folder)).eval()
        return _listen(module, module, script)
    made = loader.file(folder / CONSTRUCTOR)
    args, kwargs = copy.deepcopy(made["ctor_args_and_kwargs"])
    module = saved = made["class"](*args, **kwargs)
    saved.restore_from_path(folder)
    if inference_only:
        args, kwargs = made["ctor_args_and_kwargs"]
        # Before Ray 2.38 an RLModuleConfig holds everything.
        options = kwargs if "observation_space" in kwargs else vars(args[0] if args else kwargs["config"])
        options["inference_only"] = True
        module = made["class"](*args, **kwargs)
        # A recurrent module turns the flag off again, to keep the critic whose state the value needs.
        module.set_state(saved.get_state(inference_only=getattr(module, "inference_only", True)))
    return _listen(module.eval(), saved.eval(), script)


def _pipeline_folders(restored: Restored, config: Any) -> dict[str, Path]:
    """Ask the algorithm's class which components one with this config restores, and find the connectors there."""
    if restored.config is None or restored.state:
        return {}
    components = lookup("algorithms.algorithm:Algorithm").get_checkpointable_components
    has_runner = not config.num_env_runners or getattr(config, "create_local_env_runner", True)
    evaluates = bool(config.evaluation_interval or config.evaluation_num_env_runners)
    if (
        has_runner and config.input_ == "sampler"
    ):  # The evaluator's connectors don't stand in for missing ones.
        evaluates = False
    algorithm = mock.MagicMock(
        config=config,
        env_runner=has_runner,
        eval_env_runner=evaluates,
        eval_env_runner_group=evaluates,
    )
    names = [name for name, _ in components(algorithm)]
    folders = {}
    for pipeline in _PIPELINES:
        places = [restored.path / name / ("" if name == pipeline else pipeline) for name in names]
        if any(map(Path.is_dir, places)):
            folders[pipeline] = next(filter(Path.is_dir, places))
    return folders


def _config(restored: Restored, request: dict[str, Any]) -> Any:
    """Return the algorithm's config.

    A module that was saved alone has no config, and gets the algorithm's defaults.
    """
    stored = restored.config or {}
    config = algorithm_class(restored.algorithm, request["algorithm"]).get_default_config()
    kept = {
        key: value for key, value in stored.items() if not key.startswith("callbacks") and key != "_is_frozen"
    }
    # As AlgorithmConfig.from_state does it, but over this release's defaults.
    renamed = {key: value for key, value in kept.items() if key not in vars(config)}
    vars(config).update(kept)
    config.update_from_dict({key: renamed[key] for key in ("framework", "lambda") if key in renamed})
    config.update_from_dict(with_settings({}, request["settings"]))
    return config


def _single_agent_runner(
    config: Any, script: Script, request: dict[str, Any], modules: dict[str, Any], is_whole: bool
) -> Any:
    [(name, module)] = modules.items()
    # The module's own action space, so that wrong bounds in the artifact show.
    acted = (module if hasattr(module, "action_space") else module.config).action_space
    config.env = registered(SingleAgentReplay, script, (request["spaces"][name][0], acted))
    if not is_whole:
        config.rl_module(rl_module_spec=lookup("core.rl_module.rl_module:RLModuleSpec").from_module(module))
    runner = (config.env_runner_cls or lookup("env.single_agent_env_runner:SingleAgentEnvRunner"))(
        config=config
    )
    runner.module = module
    return runner


def _agent_spaces(pipelines: dict[str, Path], loader: Loader) -> dict[Any, tuple[Any, Any]]:
    folder = pipelines.get("env_to_module_connector")
    args = loader.file(folder / CONSTRUCTOR)["ctor_args_and_kwargs"][0] if folder else ()
    return {agent: (args[0][agent], args[1][agent]) for agent in args[0].spaces} if args else {}


def _multi_agent_runner(
    config: Any,
    script: Script,
    request: dict[str, Any],
    folders: dict[Any, Path],
    spaces: dict[Any, Any],
    loader: Loader,
) -> Any:
    """Return the runner with only the modules that are played, since a scripted one may need code."""
    given = request["spaces"]
    spaces = spaces or {
        agent: given[entry] for entry in given for agent in request["agents"][entry] or [entry]
    }
    served = {agent: _modules_of(config, agent) for agent in spaces}
    for at, episode in enumerate(script.episodes):
        episode["agent"], episode["module"] = _agent_and_module(
            episode["policy"], at, request, spaces, served
        )
    for episode in script.episodes if request["after"] else ():
        spaces[episode["agent"]] = given[episode["policy"]][0], spaces[episode["agent"]][1]
    played = dict.fromkeys(episode["module"] for episode in script.episodes)
    require_restored(list(played), list(folders), [])
    is_contained = _has_own_container(config)
    modules = (
        {}
        if is_contained
        else {
            name: _module(folders[name], loader, script, _is_inference_only(config, name)) for name in played
        }
    )
    if 0 < len(modules) < len(folders):
        _keep_only(config, modules)
    config.env = registered(MultiAgentReplay, script, spaces)
    runner = lookup("env.multi_agent_env_runner:MultiAgentEnvRunner")(config=config)
    vars(runner.config)["policy_mapping_fn"] = lambda *_, **__: script.episode["module"]
    for name, module in modules.items():
        runner.module.add_module(name, module, override=True)
    if is_contained:
        _restore_container(runner.module, folders, script)
    return runner


def _has_own_container(config: Any) -> bool:
    spec = config._rl_module_spec
    kind = getattr(spec, "multi_rl_module_class", None) or getattr(spec, "marl_module_class", None)
    return kind is not None and not kind.__module__.startswith("ray.rllib.core.")


def _restore_container(container: Any, folders: dict[Any, Path], script: Script) -> None:
    """Restore the modules in place and listen to the container, which may hold them and call them as it likes."""
    parent = next(iter(folders.values())).parent
    for name in list(container.keys()):  # A shared encoder is no policy of the config.
        container[name].restore_from_path(parent / name)
        if isinstance(container[name], torch.nn.Module):
            container[name].eval()
    forward = container.forward_inference

    def hear_and_return(batch: Any, **kwargs: Any) -> Any:
        output = forward(batch, **kwargs)
        script.hear(dist_inputs=output[script.episode["module"]].get("action_dist_inputs"), value=None)
        return output

    container.forward_inference = hear_and_return


def _keep_only(config: Any, modules: dict[str, Any]) -> None:
    single = lookup(
        "core.rl_module.rl_module:RLModuleSpec", "core.rl_module.rl_module:SingleAgentRLModuleSpec"
    )
    multi = lookup(
        "core.rl_module.multi_rl_module:MultiRLModuleSpec",
        "core.rl_module.marl_module:MultiAgentRLModuleSpec",
    )
    specs = {name: single.from_module(module) for name, module in modules.items()}
    policy = lookup("policy.policy:PolicySpec")
    vars(config).update(
        policies={
            name: policy(None, spec.observation_space, spec.action_space) for name, spec in specs.items()
        },
        policies_to_train=None,
        policy_mapping_fn=lambda *_, **__: next(iter(modules)),
        _rl_module_spec=multi(**{"rl_module_specs" if RELEASE >= (2, 38) else "module_specs": specs}),
    )


def _modules_of(config: Any, agent: Any) -> list[str]:
    """Return the modules that the checkpoint's own function gives an agent.

    It may draw them, or go by the episode.
    """
    found = []
    for at in range(_MAPPING_TRIES):
        with contextlib.suppress(Exception):  # It may want more of an episode than this.
            found.append(str(config.policy_mapping_fn(agent, SimpleNamespace(id_=f"{at:032x}"))))
    return list(dict.fromkeys(found))


def _agent_and_module(
    entry: str, turn: int, request: dict[str, Any], spaces: dict[Any, Any], served: dict[Any, list[str]]
) -> tuple[Any, str]:
    """Return the agent that plays an entry of the artifact, and the module that RLlib has for that agent.

    Its agents take turns, since RLlib may treat them differently.
    """
    stated = [agent for agent in spaces if str(agent) in request["agents"][entry]]
    mapped = [agent for agent in spaces if entry in served[agent]]
    fitting = [agent for agent in spaces if spaces[agent] == request["spaces"][entry]]
    agents = stated or mapped or (fitting or list(spaces))[:1]
    agent = agents[turn % len(agents)]
    return agent, served[agent][0] if stated and served[agent] and entry not in served[agent] else entry


def _listen(module: Any, critic: Any, script: Script) -> Any:
    forward = module.forward_inference

    def hear_and_return(batch: Any, **kwargs: Any) -> Any:
        seen = copy.deepcopy(batch)
        output = forward(batch, **kwargs)
        scores = getattr(module, "compute_q_values", None) or getattr(module, "_qf", None)
        value = getattr(critic, "compute_values", None) or getattr(critic, "_compute_values", None)
        found = output.get("action_dist_inputs")
        script.hear(
            dist_inputs=scores(seen)["qf_preds"] if found is None and scores else found,
            value=value(_as_sequences(seen)) if value and script.episode["has_value"] else None,
        )
        return output

    module.forward_inference = hear_and_return
    return module


def _as_sequences(batch: Any) -> Any:
    """Add the lengths that a Learner gives the value function of a recurrent module."""
    return {"seq_lens": torch.ones(1, dtype=torch.int32), **batch} if "state_in" in batch else batch
