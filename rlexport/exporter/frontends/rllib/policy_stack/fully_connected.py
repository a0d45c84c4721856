"""FullyConnectedNetwork."""

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.policy_stack.model import Model, Output
from rlexport.exporter.frontends.rllib.weights import Slot
from rlexport.exporter.graph.layers import scalar
from rlexport.exporter.graph.nodes import Node, cast, concat, flatten, repeat_rows, weight


def fully_connected(model: Model, x: Node, outputs: int | None) -> Output:
    """Build RLlib's FullyConnectedNetwork.

    Without `outputs`, the result is the last hidden layer.
    """
    weights, settings = model.weights, model.context.settings
    own = model.sizes("fcnet_hiddens")
    hiddens = own + model.sizes("post_fcnet_hiddens")
    activated_end = bool(outputs) and model.flag("no_final_linear", inferable=weights.is_torch)
    function = "linear"
    if hiddens or activated_end:
        knows_post = settings.rule("post_fcnet") if not own else False
        function = model.activation("post_fcnet_activation" if knows_post else "fcnet_activation")

    log_std = None
    if outputs and model.flag("free_log_std") and _frees_log_std(model):
        outputs //= 2
        log_std = weights.take(
            Slot(rf"{model.prefix}_append_free_log_std\.log_std", r"(.*/)?log_std(_\d+)?", (outputs,))
        )

    start, x = weights.mark(), flatten(cast(x))
    features, widths = x, hiddens[:-1] if activated_end else hiddens
    for at, width in enumerate(widths):
        names = f"actor.{model.part}.{at}", rf"_hidden_layers\.{at}", f"fc_{at + 1}|fc{at + 1}"
        features = model.dense(features, *names, width, function)
    result = features
    if outputs and activated_end:
        at = len(widths)
        result = model.dense(
            features, f"actor.{model.part}.{at}", rf"_hidden_layers\.{at}", "fc_out", outputs, function
        )
        features = result if weights.is_torch or not settings.rule("keras_models") else features
    elif outputs:
        result = model.dense(features, "actor.head.0", "_logits", "fc_out", outputs)
    if log_std is not None:
        result = concat([result, repeat_rows(weight("actor.log_std", log_std), result)])

    middle, shared = weights.mark(), model.shares_layers()
    with weights.dead(not model.has_value):
        if not shared:
            features = x
            for at, width in enumerate(hiddens):
                names = (
                    f"critic.{model.part}.{at}",
                    rf"_value_branch_separate\.{at}",
                    f"fc_value_{at + 1}|fc{at + 1}",
                )
                features = model.dense(features, *names, width, function)
        value = model.dense(features, "critic.head.0", "_value_branch", "value_out|value_function|fc_out", 1)
    if not shared:
        weights.interleave(start, middle, lead=-1 if log_std is not None else 0)
    return Output(result, scalar(value) if model.has_value else None)


def _frees_log_std(model: Model) -> bool:
    settings = model.context.settings
    if not model.weights.is_torch and not settings.rule("keras_models"):
        raise Error("unsupported", "free_log_std is not supported in this release's ModelV1 networks.")
    return bool(settings.rule("free_log_std_in_model_v2"))
