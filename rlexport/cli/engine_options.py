"""The options that every command that runs a policy shares. Their defaults stand in each command."""

from typing import Annotated

from typer import Option

EngineOption = Annotated[
    str,
    Option(
        "--engine",
        envvar="RLEXPORT_ENGINE",
        metavar="NAME",
        help="auto, onnxruntime, torch or tensorflow.",
    ),
]
DeviceOption = Annotated[
    str,
    Option(
        "--device",
        envvar="RLEXPORT_DEVICE",
        metavar="DEVICE",
        help="auto, cpu, cuda or cuda:N. auto takes a GPU that works, else the CPU; cuda never falls back.",
    ),
]
ThreadsOption = Annotated[
    int | None,
    Option(
        "--threads",
        envvar="RLEXPORT_THREADS",
        metavar="N",
        min=1,
        help="CPU threads for one batch. By default, the cores that this process may use.",
    ),
]
PrecisionOption = Annotated[
    str,
    Option(
        "--precision",
        envvar="RLEXPORT_PRECISION",
        metavar="NAME",
        help="float32, or with the torch engine tf32, float16 or bfloat16, which change the answers a little.",
    ),
]
GpuMemoryOption = Annotated[
    str | None,
    Option(
        "--gpu-memory",
        envvar="RLEXPORT_GPU_MEMORY",
        metavar="SIZE",
        help="A cap on the GPU memory that this process takes, such as 2GiB, 500MB or 25%.",
    ),
]
