"""Read a pickle without running it: no name in it is imported or called."""

from collections import Counter
from typing import Any

from rlexport.exporter.reading.arrays import as_buffer
from rlexport.exporter.reading.constructors import FINISHERS
from rlexport.exporter.reading.machine import Machine
from rlexport.exporter.reading.tensors import WITH_TENSORS

# It can be far larger than the policies, and RLlib stores only counters after it.
_REPLAY_BUFFER = "local_replay_buffer"
# What ties a pickle to the cluster that wrote it, by the function that would restore it.
_CLUSTER_OBJECTS = {
    "_actor_handle_deserializer": "actor handle",
    "actor_handle_deserializer": "actor handle",
    "_object_ref_deserializer": "object reference",
    "object_ref_deserializer": "object reference",
}


def load_pickle(data: object, ignored: Counter[str] | None = None) -> Any:
    """Return plain containers, read-only arrays that view `data`, and a Record for all else.

    `ignored` is raised to this pickle's count of actor handles, since each file repeats the same config.
    """
    machine = Machine(memoryview(as_buffer(data)), WITH_TENSORS, FINISHERS)
    value = machine.run(stop_at=_REPLAY_BUFFER)
    if ignored is not None:
        found: Counter[str] = Counter()
        for name, count in machine.calls.items():
            if name.startswith("ray.") and (label := _CLUSTER_OBJECTS.get(name.rpartition(".")[2])):
                found[label] += count
        ignored |= found
    return value
