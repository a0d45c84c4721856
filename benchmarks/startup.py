"""From a new process to the first action, and to a converted artifact, against RLlib's shortest route."""

import tempfile
from pathlib import Path

from benchmarks.processes import medians, run_once

CHECKPOINT = Path(__file__).resolve().parents[1] / "examples" / "cartpole-checkpoint"
MODULE = CHECKPOINT / "learner_group" / "learner" / "rl_module" / "default_policy"
RLLIB = """
import sys, torch
sys.modules["tensorflow"] = None  # RLlib would import it for nothing, which doubles its time.
from ray.rllib.core.rl_module.rl_module import RLModule
RLModule.from_checkpoint(sys.argv[1]).forward_inference({"obs": torch.zeros(1, 4)})["action_dist_inputs"].argmax()
"""
LOAD = "import sys, rlexport; rlexport.load(sys.argv[1]).act([0, 0, 0, 0])"


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        artifact = Path(scratch, "cartpole")
        convert = ["-m", "rlexport", "convert", CHECKPOINT, "-o", artifact, "--overwrite"]
        run_once(*convert)
        costs = medians(
            {
                "RLModule.from_checkpoint, one action": ["-c", RLLIB, MODULE],
                "rlexport.load, one action": ["-c", LOAD, artifact],
                "rlexport convert": convert,
                "rlexport --help": ["-m", "rlexport", "--help"],
            },
            rounds=5,
        )
    reference = next(iter(costs.values())).seconds
    for name, cost in costs.items():
        print(f"{name:38} {cost.seconds:6.2f} s {cost.megabytes:6.0f} MB {reference / cost.seconds:6.1f}x")


if __name__ == "__main__":
    main()
