"""The other Pythons on this machine."""

import os
import shutil
from pathlib import Path

PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")


def installed_python(version):
    """The interpreter of a version such as "3.7", from pyenv or else the PATH, or None."""
    return next(PYENV.glob(f"versions/{version}.*/bin/python"), None) or shutil.which(f"python{version}")
