"""The experiment that is watched, as local files."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rlexport.exporter.frontends.rllib.tune.locate import CheckpointInfo, list_checkpoints
from rlexport.storage.archives import place_below
from rlexport.storage.fetching import shown_as
from rlexport.storage.stores import Location, Place
from rlexport.storage.syncing import SyncedFolder


class Experiment:
    """One in a store is copied to `scratch`, and each look downloads what has changed."""

    def __init__(self, place: Place, scratch: Path) -> None:
        self._copy: SyncedFolder | None = None
        if isinstance(place, Location):
            self.folder = place_below(scratch / "experiment", place.name)
            self._copy = SyncedFolder(place, self.folder, _is_read)
        else:
            self.folder = place

    def checkpoints(self) -> list[CheckpointInfo] | None:
        """Return the finished checkpoints, or None if there is no experiment yet.

        One that changed during its download is left for the next look, since a mix of two must never be served.
        """
        changing = self._copy.update() if self._copy else set()
        if not self.folder.exists():
            return None
        unsettled = {part for file in changing for part in (file, *file.parents)}
        with self.naming_the_store():
            return [found for found in list_checkpoints(self.folder) if found.path not in unsettled]

    def naming_the_store(self) -> AbstractContextManager[None]:
        return shown_as(self.folder, self._copy.source) if self._copy else nullcontext()


def _is_read(file: str) -> bool:
    """Leave out Tune's logs that grow with every iteration, and that nothing here reads."""
    name = file.rpartition("/")[2]
    return name != "progress.csv" and not name.startswith("events.out.tfevents")
