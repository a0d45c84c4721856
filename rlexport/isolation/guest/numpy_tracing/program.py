"""What a trace of NumPy code yields: a list of operations, and the live code's answers to check it with."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..tracing.nests import Flat, Path


@dataclass
class Operation:
    """One array, with no batch axis. `kind` is an ONNX operator, or one of these:

    input: the one whose path is `value`.
    constant: `value`.
    join: its inputs, flattened and concatenated.
    take: its input's elements at the flat positions `value`.
    pick: its first input's elements at the flat positions that its second gives.
    sort: its input, sorted along the last axis.

    Operators broadcast as NumPy does, and reductions run over the last axis. Integers and truth values are int64.
    """

    kind: str
    inputs: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: str
    value: Any = None


@dataclass
class RecordedCall:
    inputs: Flat
    outputs: Flat


@dataclass
class Program:
    """Operations, each after its inputs.

    An input whose path is in `state` starts an episode with that value. After that it is the previous step's
    output of the same path.
    """

    operations: list[Operation]
    outputs: dict[Path, int]
    state: Flat = field(default_factory=dict)
    episodes: list[list[RecordedCall]] = field(default_factory=list)
