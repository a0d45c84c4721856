"""Having an EnvRunner of the RLModule stack play the script, with exploration off and the filters frozen."""

from __future__ import annotations

import contextlib
import copy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from .release import DEFAULT_ID, algorithm_class, as_dict, lookup, replace, with_settings
from .replay import Script, Solo, Team, registered
from .unpickling import Loader

_CONSTRUCTOR = "class_and_ctor_args"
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


def play(script: Script, request: dict[str, Any], loader: Loader) -> None:
    root = Path(request["checkpoint"])
    modules = {name: _module(Path(folder), loader) for name, folder in request["modules"].items()}
    config, is_whole = _config(root, request, loader)
    folders = {
        name: next(filter(Path.is_dir, (root / "env_runner" / name, root / name)), None)
        for name in _PIPELINES
    }
    if is_whole and list(config.policies) != [DEFAULT_ID]:
        runner = _team_runner(config, script, request, modules, _agent_spaces(folders, loader))
    else:
        runner = _solo_runner(config, script, request, modules, is_whole)
    for name, folder in folders.items():
        if folder:
            getattr(runner, _PIPELINES[name]).restore_from_path(folder)
    for connector in runner._env_to_module.connectors:
        replace(connector, "_update_stats", False)
    for module in modules.values():
        _listen(module, script)
    script.rewind()
    with torch.no_grad():
        while True:
            runner.sample(num_episodes=1, explore=False)


def _module(folder: Path, loader: Loader) -> Any:
    """The learner's copy, which has the value head that an EnvRunner's copy drops."""
    made = loader.state(folder, _CONSTRUCTOR)
    if made is None:
        return lookup("core.rl_module.rl_module:RLModule").from_checkpoint(str(folder)).eval()
    args, kwargs = made["ctor_args_and_kwargs"]
    module = made["class"](*args, **kwargs)
    module.set_state(loader.state(folder, "module_state"))
    return module.eval()


def _config(root: Path, request: dict[str, Any], loader: Loader) -> tuple[Any, bool]:
    """Also whether it is the checkpoint's own: a module that was saved alone has none."""
    state, made = loader.state(root, "algorithm_state"), loader.state(root, _CONSTRUCTOR)
    stored, kind = {}, None
    if state is not None and made:
        args, kwargs = made["ctor_args_and_kwargs"]
        stored, kind = as_dict(args[0] if args else kwargs["config"]), made["class"]
    elif state is not None:
        stored, kind = as_dict(state["config"]), state["algorithm_class"]
    config = algorithm_class(kind, request["algorithms"]).get_default_config()
    kept = {
        key: value for key, value in stored.items() if not key.startswith("callbacks") and key != "_is_frozen"
    }
    # As AlgorithmConfig.from_state does it, but over this release's defaults.
    renamed = {key: value for key, value in kept.items() if key not in vars(config)}
    vars(config).update(kept)
    config.update_from_dict({key: renamed[key] for key in ("framework", "lambda") if key in renamed})
    config.update_from_dict(with_settings({}, request["settings"]))
    vars(config).update(_ALONE)
    return config, state is not None


def _solo_runner(
    config: Any, script: Script, request: dict[str, Any], modules: dict[str, Any], is_whole: bool
) -> Any:
    [(name, module)] = modules.items()
    config.env = registered(Solo, script, request["spaces"][name])
    if not is_whole:
        config.rl_module(rl_module_spec=lookup("core.rl_module.rl_module:RLModuleSpec").from_module(module))
    runner = (config.env_runner_cls or lookup("env.single_agent_env_runner:SingleAgentEnvRunner"))(
        config=config
    )
    runner.module = module
    return runner


def _agent_spaces(folders: dict[str, Path | None], loader: Loader) -> dict[Any, tuple[Any, Any]]:
    folder = folders["env_to_module_connector"]
    args = loader.state(folder, _CONSTRUCTOR)["ctor_args_and_kwargs"][0] if folder else ()
    return {agent: (args[0][agent], args[1][agent]) for agent in args[0].spaces} if args else {}


def _team_runner(
    config: Any, script: Script, request: dict[str, Any], modules: dict[str, Any], spaces: dict[Any, Any]
) -> Any:
    given = request["spaces"]
    spaces = spaces or {
        agent: given[entry] for entry in given for agent in request["agents"][entry] or [entry]
    }
    served = {agent: _modules_of(config, agent) for agent in spaces}
    for episode in script.episodes:
        episode["agent"], episode["module"] = _cast(episode["policy"], request, spaces, served)
    config.env = registered(Team, script, spaces)
    runner = lookup("env.multi_agent_env_runner:MultiAgentEnvRunner")(config=config)
    vars(runner.config)["policy_mapping_fn"] = lambda *_, **__: script.episode["module"]
    for name, module in modules.items():
        runner.module.add_module(name, module, override=True)
    return runner


def _modules_of(config: Any, agent: Any) -> list[str]:
    """The modules that the checkpoint's own function gives an agent. It may draw them, or go by the episode."""
    found = []
    for at in range(_MAPPING_TRIES):
        with contextlib.suppress(Exception):  # It may want more of an episode than this.
            found.append(str(config.policy_mapping_fn(agent, SimpleNamespace(id_=f"{at:032x}"))))
    return list(dict.fromkeys(found))


def _cast(
    entry: str, request: dict[str, Any], spaces: dict[Any, Any], served: dict[Any, list[str]]
) -> tuple[Any, str]:
    """The agent that plays an entry of the artifact, and the module that RLlib has for that agent."""
    stated = [agent for agent in spaces if str(agent) in request["agents"][entry]]
    mapped = [agent for agent in spaces if entry in served[agent]]
    fitting = [agent for agent in spaces if spaces[agent] == request["spaces"][entry]]
    agent = (stated or mapped or fitting or list(spaces))[0]
    return agent, served[agent][0] if stated and served[agent] and entry not in served[agent] else entry


def _listen(module: Any, script: Script) -> None:
    forward = module.forward_inference

    def hear_and_return(batch: Any, **kwargs: Any) -> Any:
        seen = copy.deepcopy(batch)
        output = forward(batch, **kwargs)
        scores = getattr(module, "compute_q_values", None) or getattr(module, "_qf", None)
        value = getattr(module, "compute_values", None) or getattr(module, "_compute_values", None)
        found = output.get("action_dist_inputs")
        script.hear(
            dist_inputs=scores(seen)["qf_preds"] if found is None and scores else found,
            value=value(seen) if value and script.episode["has_value"] else None,
        )
        return output

    module.forward_inference = hear_and_return
