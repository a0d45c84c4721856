"""Take each of RLlib's example scripts to a served policy: `python -m benchmarks.rllib_examples [NAME...]`.

A script trains for one small iteration, with no cluster. Then its checkpoint is converted with no options, and with
those that each refusal asks for; verified against RLlib; served; and asked for one action of each policy.
A NAME may have the script's own options: "mean_std_filtering --num-agents=2".
Checkpoints and logs stay in build/rllib-examples, so that a second run trains nothing.
"""

import collections
import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import sys
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from rlexport.formats.artifact import read_spec
from rlexport.formats.spaces.sampling import sample
from tests.cases import run_cli
from tests.servers import serving

EXAMPLES = Path(importlib.util.find_spec("ray").origin).parent / "rllib" / "examples"
BUILD = Path(__file__).resolve().parents[1] / "build" / "rllib-examples"
DOWNLOADS = {"self_play_footsies"}
ADVICE = re.compile(r"(--(?:code|set|agent|after)) ('[^']*'|[^\s,;]*[^\s,;.])")


def train(script: Path, arguments: list[str], folder: Path) -> None:
    """Run the script as `__main__`. Each algorithm that it builds trains once and replaces the last checkpoint."""
    tempfile.tempdir = str(folder)
    with open(folder / "train.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    import ray
    from ray.rllib.algorithms import Algorithm, AlgorithmConfig
    from ray.rllib.examples import utils

    # With no workers there is nothing to run on a cluster, but asking for no results would start one.
    ray.get, ray.wait = lambda nothing, **_: list(nothing), lambda *_, **__: ([], [])
    ray.put, ray.init = lambda value: value, None
    real_build, real_train = AlgorithmConfig.build_algo, Algorithm.train

    def build(config):
        config = config.copy(copy_frozen=False).debugging(seed=0)
        config.env_runners(num_env_runners=0, num_envs_per_env_runner=1, rollout_fragment_length="auto")
        config.evaluation(
            evaluation_interval=None, evaluation_num_env_runners=0, evaluation_parallel_to_training=False
        )
        config.training(
            train_batch_size=128, train_batch_size_per_learner=128, minibatch_size=32, num_epochs=1
        )
        return real_build(config)

    def train_once(algorithm):
        real_train(algorithm)
        shutil.rmtree(folder / "checkpoint", ignore_errors=True)
        algorithm.save(str(folder / "checkpoint"))
        return {"env_runners": {"episode_return_mean": float("inf")}}

    def experiment(config, args, **_):
        if args.old_api_stack:
            config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        train_once(build(config))
        kept = shutil.copytree(folder / "checkpoint", tempfile.mkdtemp(), dirs_exist_ok=True)
        best = SimpleNamespace(checkpoint=SimpleNamespace(path=kept))
        return SimpleNamespace(get_best_result=lambda: best)

    AlgorithmConfig.build, Algorithm.train = build, train_once
    utils.run_rllib_example_script_experiment = experiment
    text = script.read_text()
    sys.argv = [str(script), *arguments]
    if script.parent.name == "multi_agent" or "multi_agent" in script.stem:
        sys.argv.append("--num-agents=2")
    if "--num-episodes-human-play" in text:
        sys.argv.append("--num-episodes-human-play=0")
    try:
        runpy.run_path(str(script), run_name="__main__")
        (folder / "trained").touch()
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(0)


def follow(script: Path, folder: Path, *command: object) -> tuple[list[str], str | None]:
    """Run a command, adding what its refusals ask for. Return those options, and the error if one remains."""
    options: list[str] = []
    while True:
        result = run_cli(*command, *shlex.split(" ".join(options)), cwd=folder)
        with open(folder / "commands.log", "a") as log:
            print("$", *command, *options, f"\n{result.stdout}{result.stderr}", file=log)
        if result.returncode == 0:
            return options, None
        advised = []
        for line in result.stderr.splitlines():
            if not line.lstrip().startswith(("Or ", "Or,", "The others convert")):
                line = line.replace("--code model.py", f"--code {shlex.quote(str(script))}")
                advised += [" ".join(found) for found in ADVICE.findall(line)]
        new = [
            item for item in dict.fromkeys(advised) if item not in options and not item.split()[1].isupper()
        ]
        if not new:
            return options, (result.stderr or result.stdout).strip().splitlines()[0][:200]
        options += new


def act(artifact: Path) -> list[str]:
    """POST /act once for each policy, and return their names."""
    policies = read_spec(artifact).policies
    with serving(artifact) as server:
        for name, policy in policies.items():
            observation = sample(policy.observation_space, np.random.default_rng(0))
            plain = json.loads(json.dumps(observation, default=np.ndarray.tolist))
            assert "action" in server.act(policy=name, observation=plain, state=None)
    return list(policies)


def outcome(script: Path, arguments: list[str], processes) -> tuple[list[str], str, str]:
    """Return the options that the script's checkpoint needed, how it ended, and a detail."""
    folder = BUILD / "".join([script.stem, *arguments])
    if script.stem in DOWNLOADS:
        return [], "does not run here", "it downloads a game"
    if not (folder / "trained").exists():
        folder.mkdir(parents=True, exist_ok=True)
        trainer = processes.Process(target=train, args=(script, arguments, folder))
        trainer.start()
        trainer.join()
    if not (folder / "trained").exists():
        return (
            [],
            "does not run here",
            (folder / "train.log").read_text().strip().splitlines()[-1].split(" (")[0],
        )
    (folder / "commands.log").unlink(missing_ok=True)
    options, error = follow(script, folder, "convert", "checkpoint", "-o", "artifact", "--overwrite")
    if error:
        return options, "FAILED to convert", error
    more, error = follow(script, folder, "verify", "artifact", "--against", "checkpoint")
    options += [f"(verify: {item})" for item in more]
    if error:
        return options, "FAILED to verify", error
    return options, "verified and served", ", ".join(act(folder / "artifact"))


def main() -> None:
    groups = ("connectors", "rl_modules", "multi_agent")
    scripts = {path.stem: path for group in groups for path in sorted((EXAMPLES / group).glob("[a-z]*.py"))}
    # RLlib then logs under BUILD, takes loopback for its address, and opens no window.
    os.environ.update(HOME=str(BUILD), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", DISPLAY="")
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["ray.rllib.algorithms.ppo", "ray.rllib.examples.utils", "torch._dynamo"]
    )
    counts = collections.Counter()
    print("| Script | Options | Outcome |\n| --- | --- | --- |")
    for name in sys.argv[1:] or scripts:
        stem, *arguments = name.split()
        script = scripts[stem]
        options, end, detail = outcome(script, arguments, processes)
        counts[end] += 1
        shown = " ".join(options).replace(str(script), "SCRIPT") or "none"
        print(f"| {name} | {shown} | {end}: {detail} |", flush=True)
    print(", ".join(f"{count} {end}" for end, count in counts.items()))
    sys.exit(any(end.startswith("FAILED") for end in counts))


if __name__ == "__main__":
    main()
