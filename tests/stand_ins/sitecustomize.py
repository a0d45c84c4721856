"""Faults and GPUs for a real server's processes. Python imports this where its folder is on PYTHONPATH.

An observation that starts with `FATAL` ruins the engines of the process that gets it. On a real GPU it does so
by an assertion on the device, after which CUDA refuses every call. STAND_IN_GPUS=N pretends that there are N
GPUs, and runs their engines on the CPU. STAND_IN_DEAD_MOUNT=FOLDER makes every look into that folder hang.
"""

import os
import threading

from rlexport.runtime.engines import gpus, selection

FATAL = 7777
start_engine, ruined = selection.start_engine, []
stand_ins = [gpus.Gpu(number, "stand-in", 2**30) for number in range(int(os.environ.get("STAND_IN_GPUS", 0)))]


def start_fragile_engine(name, bundle, options, gpu):
    engine = start_engine(name, bundle, options, None if stand_ins else gpu)
    on_real_gpu, run = engine.device != "cpu", engine.run
    engine.device = gpu.device if gpu else "cpu"

    def run_until_ruined(graph, inputs):
        if (inputs[0][:, 0] == FATAL).any():
            if on_real_gpu:
                import torch

                torch.zeros(1, device=gpu.device)[torch.ones(1, dtype=torch.long, device=gpu.device)]
                torch.cuda.synchronize(gpu.device)
            ruined.append(True)
        if ruined:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return run(graph, inputs)

    engine.run = run_until_ruined
    return engine


def hanging(function, folder):
    def call(path=".", *arguments, **options):
        if f"{path}{os.sep}".startswith(folder + os.sep):
            threading.Event().wait()
        return function(path, *arguments, **options)

    return call


selection.start_engine = start_fragile_engine
if dead := os.environ.get("STAND_IN_DEAD_MOUNT"):
    os.stat, os.scandir = hanging(os.stat, dead), hanging(os.scandir, dead)
if stand_ins:
    selection.list_gpus = gpus.list_gpus = lambda: stand_ins
