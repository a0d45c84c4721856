"""Finding a model's tensors, however they were stored.

Models ask for each tensor by its torch name, its TensorFlow name and its shape, in the order in which
TensorFlow would list it. Positional weights are matched by asking twice: once to learn the order.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from rlexport.errors import Error, brief, listing
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.nodes import Shape
from rlexport.formats.spaces import Array

_MAX_ELEMENTS = 2**31
# A torch layer may sit in a wrapper, after padding.
_IN_WRAPPER = r"(\._model\.0|\._model\.1|)"


@dataclass(frozen=True)
class Slot:
    """One tensor. The names are regular expressions, and `shape` is in our layout."""

    torch: str
    tensorflow: str
    shape: Shape
    # Which frameworks store it with the outputs on the last axis.
    outputs_last: Literal["neither", "tensorflow", "both"] = "neither"

    def stored_shape(self, is_torch: bool) -> Shape:
        return (*self.shape[2:], *self.shape[1::-1]) if self._turned(is_torch) else self.shape

    def from_stored(self, array: Array, is_torch: bool, name: str) -> Array:
        expected = self.stored_shape(is_torch)
        # Some releases have a dense layer where others have a 1x1 convolution.
        pointwise = {array.ndim, len(expected)} == {2, 4} and self.shape[2:] in ((), (1, 1))
        if pointwise and array.size == np.prod(expected):
            flat = array.shape[:2] if is_torch else array.shape[-2:]
            array = array.reshape(expected) if flat in (expected[:2], expected[-2:]) else array
        if array.shape != expected:
            raise shape_mismatch(name, f"the shape {array.shape}", expected)
        if array.dtype.kind != "f":
            raise shape_mismatch(name, f"the type {array.dtype}", "real numbers")
        return np.moveaxis(array, (-1, -2), (0, 1)) if self._turned(is_torch) else array

    def _turned(self, is_torch: bool) -> bool:
        return self.outputs_last == "both" or (self.outputs_last == "tensorflow" and not is_torch)


class Weights(ABC):
    is_torch: bool

    def __init__(self) -> None:
        self.is_dead = False
        self.training: dict[str, Array] = {}

    @property
    def norm_epsilon(self) -> float:
        """The framework's default for a layer norm."""
        return 1e-5 if self.is_torch else 1e-3

    @abstractmethod
    def take(self, slot: Slot) -> Array: ...

    def shape_of(self, torch: str, tensorflow: str = "$^") -> Shape | None:
        """Return the stored shape of the next tensor of that name. Positional weights have none."""
        return None

    def has(self, torch: str, tensorflow: str, otherwise: bool) -> bool:
        """Return whether there is such a tensor. `otherwise` is the answer for positional weights."""
        return otherwise

    def layer(
        self, torch: str, tensorflow: str, *shape: int, bias: bool = True
    ) -> tuple[Array, Array | None]:
        """Return a dense or convolutional layer's kernel and bias."""
        kernel = self.take(Slot(kernel_name(torch), tf_name(tensorflow, "kernel|w"), shape, "tensorflow"))
        if not bias:
            return kernel, None
        return kernel, self.take(
            Slot(rf"{torch}{_IN_WRAPPER}\.bias(_mu)?", tf_name(tensorflow, "bias|b"), shape[:1])
        )

    def norm(self, torch: str, tensorflow: str, width: int) -> tuple[Array, Array]:
        scale = self.take(Slot(rf"{torch}\.weight", tf_name(tensorflow, "gamma"), (width,)))
        return scale, self.take(Slot(rf"{torch}\.bias", tf_name(tensorflow, "beta"), (width,)))

    @contextmanager
    def dead(self, condition: bool = True) -> Iterator[None]:
        """Mark the layers asked for in the block as ones that RLlib builds and never uses.

        They only hold their place.
        """
        before, self.is_dead = self.is_dead, self.is_dead or condition
        yield
        self.is_dead = before

    def mark(self) -> int:
        """Return how many tensors were asked for so far."""
        return 0

    def interleave(self, start: int, middle: int, lead: int, gap_after: int = 0) -> None:  # noqa: B027
        """Put two branches of one Keras model into Keras's order.

        They were asked for in turn, the second from `middle` on.

        Keras lists layers by their distance from an output. `lead` is how many more layers without weights
        follow the second branch than the first. One more follows the first's layer number `gap_after`.
        """

    def add_target(self, heads: int | None) -> None:  # noqa: B027
        """Account for the target network in a flat vector.

        With `heads`, the mark where they begin, they come first.
        """

    @abstractmethod
    def explain(self, torch: str, tensorflow: str, *, keep: bool = False) -> None:
        """Account for tensors that acting doesn't need. With `keep`, they are kept for further training."""

    @abstractmethod
    def finish(self) -> None:
        """Refuse what nothing used or explained: it may be a part of the policy that we would drop."""


