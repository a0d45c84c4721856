"""Between our spaces and live Gym or Gymnasium ones, by way of the guest code that does it under any Python."""

from typing import Any

import msgspec

from rlexport.errors import Error, brief, import_extra
from rlexport.formats.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple, box
from rlexport.isolation.guest import spaces as guest


def from_gym(space: Any) -> Space:
    return from_guest(guest.from_gym(space))


def from_guest(form: dict[str, Any]) -> Space:
    """Return the space whose form the guest's `from_gym` made, or refuse it."""
    match form["type"]:
        case "Box":
            return box(form["low"], form["high"], form["shape"], form["dtype"])
        case "Discrete":
            return Discrete(form["n"], form["start"])
        case "MultiDiscrete":
            return MultiDiscrete(tuple(form["nvec"]))
        case "MultiBinary":
            return MultiBinary(tuple(form["shape"]))
        case "Tuple":
            return Tuple(tuple(map(from_guest, form["spaces"])))
        case "Dict" if all(isinstance(key, str) for key in form["spaces"]):
            return Dict({key: from_guest(item) for key, item in form["spaces"].items()})
    raise Error(
        "unsupported",
        f"The space {brief(form['text'])} is not supported. These are: Box, Discrete, MultiBinary, a flat "
        "MultiDiscrete that starts at 0, Tuple, and Dict with text keys.",
    )


def to_gym(space: Space) -> Any:
    return guest.to_gym(
        msgspec.to_builtins(space), import_extra("gymnasium.spaces", "eval", "A Gymnasium space")
    )
