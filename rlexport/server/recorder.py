"""Recording what was served.

The event loop only queues the arrays that it has anyway. A thread encodes and writes them, and what it can't keep
up with is dropped and counted.
"""

import hashlib
import logging
import math
import os
import random
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from rlexport.errors import Error
from rlexport.formats.codecs import encode_json_lines
from rlexport.formats.recording import FILE_PATTERN, Step
from rlexport.formats.spaces import Dict, Tuple, leaves, nest
from rlexport.formats.state import State
from rlexport.runtime.runner import StepBatch, StepResult
from rlexport.server.model import ServedPolicy

log = logging.getLogger("rlexport")

MAX_QUEUED_BYTES = 2**25
_ROW_BYTES = 2**9  # What a queued step takes besides its arrays and its ids.
_WRITE_BYTES = 2**20
_WRITE_SECONDS = 0.1
_CLOSE_SECONDS = 5
_FILES = 32  # That fill the limit. The oldest one goes when there is no room.
_NUMBERS_AT_ONCE = 2**13  # Other threads wait while one call encodes.

_random = random.Random()  # Not the module's, which the host program may have seeded.


class Row(msgspec.Struct, gc=False):
    """What a recording notes of a row, besides its arrays."""

    state: State | None  # Before the step, with the episode's number. None where the caller keeps none.
    reward: Any
    episode_id: str | None
    request_id: str | None
    agent: str | None


class _Answered(NamedTuple):
    time: float
    policy: ServedPolicy
    batch: StepBatch
    result: StepResult
    rows: dict[int, Row]  # By position in the batch.
    size: int


class Recorder:
    """One worker's. Each count has one thread that adds to it."""

    def __init__(self, folder: Path, share: float, limit: int) -> None:
        self._files = _Files(folder, limit)
        self._share = share
        self._queue: deque[_Answered] = deque()
        self._bytes_in = self._bytes_out = 0
        self.written = self._not_queued = self._not_written = 0
        self._is_failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="rlexport-recorder", daemon=True)
        self._thread.start()

    @property
    def dropped(self) -> int:
        return self._not_queued + self._not_written

    def new_number(self, episode_id: str | None) -> int:
        """Return a number for an episode. Its upper half decides whether it is recorded, on any worker alike."""
        if episode_id is None:
            return _random.getrandbits(64) | 1
        digest = hashlib.blake2s(episode_id.encode(), digest_size=4, person=b"record").digest()
        return int.from_bytes(digest) << 32 | _random.getrandbits(32) | 1

    def numbered(self, state: State, episode_id: str | None) -> State:
        return state if state.episode else state._replace(episode=self.new_number(episode_id))

    def add(
        self,
        policy: ServedPolicy,
        batch: StepBatch,
        result: StepResult,
        rows: Sequence[Row | None],
        number: int | None = None,
    ) -> None:
        """Queue a batch's rows, but for those that are None. `number` is for rows of one episode with no states."""
        size, chosen = sum(array.nbytes for array in batch.inputs) + result.dist_inputs.nbytes, {}
        for at, row in enumerate(rows):
            if row and (self._share == 1 or self._is_sampled(row, number)):
                if not (row.reward is None or type(row.reward) is float):
                    row.reward = _as_reward(row.reward)
                size += _ROW_BYTES
                if row.episode_id or row.request_id or row.agent:
                    size += len(row.episode_id or "") + len(row.request_id or "") + len(row.agent or "")
                chosen[at] = row
        if self._bytes_in - self._bytes_out > MAX_QUEUED_BYTES:
            self._not_queued += len(chosen)
        elif chosen:
            self._bytes_in += size
            self._queue.append(_Answered(time.time(), policy, batch, result, chosen, size))

    def close(self) -> None:
        """Write what is queued. A disk that hangs does not hold up the exit."""
        self._closing.set()
        self._thread.join(_CLOSE_SECONDS)
        if self._thread.is_alive():
            log.error("The recording's last steps are lost: %s does not answer.", self._files.folder)

    def _is_sampled(self, row: Row, number: int | None) -> bool:
        number = row.state.episode if row.state else number
        return (number or self.new_number(row.episode_id)) >> 32 < self._share * 2**32

    def _keep_writing(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_WRITE_SECONDS)
            data = bytearray()
            for _ in range(len(self._queue)):
                answered = self._queue.popleft()
                for steps in _steps(answered):
                    data += encode_json_lines(steps)
                    if len(data) >= _WRITE_BYTES:
                        self._write(data)
                        data = bytearray()
                self._bytes_out += answered.size
                del answered  # It holds a version's weights.
            self._write(data)

    def _write(self, data: bytearray) -> None:
        for lines in _whole_lines(data, self._files.file_bytes):
            try:
                self._files.append(lines)
            except OSError as error:
                self._not_written += lines.count(b"\n")
                if not self._is_failing:
                    log.error("Steps are not recorded in %s: %s.", self._files.folder, error.strerror)
                self._is_failing = True
            else:
                self.written += lines.count(b"\n")
                if self._is_failing:
                    log.info("Steps are recorded again.")
                self._is_failing = False


