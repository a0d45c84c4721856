"""The torch engine on a GPU, against eager torch on the same GPU and ONNX Runtime on the CPU.

Run it as `python -m benchmarks.gpu`. Every time is from NumPy observations to actions on the host.
`--device cpu` only shows that the script works.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch

import rlexport
from benchmarks import networks
from rlexport.runtime.engines.gpus import find_gpu
from rlexport.runtime.engines.on_torch.cuda import tf32
from rlexport.runtime.probes import TOLERANCE, row_differences
from rlexport.runtime.timing import step_call, time_calls, timed_batch

SIZES = (1, 4, 16, 64, 256, 1024, 4096)
TARGETS = {1: 3, 4096: 1}  # The least ratio to eager torch, by batch size.
ROUNDS = 3


def eager_call(network, observations, device):
    """Return one step in eager torch. Like a server, it takes the state from the host and gives it back."""
    state = network.initial_state(len(observations))

    @torch.inference_mode()
    def call():
        logits, *after = network(*[part.to(device) for part in (torch.from_numpy(observations), *state)])
        state[:] = [part.cpu() for part in after]
        return logits.argmax(-1).cpu().numpy(), logits

    return call


def first_logits(policy, observations):
    runner = policy._runner
    return runner.run(runner.prepare(observations)).dist_inputs


def median_microseconds(calls, seconds):
    """Time the calls in turns, so that a busy moment hits all alike. The first round only warms them."""
    rounds = [
        [statistics.median(time_calls(call, seconds / ROUNDS)) * 1e6 for call in calls]
        for _ in range(ROUNDS + 1)
    ]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def measure(name, folder, options):
    """Yield one model's result at each batch size."""
    network = networks.build(name, folder / name).to(options.device)
    ours = rlexport.load(folder / name, engine="torch", device=options.device, precision=options.precision)
    on_cpu = rlexport.load(folder / name)
    for size in options.sizes:
        (observations,) = timed_batch(ours, size)
        eager, logits = eager_call(network, observations, options.device), first_logits(ours, observations)
        references = first_logits(on_cpu, observations), eager()[1].cpu().numpy()
        engine, plain = median_microseconds([step_call(ours, size), eager], options.seconds)
        # Apart, since each framework's threads go on spinning after a call, and would slow the other's.
        (cpu,) = median_microseconds([step_call(on_cpu, size)], options.seconds)
        yield {
            "model": name,
            "batch": size,
            "engine_us": engine,
            "eager_us": plain,
            "cpu_us": cpu,
            "ratio": plain / engine,
            "difference": max(float(row_differences(logits, other).max()) for other in references),
        }


def beats_cpu_from(rows):
    """Return the smallest batch size from which the engine is always quicker than the CPU, or None."""
    last_loss = max((row["batch"] for row in rows if row["engine_us"] >= row["cpu_us"]), default=0)
    return min((row["batch"] for row in rows if row["batch"] > last_loss), default=None)


def show(row):
    target = TARGETS.get(row["batch"])
    verdict = f"target {target}x: {'met' if row['ratio'] >= target else 'missed'}" if target else ""
    line = "{model:5}{batch:6}{engine_us:10.0f}{eager_us:10.0f}{ratio:8.2f}x{cpu_us:10.0f}{difference:12.1e}"
    print(line.format(**row), verdict, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--models", nargs="+", choices=networks.NETWORKS, default=list(networks.NETWORKS))
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--seconds", type=float, default=0.6, help="for each measurement")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args()
    hardware = "the CPU" if options.device == "cpu" else find_gpu(options.device).name
    print(f"torch {torch.__version__} on {hardware}, {options.precision}. Median microseconds for a batch.")
    print(f"model{'batch':>6}{'engine':>10}{'eager':>10}{'faster':>9}{'CPU':>10}{'difference':>12}")
    rows, break_even = [], {}
    with tempfile.TemporaryDirectory() as folder, tf32(False):  # Eager torch gets full float32 too.
        for name in options.models:
            for row in measure(name, Path(folder), options):
                show(row)
                rows.append(row)
            break_even[name] = size = beats_cpu_from([row for row in rows if row["model"] == name])
            verdict = f"from batch {size}" if size else "at none of these sizes"
            print(f"{name}: the torch engine on {hardware} beats ONNX Runtime on the CPU {verdict}")
    if options.json:
        options.json.write_text(
            json.dumps({"hardware": hardware, "rows": rows, "beats_cpu_from": break_even})
        )
    if options.precision == "float32" and max(row["difference"] for row in rows) > TOLERANCE:
        sys.exit(f"The engine's logits differ from eager torch's or ONNX Runtime's by more than {TOLERANCE}.")


if __name__ == "__main__":
    try:
        main()
    except rlexport.Error as error:
        sys.exit(f"Nothing more was measured. {error}")
