"""From whatever names an artifact (a folder, a folder of versions, an archive or a URL) to one local artifact."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rlexport.errors import Error, listing
from rlexport.formats.artifact import check_files, is_artifact, read_spec
from rlexport.formats.folders import Folder, find_models, find_versions, read_pin
from rlexport.formats.spec import SPEC_FILE, TRAINING_FILE
from rlexport.storage.archives import archive_stem
from rlexport.storage.fetching import fetched, nothing_at, shown_as, source_place
from rlexport.storage.paths import StrPath
from rlexport.storage.stores import Location, is_outage, require_within_limits


@contextmanager
def fetched_artifact(source: StrPath, *, training: bool = False) -> Iterator[Path]:
    """Yield an artifact's local folder. Of a folder of versions, it is the one that `serve` would answer with.

    That is the pin's version with the largest share, or else the newest whose files are intact. From a store only
    that version is downloaded, and its training weights only with `training`.
    """
    place = source_place(source)
    with ExitStack() as stack:
        if isinstance(place, Location) and (stored := _stored_candidates(place)):
            yield _first_intact(stored, stack, training)
        else:
            root = stack.enter_context(fetched(source))
            versions = _candidates(root)
            yield _first_intact(versions, stack, training) if versions else root


def download_artifact(source: Location, folder: Path, *, training: bool = False) -> None:
    """Copy the spec and the files that it lists. Reading them tells whether they are all there, and match."""
    if not (source / SPEC_FILE).download(folder / SPEC_FILE):
        raise nothing_at(source / SPEC_FILE)
    files = read_spec(folder).files
    require_within_limits(source, [file.size for file in files.values()])
    for name in files:
        if training or name != TRAINING_FILE:
            (source / name).download(folder / name)


def _stored_candidates(place: Location) -> list[Location]:
    """An artifact needs no listing, so it can be read from a web server that has no index pages."""
    if archive_stem(place.name):
        return []
    with suppress(Error):  # The listing tells what is wrong.
        if is_artifact(place):
            return [place]
    return _candidates(place)


def _candidates(model: Folder) -> list[Folder]:
    """Return the artifacts that a folder may stand for, in the order in which they are tried."""
    versions = find_versions(model)
    if not versions and (models := list(find_models(model))):
        raise Error(
            "not-found",
            f"{model} is not an artifact, but holds the models {listing(models)}. Give one: {model / models[0]}",
        )
    labels = [label for label in versions if label]
    pin = read_pin(model, labels) if labels else {}
    return [versions[next(iter(pin))]] if pin else list(versions.values())


def _first_intact(versions: list[Folder], stack: ExitStack, training: bool) -> Path:
    failures: list[Error] = []
    for version in versions:
        try:
            with ExitStack() as attempt:
                folder = attempt.enter_context(_local(version, training))
                if len(versions) > 1:  # With no choice to make, the caller's own reading is check enough.
                    check_files(folder, training=False)
                stack.push(attempt.pop_all())
        except Error as error:
            if is_outage(version, error):
                raise
            failures.append(error)
        else:
            for skipped, failure in zip(versions, failures, strict=False):
                logging.getLogger("rlexport").warning(
                    "Version %s is used, since %s does not load: %s", version.name, skipped.name, failure
                )
            return folder
    raise failures[0]


@contextmanager
def _local(artifact: Folder, training: bool) -> Iterator[Path]:
    if isinstance(artifact, Path):
        yield artifact
        return
    with tempfile.TemporaryDirectory(prefix="rlexport-") as scratch:
        copy = Path(scratch, "artifact")
        with shown_as(copy, artifact):
            download_artifact(artifact, copy, training=training)
            yield copy