def _as_reward(reward: object) -> float | None:
    """Return None for what is no number. A policy that ignores the reward accepts anything."""
    with suppress(OverflowError):
        return float(reward) if isinstance(reward, int | float | np.number) else None
    return None


def _steps(answered: _Answered) -> Iterator[list[Step]]:
    """Yield the rows as steps, a few thousand numbers at a time."""
    when, policy, batch, result, rows, _ = answered
    runner, space = policy.runner, policy.runner.spec.observation_space
    model, version = policy.names
    artifact, policy_id = runner.bundle.spec.id, runner.bundle.policy_id
    arrays = batch.inputs[: sum(1 for _ in leaves(space))]
    columns: list[Any] = [array.tolist() if array.size <= _NUMBERS_AT_ONCE else array for array in arrays]
    is_nested, actions = isinstance(space, Dict | Tuple), runner.actions(result)
    logps = [None] * batch.size if result.logp is None else result.logp.tolist()
    masks: Any = [None] * batch.size
    if batch.masks is not None:
        masks = [None if mask.all() else mask.view(np.uint8) for mask in batch.masks]
    most = math.ceil(_NUMBERS_AT_ONCE * batch.size / (1 + sum(array.size for array in arrays)))
    for start in range(0, len(rows), most):
        yield [
            Step(
                when,
                model,
                version,
                artifact,
                policy_id,
                nest(space, (column[at] for column in columns)) if is_nested else columns[0][at],
                actions[at],
                logps[at],
                row.reward,
                masks[at],
                row.agent,
                f"{row.state.episode:016x}" if row.state and row.state.episode else None,
                row.state.step if row.state else None,
                row.episode_id,
                row.request_id,
            )
            for at, row in islice(rows.items(), start, start + most)
        ]


def _whole_lines(data: bytearray, most: int) -> Iterator[bytearray]:
    """Yield pieces of up to `most` bytes, or of one line where that is longer."""
    start = 0
    while start < len(data):
        end = data.rfind(b"\n", start, start + most) + 1 or data.index(b"\n", start) + 1
        yield data[start:end]
        start = end


class _Files:
    """This worker's files. The limit is for all of the folder's, whichever worker or run wrote them.

    No file stays open, so the folder may be moved or emptied at any time.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._limit, self.file_bytes = folder, limit, limit // _FILES
        self._path: Path | None = None
        self._size = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise Error(
                "io", f"--record needs a folder that can be written, and {folder} is none: {cause}."
            ) from error

    def append(self, lines: bytearray) -> None:
        if len(lines) > self._limit:
            raise OSError(0, "One step is larger than --record-limit")
        if self._path is None or self._size + len(lines) > self.file_bytes:
            name = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{_random.getrandbits(32):08x}"
            self._path, self._size = self.folder / FILE_PATTERN.replace("*", name), 0
        self.folder.mkdir(parents=True, exist_ok=True)
        self._make_room(len(lines))
        path, self._path = self._path, None  # After a failure, the next lines begin a new file.
        with path.open("ab", buffering=0) as file:
            start, rest = file.tell(), memoryview(lines)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                if start:
                    file.truncate(start)
                else:
                    path.unlink()
                raise
        self._path, self._size = path, self._size + len(lines)
        with suppress(OSError):
            self._make_room(0)  # Another worker may have written meanwhile.

    def _make_room(self, needed: int) -> None:
        sizes = {}
        for path in self.folder.glob(FILE_PATTERN):
            with suppress(FileNotFoundError):
                sizes[path] = os.lstat(path).st_size
        excess = sum(sizes.values()) + needed - self._limit
        for path in sorted(sizes):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= sizes[path]
