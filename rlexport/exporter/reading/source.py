"""Fetch a checkpoint with the files of its trial, which hold an old checkpoint's config."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

from rlexport.exporter.reading.trials import TRIAL_FILES
from rlexport.formats import sources


def fetched(source: str | os.PathLike[str]) -> AbstractContextManager[Path]:
    return sources.fetched(source, beside=("{}.tune_metadata", ".tune_metadata", *TRIAL_FILES))
