"""Which releases may have written a checkpoint."""

import numpy as np

from rlexport.exporter.describing.releases import FIRST_SEEN, NEWEST, OLDEST, Release, parse_version
from rlexport.exporter.reading.checkpoint import Checkpoint, StoredPolicy

_LAST_WITH_FLAT_WEIGHTS = (0, 7, 6)
_LAST_WITH_SINGLE_FILE = (2, 0, 999)
_FIRST_AFTER_SINGLE_FILE = (2, 1, 0)
# In the checkpoint itself, so their absence counts even where there is no config.
_ALWAYS_STORED = ("policy_specs", "policy_config")


def date(checkpoint: Checkpoint, stored: StoredPolicy, given: object) -> Release:
    known = given or checkpoint.ray_version
    if known:
        return Release(parse_version(known), parse_version(known))
    has_worker = "worker" in checkpoint.state_keys
    earliest, latest = parse_version(OLDEST), (*parse_version(NEWEST)[:2], 999)
    if checkpoint.layout != "single-file":
        earliest = _FIRST_AFTER_SINGLE_FILE
    elif has_worker:
        latest = _LAST_WITH_FLAT_WEIGHTS if isinstance(stored.weights, np.ndarray) else _LAST_WITH_SINGLE_FILE
    seen = {*checkpoint.state_keys, *stored.state_keys, *stored.config}
    earliest = max([earliest, *(parse_version(since) for key, since in FIRST_SEEN.items() if key in seen)])
    if checkpoint.layout == "single-file":
        telling = [*_ALWAYS_STORED] if has_worker else []
        if stored.config_kind == "merged":
            telling += [
                "normalize_actions",
                "framework",
                "_disable_preprocessor_api",
                "_disable_action_flattening",
            ]
        for key in telling:
            if key not in seen:
                major, minor, patch = parse_version(FIRST_SEEN[key])
                before = (
                    (major, minor, patch - 1) if patch else (major, minor - 1, 999) if minor else (1, 13, 999)
                )
                latest = min(latest, before)
    if checkpoint.layout == "single-file" and has_worker and "weights" in stored.state_keys:
        earliest = max(earliest, parse_version(FIRST_SEEN["global_timestep"]))
    elif checkpoint.layout == "single-file" and has_worker:
        latest = min(latest, (1, 4, 999))
    return Release(min(earliest, latest), latest)
