"""Where an export's files go, on a disk or in a store."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from rlexport.errors import Error
from rlexport.storage.atomic import new_files
from rlexport.storage.stores import Location, Place
from rlexport.storage.uploading import uploaded_files


def staged_files(
    folder: Place, names: Sequence[str], overwrite: bool
) -> tuple[list[Place], AbstractContextManager[list[Path]]]:
    """Return the files' places, and a block that yields local paths to write. They take those places if it succeeds."""
    places = [folder / name for name in names]
    for place in places:
        if place.is_dir():
            raise Error("exists", f"{place} is a folder. Choose another output with -o.")
        if not overwrite and (place.exists() if isinstance(place, Location) else os.path.lexists(place)):
            raise Error(
                "exists", f"{place} exists. Replace it with --overwrite, or choose another output with -o."
            )
    if isinstance(folder, Location):
        return places, uploaded_files([folder / name for name in names])
    return places, new_files([folder / name for name in names])
