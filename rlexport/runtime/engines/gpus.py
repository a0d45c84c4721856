"""Asking NVIDIA's driver which GPUs there are. It takes no framework, so `auto` decides quickly."""

import ctypes
import os
from typing import NamedTuple

from rlexport.errors import Error, brief
from rlexport.runtime.options import read_cap

DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"

_NO_DRIVER = "There is no NVIDIA driver here: install one, or start the container with `--gpus all`"
_STALE_DRIVER = (
    "The NVIDIA driver's library and kernel module differ in version: reboot, or reinstall the driver"
)
_STUB = 34  # The toolkit's stand-in for the driver.
_NO_GPU = 100
# By CUresult.
_FAULTS = {
    2: "The NVIDIA driver has no memory to start with: end what else uses the GPU, or raise `ulimit -v`",
    3: "CUDA can't start in a process forked from one that used it: use the `spawn` start method",
    _STUB: _NO_DRIVER,
    _NO_GPU: "The NVIDIA driver finds no GPU: check nvidia-smi, or start the container with `--gpus all`",
    803: _STALE_DRIVER,
    804: _STALE_DRIVER,
}


class NoGpuError(Error):
    """The machine has no GPU, or shows this process none. Unlike a broken driver, that is nothing to mend."""


class Gpu(NamedTuple):
    number: int
    name: str
    memory: int

    @property
    def device(self) -> str:
        return f"cuda:{self.number}"

    def cap(self, gpu_memory: str | None) -> int | None:
        """Return the bytes that the user allows on this GPU."""
        return None if gpu_memory is None else read_cap(gpu_memory, self.memory)


def list_gpus() -> list[Gpu]:
    """Return at least one GPU, or raise an error that says why there is none."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        raise _no_device(_NO_DRIVER, NoGpuError) from None
    count = ctypes.c_int()
    _check(driver.cuInit(0))
    _check(driver.cuDeviceGetCount(ctypes.byref(count)))
    _check(0 if count.value else _NO_GPU)
    gpus = []
    for number in range(count.value):
        handle, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
        _check(driver.cuDeviceGet(ctypes.byref(handle), number))
        _check(driver.cuDeviceGetName(name, len(name), handle))
        _check(driver.cuDeviceTotalMem_v2(ctypes.byref(memory), handle))
        gpus.append(Gpu(number, name.value.decode(errors="replace"), memory.value))
    return gpus


def find_gpu(device: str, worker: int = 0) -> Gpu:
    """Return the GPU that `cuda:N` names. For plain `cuda`, workers take the GPUs in turn."""
    gpus = list_gpus()
    number = int(device.partition(":")[2] or worker % len(gpus))
    if number >= len(gpus):
        known = ", ".join(f"{gpu.device} ({gpu.name})" for gpu in gpus)
        raise Error("no-device", f"There is no GPU {device}: choose from {known}.")
    return gpus[number]


def install_advice(command: str) -> str:
    """Say how to get an engine other than torch onto a GPU.

    pip puts the libraries of CUDA 12 and 13 at the same paths, so a second framework can break the first.
    """
    return (
        "use --engine torch or --device cpu, or in a new environment with no other GPU framework, whose CUDA "
        f"libraries this would overwrite, run `{command}`."
    )


def _check(result: int) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if result == _NO_GPU and visible is not None:
        raise _no_device(f"CUDA_VISIBLE_DEVICES={brief(visible)} leaves no GPU visible: unset it", NoGpuError)
    if result:
        fault = _FAULTS.get(result, f"The NVIDIA driver fails with CUDA error {result}: check nvidia-smi")
        raise _no_device(fault, NoGpuError if result in (_STUB, _NO_GPU) else Error)


def _no_device(cause_and_cure: str, kind: type[Error]) -> Error:
    return kind("no-device", f"{cause_and_cure}, or use --device cpu.")
