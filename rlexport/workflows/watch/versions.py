"""The numbered versions of one model, in the folder that `serve` reads."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

from msgspec import UNSET

from rlexport.errors import Error
from rlexport.formats.artifact import Artifact, is_artifact, read_spec, staged
from rlexport.formats.folders import find_versions, read_pin, version_number
from rlexport.formats.spec import SPEC_FILE, network_id
from rlexport.storage.stores import Location, Place, files_below, is_outage, names_in
from rlexport.workflows.watch.state_store import StateStore

_log = logging.getLogger("rlexport.watch")


class Versions:
    """Publishes and prunes one model's versions.

    The state store has each version that was written here: its artifact's id, Tune's metrics, and its state.
    """

    def __init__(self, folder: Place, store: StateStore) -> None:
        if is_artifact(folder) or is_artifact(folder.parents[0]) or folder.is_file():
            raise Error(
                "exists",
                f"{folder} can't hold versions, as a file or an artifact is there. Choose another -o.",
            )
        self._folder, self._store, self._written = folder, store, store.every("version")
        self._settle()

    def newest(self) -> Place | None:
        """Return the model's highest version, including ones that this watcher did not publish."""
        return next(iter(find_versions(self._folder).values()), None)

    def tune_metrics(self, version: Place) -> dict[str, float]:
        """Return Tune's metrics for a version. Of someone else's, only the score in its spec is known."""
        if self._is_ours(version.name):
            return dict(self._written[version.name]["metrics"])
        source = read_spec(version).source
        return {} if source.metric is UNSET or source.score is UNSET else {source.metric: source.score}

    def has_had(self, artifact: Artifact) -> bool:
        """Return whether this watcher has published the artifact before.

        A version of format 1 is recorded under the hash of its weights and graphs alone.
        """
        self._settle()
        ids = artifact.id, network_id(read_spec(artifact.path).files)
        return any(entry["id"] in ids and entry["state"] != "failed" for entry in self._written.values())

    def publish(self, artifact: Artifact, metrics: dict[str, float]) -> Place:
        """Copy an artifact in as the next version, and return its folder.

        A number is never used twice, so a client that names one always means the same artifact.
        """
        self._settle()
        taken = [label for label, entry in self._written.items() if entry["state"] != "failed"]
        taken += names_in(self._folder)
        label = str(max((number[0] for number in map(version_number, taken) if number), default=0) + 1)
        self._written[label] = {"id": artifact.id, "metrics": metrics}
        self._mark(label, "planned")
        try:
            self._store.save()
            with staged(self._folder / label, overwrite=False) as stage:
                shutil.copytree(artifact, stage, dirs_exist_ok=True)
        except BaseException:
            with suppress(Error):  # In an outage it stays planned, until the store tells.
                self._settle()
            raise
        self._mark(label, "published")
        return self._folder / label

    def prune(self, keep: int, trash: Path) -> None:
        """Remove all but the newest `keep` of this watcher's versions.

        A version stays if it is pinned, or if anyone has changed it or added to it.
        """
        ours = sorted(
            (label for label, entry in self._written.items() if entry["state"] == "published"), key=int
        )
        present = names_in(self._folder)
        for label in [label for label in ours if label in present][:-keep]:
            if label in read_pin(self._folder, list(map(str, find_versions(self._folder)))):
                continue
            if not self._is_untouched(label):
                _log.warning("%s was changed by someone else, so it stays.", self._folder / label)
                self._mark(label, "disowned")
                continue
            _remove(self._folder / label, trash)
            self._mark(label, "removed")

    def _settle(self) -> None:
        """Find out what became of the versions that a kill or a failure interrupted."""
        for label, entry in self._written.items():
            if entry["state"] == "planned":
                self._mark(label, "published" if self._is_ours(label) else "failed")

    def _is_ours(self, label: str) -> bool:
        try:
            return label in self._written and read_spec(self._folder / label).id == self._written[label]["id"]
        except Error as error:
            if is_outage(self._folder, error):
                raise
            return False

    def _is_untouched(self, label: str) -> bool:
        version = self._folder / label
        if (isinstance(version, Path) and version.is_symlink()) or not self._is_ours(label):
            return False
        return set(files_below(version)) <= {SPEC_FILE, *read_spec(version).files}

    def _mark(self, label: str, state: str) -> None:
        self._written[label]["state"] = state
        self._store.put("version", label, self._written[label])


def _remove(version: Place, trash: Path) -> None:
    """Delete a version, so that a server never sees half of it."""
    if isinstance(version, Location):
        for name in sorted(version.files(), key=lambda name: name != SPEC_FILE):
            (version / name).remove()
    else:
        shutil.rmtree(shutil.move(version, trash / f"version-{version.name}"))
