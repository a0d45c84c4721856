"""The torch engine on a GPU, against eager torch on the same GPU and ONNX Runtime on the CPU.

Run it as `python -m benchmarks.gpu`. Every time is from NumPy observations to actions on the host.
`--device cpu` only rehearses the script.
"""

import argparse
import sys
import tempfile

import numpy as np

import rlexport
from benchmarks import models
from rlexport.runtime.engines.gpus import find_gpu
from rlexport.runtime.probes import TOLERANCE, row_differences
from rlexport.runtime.timing import sample_batch, step_call, time_calls

SIZES = (1, 4, 16, 64, 256, 1024, 4096)
TARGETS = {1: 3, 4096: 1}


def eager_call(module, observations, device):
    """RLlib's own module. Like a server, it takes the state from the host and gives it back."""
    import torch

    initial = module.get_initial_state()
    state = {name: part.cpu().repeat(len(observations), 1, 1) for name, part in initial.items()}

    @torch.inference_mode()
    def call():
        nonlocal state
        batch = torch.from_numpy(observations).to(device)
        if state:
            given = {name: part.to(device) for name, part in state.items()}
            outputs = module.forward_inference({"obs": batch[:, None], "state_in": given})
            state = {name: part.cpu() for name, part in outputs["state_out"].items()}
            logits = outputs["action_dist_inputs"][:, 0]
        else:
            logits = module.forward_inference({"obs": batch})["action_dist_inputs"]
        return logits.argmax(-1).cpu().numpy(), logits

    return call


def first_logits(policy, observations):
    runner = policy._runner
    state = [np.repeat(part[None], len(observations), axis=0) for part in runner.initial_state.arrays]
    return runner.run_batch([observations, *state], False, False).dist_inputs


def compare(name, folder, options):
    """Prints one model's rows. Gives whether the answers agreed at every size."""
    artifact = models.artifact(name, folder)
    ours = rlexport.load(artifact, engine="torch", device=options.device, precision=options.precision)
    on_cpu, module = rlexport.load(artifact), models.rllib_module(name).to(options.device)
    agreed, wins_from = True, None
    for size in options.sizes:
        (observations,) = sample_batch(ours, size)
        eager, logits = eager_call(module, observations, options.device), first_logits(ours, observations)
        references = first_logits(on_cpu, observations), eager()[1].cpu().numpy()
        gap = max(row_differences(logits, reference).max() for reference in references)
        agreed &= gap <= TOLERANCE or options.precision != "float32"
        calls = step_call(ours, size), eager, step_call(on_cpu, size)
        for call in calls:
            time_calls(call, options.seconds / 5)
        engine, plain, cpu = (np.median(time_calls(call, options.seconds)) * 1e6 for call in calls)
        wins_from = (wins_from or size) if engine < cpu else None
        aim = (
            f"aim {TARGETS[size]}x: {'met' if plain / engine >= TARGETS[size] else 'missed'}"
            if size in TARGETS
            else ""
        )
        print(
            f"{name:5}{size:6}{engine:12.0f}{plain:12.0f}{plain / engine:8.2f}x{cpu:12.0f}{gap:12.1e}  {aim}"
        )
    verdict = f"from batch {wins_from}" if wins_from else "at none of these sizes"
    print(f"{name}: the torch engine on {ours.device} beats ONNX Runtime on the CPU {verdict}")
    return agreed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--seconds", type=float, default=1, help="for each measurement")
    options = parser.parse_args()
    hardware = "the CPU" if options.device == "cpu" else find_gpu(options.device).name

    import torch

    from rlexport.runtime.engines.on_torch.cuda import tf32

    print(f"torch {torch.__version__} on {hardware}, {options.precision}. Median microseconds for a batch.")
    print(f"model{'batch':>6}{'engine':>12}{'eager':>12}{'faster':>9}{'CPU':>12}{'difference':>12}")
    with tempfile.TemporaryDirectory() as folder, tf32(False):  # Eager torch gets full float32 too.
        agreed = [compare(name, folder, options) for name in options.models]
    if not all(agreed):
        sys.exit(f"The engine's logits differ from RLlib's or ONNX Runtime's by more than {TOLERANCE}.")


if __name__ == "__main__":
    try:
        main()
    except rlexport.Error as error:
        sys.exit(f"Nothing more was measured. {error}")
