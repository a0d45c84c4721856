"""conv_filters, which both of RLlib's stacks use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlexport.exporter.building.nodes import Shape
from rlexport.exporter.describing.releases import CONV_FILTERS
from rlexport.exporter.describing.settings import Settings, invalid, whole
from rlexport.formats.errors import Error

_FORM = "a list of [channels, kernel, stride], such as [[16,[8,8],4],[32,[4,4],2]]"


@dataclass(frozen=True)
class ConvFilter:
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padded: bool = True

    def pads(self, size: Shape, *, may_crop: bool) -> list[int]:
        """ "Same" padding, with the odd pixel at the end. RLlib's torch version can come out negative."""
        if not self.padded:
            return [0, 0, 0, 0]
        totals = [
            (math.ceil(length / stride) - 1) * stride + kernel - length
            for length, kernel, stride in zip(size, self.kernel, self.stride, strict=True)
        ]
        totals = totals if may_crop else [max(total, 0) for total in totals]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def conv_filters(
    settings: Settings, key: str, stated: Any, size: Shape, stored: Sequence[tuple[int, int, int]] = ()
) -> list[ConvFilter]:
    """`stated` is the config's value. `stored` has the channels and kernels that the weights show."""
    if not stated:
        stated = settings.in_release(CONV_FILTERS.get(size, []))
        kernels = [_pair(key, item[1]) for item in stated]
        if not stated or (stored and kernels[: len(stored)] != [item[1:] for item in stored]):
            raise Error(
                "needs-settings",
                f"Nothing records the strides, and RLlib has no default that fits an image of {size} and these "
                f"weights. Give {strides_option(key, stored)}.",
            )
    if not isinstance(stated, list | tuple) or not all(
        isinstance(item, list | tuple) and len(item) in (3, 4) for item in stated
    ):
        raise invalid(key, stated, _FORM)
    return [
        ConvFilter(
            whole(key, item[0]), _pair(key, item[1]), _pair(key, item[2]), len(item) == 3 or item[3] == "same"
        )
        for item in stated
    ]


def strides_option(key: str, stored: Sequence[tuple[int, int, int]]) -> str:
    """Return the option that gives the filters, with all that the weights show filled in."""
    if not stored:
        return f"--set {key}=VALUE, {_FORM}"
    filters = ",".join(f"[{channels},[{height},{width}],STRIDE]" for channels, height, width in stored)
    return f"--set '{key}=[{filters}]', with each STRIDE filled in"


def _pair(key: str, value: Any) -> tuple[int, int]:
    height, width = value if isinstance(value, list | tuple) and len(value) == 2 else (value, value)
    return whole(key, height), whole(key, width)
