"""Whether an environment's spaces are those that a policy was trained for."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlexport.formats.errors import brief, listing
from rlexport.formats.gym_spaces import from_gym
from rlexport.formats.spaces import Box, Dict, Space, Tuple
from rlexport.formats.spec import PolicySpec

SpacePair = tuple[Space, Space]
# Old gym wrote float32's largest number for "no bound".
_UNBOUNDED = 1e30


def read_pair(sketches: Any) -> SpacePair | None:
    """The observation and action spaces that portable/sketches.py described."""
    return (from_gym(_stand_in(sketches[0])), from_gym(_stand_in(sketches[1]))) if sketches else None


def _stand_in(sketch: dict[str, Any]) -> Any:
    """An object with a space's attributes and class names, which is all that `from_gym` looks at."""
    fields = {**sketch, "__repr__": lambda _: sketch["text"]}
    if isinstance(parts := sketch.get("spaces"), Mapping):
        fields["spaces"] = {key: _stand_in(part) for key, part in parts.items()}
    elif parts is not None:
        fields["spaces"] = [_stand_in(part) for part in parts]
    bases = tuple(type(name, (), {}) for name in sketch["kinds"])
    return type("Space", bases, fields)()


def misfits(spaces: SpacePair, policy: PolicySpec) -> list[str]:
    """An observation's bounds may differ, since they don't enter the network. An action is scaled to its own."""
    return [
        *_compare("observation", spaces[0], policy.observation_space, bounds=False),
        *_compare("action", spaces[1], policy.action_space, bounds=policy.action_scaling != "none"),
    ]


def _compare(where: str, found: Space, wanted: Space, *, bounds: bool) -> Iterator[str]:
    if isinstance(found, Dict) and isinstance(wanted, Dict):
        if found.spaces.keys() != wanted.spaces.keys():
            yield f"{where} has the keys {listing(found.spaces)}, and the policy's has {listing(wanted.spaces)}"
        for key in filter(found.spaces.__contains__, wanted.spaces):
            yield from _compare(
                f"{where}[{brief(key)}]", found.spaces[key], wanted.spaces[key], bounds=bounds
            )
    elif isinstance(found, Tuple) and isinstance(wanted, Tuple) and len(found.spaces) == len(wanted.spaces):
        for at, pair in enumerate(zip(found.spaces, wanted.spaces, strict=True)):
            yield from _compare(f"{where}[{at}]", *pair, bounds=bounds)
    elif not (
        _boxes_fit(found, wanted, bounds)
        if isinstance(found, Box) and isinstance(wanted, Box)
        else found == wanted
    ):
        yield f"{where} is {found}, and the policy's is {wanted}"


def _boxes_fit(found: Box, wanted: Box, bounds: bool) -> bool:
    # Pixels as bytes and pixels as floats are seldom on one scale.
    if found.shape != wanted.shape or found.is_float != wanted.is_float:
        return False
    ours, theirs = (np.clip(box.bounds(), -_UNBOUNDED, _UNBOUNDED) for box in (found, wanted))
    return not bounds or bool(np.allclose(ours, theirs, rtol=1e-6, atol=0))
