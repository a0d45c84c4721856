"""Weights without names: eager TensorFlow's lists, and the flat vectors of Ray 0.7, ES and ARS."""

import math
from collections.abc import Callable
from typing import Literal, TypeVar

import numpy as np

from rlexport.errors import Error, brief
from rlexport.exporter.frontends.rllib.weights import Slot, Weights, placeholder, readable
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.formats.spaces import Array

T = TypeVar("T")
# keras: as a Keras model lists them. created: the live ones, as a graph made them. sorted: by torch name.
Order = Literal["keras", "created", "sorted"]


class _Survey(Weights):
    """Learns which tensors a model has, and in what order they were stored."""

    def __init__(self, order: Order) -> None:
        super().__init__()
        self.is_torch, self._order = order == "sorted", order
        self.slots: list[Slot] = []
        self.stored: list[int] = []  # Indices into `slots`. A repeat is a target network's copy.
        self.has_more = False

    def take(self, slot: Slot) -> Array:
        if not (self.is_dead and self._order == "created"):
            self.stored.append(len(self.slots))
        self.slots.append(slot)
        return placeholder(slot)

    def mark(self) -> int:
        return len(self.stored)

    def interleave(self, start: int, middle: int, lead: int, gap_after: int = 0) -> None:
        if self._order != "keras":
            return
        first, second = self.stored[start:middle], self.stored[middle:]
        # Each layer is a kernel and a bias.
        depths = {
            index: (len(first) - 1 - at) // 2 + (1 if at // 2 < gap_after else 0)
            for at, index in enumerate(first)
        }
        depths |= {index: (len(second) - 1 - at) // 2 + lead for at, index in enumerate(second)}
        self.stored[start:] = sorted(depths, key=lambda index: -depths[index])

    def add_target(self, heads: int | None) -> None:
        if self._order == "created":
            self.stored = self.stored[heads or 0 :] * 2 + self.stored[: heads or 0] * 2

    def explain(self, torch: str, tensorflow: str, *, keep: bool = False) -> None:
        self.has_more = self.has_more or (tensorflow == ".*" and self._order == "keras")

    def finish(self) -> None:
        if self._order == "sorted":
            self.stored.sort(key=lambda index: readable(self.slots[index].torch))


class _Replay(_Survey):
    def __init__(self, order: Order, arrays: dict[int, Array]) -> None:
        super().__init__(order)
        self._arrays = arrays

    def take(self, slot: Slot) -> Array:
        index = len(self.slots)
        return self._arrays.get(index, super().take(slot))


def with_positional(
    stored: list[Array] | Array, order: Order, spare: int, build: Callable[[Weights], T]
) -> T:
    """Call `build` with the weights. A vector may end in `spare` numbers that are no weights."""
    survey = _Survey(order)
    build(survey)
    survey.finish()
    shapes = [survey.slots[index].stored_shape(survey.is_torch) for index in survey.stored]
    pieces = stored if isinstance(stored, list) else _cut(stored, shapes, spare)
    if len(pieces) < len(shapes) or (len(pieces) > len(shapes) and not survey.has_more):
        found = brief([piece.shape for piece in pieces], 400)
        raise shape_mismatch(
            "the checkpoint", f"{len(pieces)} tensors, {found}", f"{len(shapes)}, {brief(shapes, 400)}"
        )
    arrays: dict[int, Array] = {}
    for position, (index, piece) in enumerate(zip(survey.stored, pieces, strict=False)):
        arrays.setdefault(
            index, survey.slots[index].from_stored(piece, survey.is_torch, f"tensor {position}")
        )
    return build(_Replay(order, arrays))


def _cut(vector: Array, shapes: list[tuple[int, ...]], spare: int) -> list[Array]:
    sizes = [math.prod(shape) for shape in shapes]
    if vector.ndim != 1:
        raise Error(
            "corrupt", f"The weights are one array of {vector.shape}, and RLlib writes a flat vector."
        )
    if len(vector) != sum(sizes) + spare:
        raise shape_mismatch("the checkpoint's flat vector", f"{len(vector)} numbers", sum(sizes) + spare)
    pieces = np.split(vector, np.cumsum(sizes))
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=False)]
