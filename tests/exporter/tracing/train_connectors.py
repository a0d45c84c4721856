"""Record the EnvRunner's answers with each pipeline of models/connectors.py, in the current folder.

PYTHONPATH must have `models` and `tests/fixtures/make`.
"""

import os
import shutil
from pathlib import Path

import connectors
import module_answers
import numpy as np
import ray
import record
from gymnasium.spaces import Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from scripted import Scripted, ScriptedTeam, box

DISCRETE, CONTINUOUS = (box(-2, 2, (4,)), Discrete(3)), (box(-2, 2, (4,)), box([-1, 2], [3, 5]))
# The spaces, the env-to-module connectors and the module-to-env ones.
CASES = {
    "history": (DISCRETE, lambda: [connectors.History(gain=2.5), MeanStdFilter()], list),
    "stacked": (
        CONTINUOUS,
        lambda: [connectors.Shifted(), connectors.Stacked()],
        lambda: [connectors.DeadZone()],
    ),
    "turned": (DISCRETE, lambda: [connectors.Turned(120)], list),
    "projected": (DISCRETE, lambda: [connectors.Projected()], list),
    "learning": (DISCRETE, lambda: [connectors.Learning()], list),
    "saving": (DISCRETE, lambda: [connectors.Saving()], list),
    "twice": (DISCRETE, lambda: [connectors.Saving(), connectors.Saving()], list),
    "applies": (DISCRETE, lambda: [connectors.Applies(np.cumsum)], list),
    "idle": (DISCRETE, lambda: [connectors.Idle()], list),
    "spectrum": (DISCRETE, lambda: [connectors.Spectrum(), MeanStdFilter()], list),
    "centred": (DISCRETE, lambda: [connectors.Centred()], list),
    "sides": ({"left": DISCRETE, "right": DISCRETE}, lambda: [connectors.BySide()], list),
    "keys": ({1: DISCRETE, 2: DISCRETE}, lambda: [connectors.ByKey()], list),
    "modules": ({"left": DISCRETE, "right": DISCRETE}, lambda: [connectors.ByModule()], list),
    "team": ({"left": DISCRETE, "right": DISCRETE}, lambda: [connectors.TeamMean()], list),
    "rivals": (
        {"left": DISCRETE, "right": DISCRETE},
        lambda: [connectors.Rivals(), FlattenObservations(multi_agent=True, agent_ids=["left"])],
        list,
    ),
}


def make(name, spaces, observing, acting):
    script, is_team = {"spaces": spaces}, isinstance(spaces, dict)
    config = (
        PPOConfig()
        .environment(ScriptedTeam if is_team else Scripted, env_config=script)
        .env_runners(
            num_env_runners=0,
            env_to_module_connector=lambda *_: observing(),
            module_to_env_connector=lambda *_: acting(),
        )
        .rl_module(model_config={"fcnet_hiddens": [8]})
        .debugging(seed=1)
    )
    if is_team:
        config.multi_agent(
            policies=set(map(str, spaces)), policy_mapping_fn=lambda agent, *_, **__: str(agent)
        )
    algo = config.build_algo()
    algo.env_runner.sample(num_timesteps=50)  # The filters learn from this.
    if name == "stacked":
        algo.env_runner._env_to_module.connectors[0].offset = np.float32([1, -1, 0.5, 0])
    algo.save_to_path(Path(name, "run").resolve())
    shutil.copy(connectors.__file__, name)
    episodes = module_answers.answers(algo, script)
    pairs = {str(agent): pair for agent, pair in spaces.items()} if is_team else {"default_policy": spaces}
    record.write_case(name, "run", "PPO", "torch", [], pairs, episodes, code="connectors.py")


if __name__ == "__main__":
    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    for name, parts in CASES.items():
        make(name, *parts)
    os._exit(0)
