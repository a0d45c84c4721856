"""Checking the name of a file that a workflow is to write, before the work that leads to it."""

import os
from pathlib import Path

from rlexport.errors import Error, brief
from rlexport.storage.paths import StrPath, local_path


def output_file(path: StrPath, flag: str, suffixes: tuple[str, ...]) -> Path:
    """Return the absolute path. A file there gets replaced, so the suffix keeps a slip from costing another kind."""
    file = local_path(path, flag).absolute()
    if file.suffix.lower() not in suffixes:
        raise Error(
            "bad-argument",
            f"{flag} takes a file whose name ends in {' or '.join(suffixes)}, not {brief(file.name)}.",
        )
    if file.is_dir():
        raise Error("exists", f"{file} is a folder. Give {flag} another name.")
    folder = next(parent for parent in file.parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Error(
            "io", f"{file} can't be written, as {folder} is no writable folder. Give {flag} another place."
        )
    return file
