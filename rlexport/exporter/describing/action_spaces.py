"""Action spaces that some releases handled in their own way."""

from rlexport.exporter.building.actions import ActionRule
from rlexport.exporter.describing.settings import Settings
from rlexport.formats.errors import Error
from rlexport.formats.spaces import Box, Dict, Discrete, Leaf, Space, Tuple, leaves


def acted_space(space: Space, settings: Settings) -> Space:
    """The space of the actions that RLlib really sent."""
    if isinstance(space, Discrete) and settings.algorithm == "MADDPG":
        return Box((space.n,), "float32", 0, 1)
    if isinstance(space, Dict):
        acted = Dict({key: acted_space(item, settings) for key, item in space.spaces.items()})
        _require_right_keys(acted, settings)
        return acted
    if isinstance(space, Tuple):
        return Tuple(tuple(acted_space(item, settings) for item in space.spaces))
    if isinstance(space, Box) and not space.is_float:
        if not settings.rule("integer_box_is_categorical"):
            return Box(space.shape, "float32", space.low, space.high)  # It sent a Gaussian's real numbers.
        if not space.dtype.startswith("int"):
            raise Error(
                "unsupported", f"The action space {space} is not supported: RLlib sends it real numbers."
            )
    return space


def _require_right_keys(space: Dict, settings: Settings) -> None:
    """Early releases draw in the space's order, and hand the results out by sorted key."""

    def form(leaf: Leaf) -> tuple[object, ...]:
        return type(leaf), leaf.shape, ActionRule().width(leaf), getattr(leaf, "nvec", None)

    drawn, handed = ([form(leaf) for _, leaf in leaves(space, sort=sort)] for sort in (False, True))
    if drawn != handed and not settings.rule("sorts_dict_spaces"):
        raise Error(
            "unsupported",
            f"The keys of the action space {space} are not sorted, and this release then sends each member's "
            "action under another member's key. If the environment's space had them sorted, list them sorted.",
        )
