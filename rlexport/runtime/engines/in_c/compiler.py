"""The machine's C compiler."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from rlexport.errors import Error, brief

# Contraction only fuses a product with its sum, which drops one rounding. Nothing here reorders arithmetic.
_FLAGS = ("-std=c99", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fwrapv")
# gcc would otherwise read a layer's weights out of order, which is slower. clang ignores this.
_IN_ORDER = "--param=unroll-jam-max-unroll=0"
_NATIVE = {"x86_64": ["-march=native"], "aarch64": ["-mcpu=native"]}


def find_compiler() -> list[str]:
    """Return the command in $CC, or else `cc`."""
    command = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(command[0]):
        raise Error(
            "needs-extra",
            f"There is no C compiler {brief(command[0])}. Install gcc or clang, or name yours in the variable CC.",
        )
    return command


def compile_c(output: Path, *arguments: str | Path) -> None:
    """Compile and link, for this processor."""
    command = [
        *find_compiler(),
        *_FLAGS,
        _IN_ORDER,
        *_NATIVE.get(platform.machine(), []),
        *arguments,
        "-o",
        output,
        "-lm",
    ]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Error(
            "unsupported",
            f"The C compiler failed: {brief(done.stderr.strip(), 500)}. Name gcc or clang in the variable CC.",
        )
