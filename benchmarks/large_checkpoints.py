"""Time and peak memory of `rlexport convert` as checkpoints grow.

The checkpoints hold random weights and nothing else. That is the hard case: optimizer state is never copied.
"""

import itertools
import multiprocessing
import pickle
import shutil
import tempfile
from pathlib import Path

from benchmarks.processes import medians

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "cartpole-checkpoint"
WIDTH = 1250
MEGABYTES_PER_DEPTH = 2 * 4 * WIDTH**2 / 1e6  # An actor's layer and a critic's.


def layers(depth: int, outputs: int):
    import numpy as np

    random = np.random.default_rng(outputs)
    for inputs, width in itertools.pairwise([4, *[WIDTH] * depth, outputs]):
        yield random.standard_normal((width, inputs), np.float32) / inputs**0.5, np.zeros(width, np.float32)


def write_module(folder: Path, depth: int) -> None:
    shutil.copytree(EXAMPLE, folder)
    weights = {}
    for branch, head, outputs in (("actor", "pi", 2), ("critic", "vf", 1)):
        names = [*(f"encoder.{branch}_encoder.net.mlp.{2 * at}" for at in range(depth)), f"{head}.net.mlp.0"]
        for name, (kernel, bias) in zip(names, layers(depth, outputs), strict=True):
            weights |= {f"{name}.weight": kernel, f"{name}.bias": bias}
    (folder / "learner_group/learner/rl_module/default_policy/module_state.pkl").write_bytes(
        pickle.dumps(weights, 5)
    )


def write_single_file(folder: Path, depth: int) -> None:
    """A pickle inside a pickle, with TensorFlow's kernels, which must be transposed."""
    weights = {}
    for hidden, head, outputs in (("fc", "fc_out", 2), ("fc_value", "value_out", 1)):
        names = [*(f"{hidden}_{at + 1}" for at in range(depth)), head]
        for name, (kernel, bias) in zip(names, layers(depth, outputs), strict=True):
            weights |= {f"default_policy/{name}/kernel": kernel.T.copy(), f"default_policy/{name}/bias": bias}
    folder.mkdir()
    worker = pickle.dumps({"filters": {}, "state": {"default_policy": weights}}, 5)
    (folder / "checkpoint-1").write_bytes(pickle.dumps({"worker": worker}, 3))


def main() -> None:
    for write, megabytes in itertools.product((write_module, write_single_file), (50, 100, 200, 400)):
        depth = round(megabytes / MEGABYTES_PER_DEPTH) + 1
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "checkpoint")
            # In a process of its own: a child's peak memory starts from its parent's.
            writer = multiprocessing.Process(target=write, args=(folder, depth))
            writer.start()
            writer.join()
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6
            options = [
                "--env",
                "CartPole-v1",
                "--set",
                f"model.fcnet_hiddens={[WIDTH] * depth}",
                "--overwrite",
            ]
            command = ["-m", "rlexport", "convert", folder, "-o", Path(scratch, "artifact"), *options]
            cost = medians({"convert": command}, rounds=3)["convert"]
        layout = write.__name__.removeprefix("write_")
        print(
            f"{layout:12} {size:4.0f} MB {cost.seconds:6.2f} s {cost.megabytes:6.0f} MB {cost.megabytes / size:5.2f}x"
        )


if __name__ == "__main__":
    main()
