"""MADDPG, whose action is a softmax vector under a Box and under a Discrete space alike."""

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Context, Network
from rlexport.exporter.frontends.rllib.policy_stack.continuous_control import flat_input, is_vector
from rlexport.exporter.frontends.rllib.policy_stack.inputs import ModelInput
from rlexport.exporter.frontends.rllib.policy_stack.maddpg_layout import MaddpgLayout, maddpg_layouts
from rlexport.exporter.frontends.rllib.policy_stack.model import Model
from rlexport.exporter.frontends.rllib.settings import ABSENT
from rlexport.exporter.graph.distributions import ActionDistribution, raw_action
from rlexport.exporter.graph.layers import shape_mismatch
from rlexport.exporter.graph.nodes import Shape, softmax
from rlexport.formats.spaces import Space


def maddpg(model: Model, inputs: ModelInput, space: Space) -> Network:
    """Build MADDPG's actor.

    `space` is that of the actions sent, so a Box for the environment's Discrete too.
    """
    context = model.context
    if context.settings.flag("use_state_preprocessor"):
        raise Error(
            "unsupported",
            "MADDPG's use_state_preprocessor is not supported. --weights-only still gets its tensors out.",
        )
    if not is_vector(space):
        raise Error(
            "mismatch",
            f"MADDPG needs a Discrete or a flat Box action space, not {space}. Check --spaces or --env.",
        )
    layout = _layout(context)
    _pass_over(model, layout.critic)
    x, widths = flat_input(inputs), _hiddens(layout.actor)
    for at, width in enumerate(widths):
        function = context.activation("actor_hidden_activation", "relu")
        x = model.dense(x, f"actor.head.{at}", "$^", "dense", width, function)
    logits = model.dense(x, f"actor.head.{len(widths)}", "$^", "dense", space.shape[0])
    _pass_over(model, layout.critic + layout.actor)  # The targets.
    context.notes.deviate(
        "RLlib's MADDPG sends the softmax of its logits plus Gumbel noise, even in evaluation. Here there is "
        "no noise. The action is a vector for a Discrete space too, as in RLlib."
    )
    chosen = {raw_action((), space).name: softmax(logits)}
    return Network(logits, distribution=ActionDistribution("deterministic", traced=chosen))


def _layout(context: Context) -> MaddpgLayout:
    """Return where the critic ends and the actor begins.

    The shapes show the layers' sizes, so the config is only needed where they leave a choice.
    """
    settings, layouts = context.settings, maddpg_layouts(context.stored.weights)
    if not layouts:
        raise Error(
            "mismatch",
            "These weights are not MADDPG's, which are a list of a critic's dense layers, an actor's, and a "
            "target of each. If another algorithm trained them, name it with --set algorithm=NAME.",
        )
    if settings.stated("actor_hiddens") is not ABSENT:
        widths, found = settings.sizes("actor_hiddens"), _hiddens(layouts[0].actor)
        layouts = [layout for layout in layouts if _hiddens(layout.actor) == widths]
        if not layouts:
            raise shape_mismatch("the actor", f"the hidden layers {found}", widths)
    if len(layouts) > 1:
        raise Error(
            "needs-settings",
            "The weights don't show where MADDPG's critic ends and its actor begins. Give the actor's layer "
            "sizes, such as --set actor_hiddens=[64,64].",
        )
    return layouts[0]


def _hiddens(layers: list[Shape]) -> list[int]:
    return [outputs for _, outputs in layers[:-1]]


def _pass_over(model: Model, layers: list[Shape]) -> None:
    """Ask for layers that don't act, since positional weights are matched by their place."""
    for inputs, outputs in layers:
        model.weights.layer("$^", "dense", outputs, inputs)
