"""A local copy of a folder in a store that someone is still writing to."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rlexport.errors import Error
from rlexport.storage.archives import place_below
from rlexport.storage.atomic import new_files
from rlexport.storage.stores import Entry, Location, require_within_limits


class SyncedFolder:
    """Downloads only what has changed. A file keeps the store's time, so that it is the same in every copy."""

    def __init__(self, source: Location, folder: Path, is_wanted: Callable[[str], bool]) -> None:
        self.source, self.folder, self._is_wanted = source, folder, is_wanted
        self._copied: dict[str, Entry] = {}

    def update(self) -> set[Path]:
        """Bring the copy up to date. Return the files that changed meanwhile, and so may not fit their neighbours."""
        files = self._list()
        if "" in files:
            raise Error("bad-argument", f"{self.source!r} is a file. Give a folder.")
        for name in self._copied.keys() - files.keys():
            self._remove(name)
        changed = {name: entry for name, entry in files.items() if self._copied.get(name) != entry}
        require_within_limits(self.source, [entry.size for entry in files.values()])
        for name, entry in changed.items():
            with suppress(_Gone), new_files([place_below(self.folder, name)]) as (stage,):
                if not (self.source / name).download(stage):
                    raise _Gone
                if entry.modified:
                    os.utime(stage, (entry.modified, entry.modified))
            self._copied[name] = entry
        if changed:
            self._date_folders(files)
        differences = files.items() ^ self._list().items() if changed else set()
        return {place_below(self.folder, name) for name, _ in differences}

    def _date_folders(self, files: dict[str, Entry]) -> None:
        """Give each folder the time of its newest file. A checkpoint is known by its folders' times too."""
        times: dict[Path, float] = {}
        for name, entry in files.items():
            for folder in place_below(self.folder, name).relative_to(self.folder).parents:
                times[folder] = max(entry.modified, times.get(folder, 0))
        for folder, time in times.items():
            with suppress(FileNotFoundError):
                os.utime(self.folder / folder, (time, time))

    def _list(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.source.files().items() if self._is_wanted(name)}

    def _remove(self, name: str) -> None:
        path = place_below(self.folder, name)
        path.unlink(missing_ok=True)
        del self._copied[name]
        with suppress(OSError):  # It stops at the first folder that holds something.
            for folder in path.relative_to(self.folder).parents:
                (self.folder / folder).rmdir()


class _Gone(Exception):
    """A file was deleted after it was listed."""
