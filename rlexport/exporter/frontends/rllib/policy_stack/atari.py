"""The wrappers that RLlib itself put around an Atari game."""

import re

from rlexport.exporter.frontends.rllib.algorithms import FAMILIES
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.formats.spaces import Box, Space
from rlexport.formats.spec import Wrapper

_SURELY_ATARI = re.compile(r".*(ALE/|NoFrameskip-v|Deterministic-v).*")
_PERHAPS_ATARI = re.compile(r"[A-Z][A-Za-z]+-v[04]")
_SCREENS = ((210, 160, 3), (250, 160, 3))
_FRAMES = 4


def atari_wrappers(context: Context, space: Space) -> tuple[Space, list[Wrapper]]:
    """Return the space behind RLlib's Atari wrappers, and those wrappers, innermost first.

    Other environments have none.
    """
    settings = context.settings
    name = context.options.env if isinstance(context.options.env, str) else context.checkpoint.env or ""
    if not isinstance(space, Box) or len(space.shape) < 2 or FAMILIES[settings.algorithm] == "evolution":
        return space, []
    if settings.get("model.custom_preprocessor", None):
        return space, []
    connectors = [connector.name for connector in context.stored.observation_connectors or []]
    signs = "ClipRewardAgentConnector" in connectors and settings.get("clip_rewards", None) is None
    sure = signs or bool(_SURELY_ATARI.fullmatch(name))
    if not (sure or _PERHAPS_ATARI.fullmatch(name)) or settings.get("preprocessor_pref") != "deepmind":
        return space, []
    size, stacks = settings.size("model.dim"), settings.get("model.num_framestacks")
    # Some releases left the stacking to the model, which by default then did none.
    flat = settings.rule("atari_leaves_frames_to_model") if stacks == "auto" else stacks not in (0, 1, None)
    frames = _FRAMES if settings.flag("model.framestack") and not flat else 1
    wrapped = Box((size, size) if flat else (size, size, frames), "uint8", 0, 255)
    if space.shape not in (wrapped.shape, *_SCREENS):
        return space, []
    if not sure and not settings.is_given("preprocessor_pref"):
        context.notes.assume(
            f"{name} is assumed to be an Atari game, which RLlib wrapped itself.",
            "--set preprocessor_pref=deepmind",
        )
    if settings.rule("atari_skips_by_name"):
        skips = "NoFrameskip" in name
    else:
        skips = settings.get("env_config.frameskip", None) == 1
    wrappers = [Wrapper("NoopReset", {"noop_max": 30})]
    if skips:
        wrappers.append(Wrapper("MaxAndSkip", {"skip": 4}))
    wrappers += [Wrapper("EpisodicLife"), Wrapper("FireReset"), Wrapper("WarpFrame", {"size": size})]
    if frames > 1:
        wrappers.append(Wrapper("FrameStack", {"frames": frames}))
    return space if space.shape == wrapped.shape else wrapped, wrappers
