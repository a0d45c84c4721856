"""Running the training scripts in this folder."""

import os
import subprocess
import sys
from pathlib import Path

from tests.cases import CASES

HERE = Path(__file__).parent


def train(script, folder, *arguments, tensorflow=False):
    """Run a script in a folder, which is its home too, and return the folder."""
    environment = {
        "HOME": str(folder),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "models", CASES.with_name("make")])),
        "TF_USE_LEGACY_KERAS" if tensorflow else "RLLIB_TEST_NO_TF_IMPORT": "1",
    }
    command = [sys.executable, HERE / script, *arguments]
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return folder
