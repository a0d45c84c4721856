"""Download what `benchmarks.gpu_check` needs on an offline machine: make gpu-wheels"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tomllib

from benchmarks.gpu_check import ROOT, WHEELS

# The machine has these, with their own dependencies.
PRESENT = {
    "numpy",
    "onnx",
    "onnxruntime",
    "pytest",
    "safetensors",
    "torch",
    "ml_dtypes",
    "mpmath",
    "protobuf",
    "sympy",
}
FOR_TESTS = ["gymnasium", "pytest-xdist"]
MOST_BYTES = 50 * 10**6


def project_name(text):
    """Return the name that starts a requirement or a wheel's file name."""
    return re.match(r"[\w.]+(-[a-z][\w.]*)*", text)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="that machine's Python version")
    parser.add_argument(
        "--machine", default=platform.machine(), help="its processor, as `uname -m` prints it"
    )
    options = parser.parse_args()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [item for item in dependencies if project_name(item) not in PRESENT] + FOR_TESTS
    folder = WHEELS.with_name(options.python)
    shutil.rmtree(folder, ignore_errors=True)  # Two versions of a package would be unpacked over each other.
    platforms = [f"--platform={tag}_{options.machine}" for tag in ("manylinux_2_28", "manylinux2014")]
    download = [
        "download",
        "--quiet",
        "--only-binary=:all:",
        f"--python-version={options.python}",
        *platforms,
    ]
    subprocess.run([sys.executable, "-m", "pip", *download, "--dest", folder, *wanted], check=True)
    for wheel in folder.iterdir():
        if project_name(wheel.name) in PRESENT:
            wheel.unlink()
    size = sum(wheel.stat().st_size for wheel in folder.iterdir())
    print(f"{folder} holds {size / 1e6:.0f} MB of wheels. Copy it along with the checkout.")
    if size > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES // 10**6} MB.")


if __name__ == "__main__":
    main()
