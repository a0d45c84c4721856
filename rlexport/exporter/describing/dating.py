"""Which releases may have written a checkpoint."""

import numpy as np

from rlexport.exporter.describing.releases import FIRST_SEEN, NEWEST, OLDEST, Release, Version, parse_version
from rlexport.exporter.reading.checkpoint import Checkpoint, StoredPolicy

_ANY = 999
_FIRST_WITH_NAMED_WEIGHTS, _FIRST_WITH_FOLDERS = "0.7.7", "2.1"
# Keys whose absence says as much as their presence: from the worker's state, and from a complete config.
_IN_EVERY_LATER_WORKER = ("policy_specs", "policy_config")
_IN_EVERY_LATER_CONFIG = (
    "no_final_linear",
    "eager",
    "normalize_actions",
    "framework",
    "_disable_preprocessor_api",
    "_disable_action_flattening",
)


def date(checkpoint: Checkpoint, stored: StoredPolicy, given: object) -> Release:
    # A nightly build calls itself 2.0.0.dev0 or 3.0.0.dev0 for years on end.
    recorded = None if "dev" in (checkpoint.ray_version or "") else checkpoint.ray_version
    if known := given or recorded:
        return Release(parse_version(known), parse_version(known))
    model = stored.model_config or stored.config.get("model")
    seen = {
        *checkpoint.state_keys,
        *stored.state_keys,
        *stored.config,
        *(model if isinstance(model, dict) else ()),
    }
    since, before = [OLDEST, *(FIRST_SEEN[key] for key in FIRST_SEEN.keys() & seen)], []
    if checkpoint.layout == "weights":
        since.append(_FIRST_WITH_NAMED_WEIGHTS)
    elif checkpoint.layout != "single-file":
        since.append(_FIRST_WITH_FOLDERS)
    else:
        telling = [*_IN_EVERY_LATER_CONFIG] if stored.config_kind == "merged" else []
        if "worker" in checkpoint.state_keys:
            telling += _IN_EVERY_LATER_WORKER
            before.append(
                _FIRST_WITH_NAMED_WEIGHTS if isinstance(stored.weights, np.ndarray) else _FIRST_WITH_FOLDERS
            )
            (since if "weights" in stored.state_keys else before).append(FIRST_SEEN["global_timestep"])
        # A key that a later release dropped again says nothing by its absence.
        known = max(map(parse_version, since))
        before += [
            FIRST_SEEN[key] for key in telling if key not in seen and parse_version(FIRST_SEEN[key]) > known
        ]
    latest = min(
        [(*parse_version(NEWEST)[:2], _ANY), *(_just_before(parse_version(text)) for text in before)]
    )
    return Release(min(max(map(parse_version, since)), latest), latest)


def _just_before(version: Version) -> Version:
    major, minor, patch = version
    return (
        (major, minor, patch - 1) if patch else (major, minor - 1, _ANY) if minor else (major - 1, _ANY, _ANY)
    )
