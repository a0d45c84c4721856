"""TensorBoard runs: one for each trial and policy."""

import re
import secrets
import time
from pathlib import Path

from rlexport.errors import Error, import_extra
from rlexport.formats.names import folder_name
from rlexport.workflows.watch.evaluator import ALL_AGENTS, Metrics


class TensorBoardWriter:
    """Writes each point at once. A SummaryWriter would hold a thread for every run, and lose its queue in a kill."""

    def __init__(self, folder: Path) -> None:
        self._events, self._records = (
            import_extra(f"tensorboardX.{module}", "eval", "Writing for TensorBoard")
            for module in ("proto.event_pb2", "record_writer")
        )
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error("io", f"{folder} can't be written: {error.strerror}.") from error
        self._folder, self._file = (
            folder,
            f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}.rlexport",
        )

    def plot(self, trial: str, step: int, metrics: Metrics) -> None:
        for policy, values in metrics.items():
            run = self._folder / trial / ("" if policy == ALL_AGENTS else _run_name(policy))
            run.mkdir(parents=True, exist_ok=True)
            events = [self._events.Event(wall_time=time.time(), step=step)]
            for tag, value in values.items():
                events[0].summary.value.add(tag=tag.encode(errors="replace"), simple_value=value)
            if not (run / self._file).exists():
                events.insert(0, self._events.Event(wall_time=time.time(), file_version="brain.Event:2"))
            with (run / self._file).open("ab") as file:
                file.write(b"".join(self._framed(event.SerializeToString()) for event in events))

    def _framed(self, event: bytes) -> bytes:
        """Put an event in TFRecord's frame, since tensorboardX's own writer can't append."""
        parts = len(event).to_bytes(8, "little"), event
        return b"".join(part + self._records.masked_crc32c(part).to_bytes(4, "little") for part in parts)


def _run_name(policy: str) -> str:
    return policy if re.fullmatch(r"\w[\w-]{0,63}", policy, re.ASCII) else folder_name(policy)