def kernel_name(torch: str) -> str:
    return rf"{torch}{_IN_WRAPPER}\.weight(_mu)?"


def tf_name(layer: str, variable: str) -> str:
    """Return the pattern for a TensorFlow variable's name.

    TensorFlow puts scopes before a name, and a counter after one that repeats.
    """
    return rf"(.*/)?({layer})(_\d+)?/({variable})(_\d+)?"


def placeholder(slot: Slot) -> Array:
    if np.prod(slot.shape, dtype=float) > _MAX_ELEMENTS:
        raise Error(
            "too-large", f"The settings call for a layer of {slot.shape}, past the limit of 2^31 weights."
        )
    return np.broadcast_to(np.float32(0), slot.shape)


class NamedWeights(Weights):
    def __init__(self, tensors: dict[str, Array], is_torch: bool) -> None:
        super().__init__()
        self.is_torch = is_torch
        self._left = {str(name).removesuffix(":0"): array for name, array in tensors.items()}

    def take(self, slot: Slot) -> Array:
        name = self._first(slot.torch, slot.tensorflow)
        if self.is_dead:
            # A torch wrapper's live layer takes over the name of the dead one beneath it.
            if name and not self.is_torch:
                del self._left[name]
            return placeholder(slot)
        if name is None:
            wanted = readable(slot.torch if self.is_torch else slot.tensorflow)
            raise shape_mismatch(
                "the checkpoint", f"no tensor {wanted} (it has {listing(self._left) or 'no more'})", "one"
            )
        return slot.from_stored(self._left.pop(name), self.is_torch, brief(name, 120))

    def shape_of(self, torch: str, tensorflow: str = "$^") -> Shape | None:
        name = self._first(torch, tensorflow)
        return None if name is None else self._left[name].shape

    def has(self, torch: str, tensorflow: str, otherwise: bool) -> bool:
        return self._first(torch, tensorflow) is not None

    def count(self, torch: str, tensorflow: str) -> int:
        return len(list(self._matching(torch, tensorflow)))

    def explain(self, torch: str, tensorflow: str, *, keep: bool = False) -> None:
        for name in list(self._matching(torch, tensorflow)):
            array = self._left.pop(name)
            if keep and array.dtype.kind == "f":
                self.training[f"rllib/{name}"] = array

    def finish(self) -> None:
        self.explain("$^", r".*/(Adam|RMSProp|Momentum)(_\d+)?|(.*/)?(beta[12]_power|global_step)(_\d+)?")
        if self._left:
            raise Error(
                "unsupported",
                f"No built-in model with these settings has the tensors {listing(self._left)}. "
                "If they belong to a custom model, give its code with --code.",
            )

    def _first(self, torch: str, tensorflow: str) -> str | None:
        return next(self._matching(torch, tensorflow), None)

    def _matching(self, torch: str, tensorflow: str) -> Iterator[str]:
        return filter(re.compile(torch if self.is_torch else tensorflow, re.DOTALL).fullmatch, self._left)


def readable(pattern: str) -> str:
    """Return a name's pattern as the plainest name that fits it."""
    plain = re.sub(r"\([^()]*\)\?", "", pattern)
    return re.sub(r"\(([^()|]*)[^()]*\)", r"\1", plain).replace("\\", "")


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
