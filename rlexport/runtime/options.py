"""The options of everything that runs a policy."""

import re
from dataclasses import dataclass

from rlexport.errors import Error, brief
from rlexport.options import Options, option, read_size, require_choice
from rlexport.runtime.engines.registry import ENGINES

PRECISIONS = ("float32", "tf32", "float16", "bfloat16", "int8")


@dataclass(frozen=True)
class EngineOptions(Options):
    engine: str = option("auto", f"auto, or one of {', '.join(ENGINES)}.", "NAME", has_variable=True)
    device: str = option(
        "cpu",
        "auto, cpu, cuda or cuda:N. auto takes a GPU that works, else the CPU; cuda never falls back.",
        "DEVICE",
        has_variable=True,
    )
    threads: int | None = option(
        None,
        "CPU threads for one batch. By default it goes by the usable cores.",
        "N",
        has_variable=True,
        low=1,
        high=1024,
    )
    precision: str = option(
        "float32",
        "float32. int8 on the CPU, and tf32, float16 or bfloat16 with the torch engine, change the answers a little.",
        "NAME",
        has_variable=True,
    )
    gpu_memory: str | None = option(
        None,
        "A cap on the GPU memory that this process takes, such as 2GiB, 500MB or 25%.",
        "SIZE",
        has_variable=True,
    )
    worker: int = 0  # Which of several processes this is, so that they spread over the GPUs.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("engine", self.engine, ("auto", *ENGINES))
        require_choice("precision", self.precision, PRECISIONS)
        if not isinstance(self.device, str) or not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4})?", self.device):
            raise Error(
                "bad-argument",
                f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N' for GPU N, not {brief(self.device)}.",
            )
        if self.precision != "float32" and self.engine not in ("auto", *self.offering):
            raise Error(
                "bad-argument",
                f"Only the {self.offering[0]} engine offers {self.precision}; {self.engine} runs in float32.",
            )
        if self.needs_cpu and self.device.startswith("cuda"):
            what = "int8" if self.precision == "int8" else f"The {self.engine} engine"
            raise Error("bad-argument", f"{what} runs only on the CPU, and not on {self.device}.")
        if self.gpu_memory is not None:
            read_cap(self.gpu_memory, total=1)

    @property
    def offering(self) -> list[str]:
        """The engines that have the precision."""
        return [name for name, item in ENGINES.items() if self.precision in ("float32", *item.precisions)]

    @property
    def needs_cpu(self) -> bool:
        return self.precision == "int8" or (self.engine != "auto" and ENGINES[self.engine].gpu_rank is None)


def read_cap(text: str, total: int) -> int:
    """Return the bytes that a size such as 2GiB or 25% allows, on a GPU with `total` bytes."""
    if (size := read_size(text, total)) is not None:
        return min(total, size)
    raise Error(
        "bad-argument",
        f"gpu_memory must be a size or a share of the GPU, such as 2GiB, 500MB or 25%, not {brief(text)}.",
    )
