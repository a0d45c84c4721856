"""The encoders and heads that RLlib's default catalog builds."""

from dataclasses import dataclass

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.context import Context
from rlexport.exporter.frontends.rllib.shared_layers import conv_filters, lstm_weights
from rlexport.exporter.frontends.rllib.weights import Slot, Weights
from rlexport.exporter.graph.layers import channels_first, channels_last, conv, dense, layer_norm
from rlexport.exporter.graph.nodes import Node, cast, clip, concat, flatten, repeat_rows, split, weight
from rlexport.exporter.graph.recurrent import lstm

NORM_EPSILON = 1e-3


@dataclass(frozen=True)
class Parts:
    """Builds the encoders and heads of RLlib's default modules.

    In each method `name` is ours, and `torch` is the pattern of the part's stored name.
    """

    context: Context
    weights: Weights

    def encoder(self, x: Node, name: str, torch: str) -> Node:
        settings = self.context.settings
        if not settings.flag("model.use_lstm"):
            return self._tokenizer(x, f"{name}.encoder", torch)
        x = self._tokenizer(x, f"{name}.encoder", rf"{torch}\.tokenizer")
        width = settings.size("model.lstm_cell_size")
        return lstm(x, f"{name}.lstm", *lstm_weights(self.weights, rf"{torch}\.lstm", x.size, width))

    def head(self, x: Node, name: str, torch: str, outputs: int) -> Node:
        settings = self.context.settings
        option = f"model.{settings.rule('module_head_prefix')}"
        hiddens = settings.sizes(f"{option}_hiddens")
        function = self.context.activation(f"{option}_activation") if hiddens else "linear"
        # Only some catalogs pass the option on, and the weights show which.
        normed = bool(hiddens) and len(self.weights.shape_of(rf"{torch}\.net\.mlp\.1\.weight") or ()) == 1
        layers = [(width, function, normed) for width in hiddens] + [(outputs, "linear", False)]
        self.weights.explain(rf"{torch}\.log_std_clip_param_const", "$^")
        return self._mlp(x, name, torch, layers)

    def action_head(self, x: Node, torch: str, outputs: int, *, gaussian: bool) -> Node:
        """Apply the head that gives the distribution's inputs.

        `gaussian` says that it is one plain Gaussian, whose deviation is then clamped.
        """
        settings = self.context.settings
        if settings.flag("model.free_log_std") and self.weights.has(rf"{torch}\.log_std", "", True):
            mean = self.head(x, "actor.head", torch, outputs // 2)
            stored = self.weights.take(Slot(rf"{torch}\.log_std", "", mean.shape))
            log_std = repeat_rows(weight("actor.log_std", stored), mean)
        elif gaussian and settings.rule("module_clips_log_std"):
            mean, log_std = split(self.head(x, "actor.head", torch, outputs), 2)
        else:
            return self.head(x, "actor.head", torch, outputs)
        if settings.rule("module_clips_log_std"):
            limit = settings.number("model.log_std_clip_param")
            log_std = clip(log_std, -limit, limit)
            log_std.constants["log_std_clip"] = limit
        return concat([mean, log_std])

    def _tokenizer(self, x: Node, name: str, torch: str) -> Node:
        settings = self.context.settings
        if len(x.shape) == 3:
            return self._cnn(channels_first(x), name, torch)
        if len(x.shape) != 1:
            raise Error(
                "unsupported", f"RLlib's default encoders take a vector or an image, not the shape {x.shape}."
            )
        widths = settings.sizes("model.fcnet_hiddens")
        if settings.get("model.encoder_latent_dim") and settings.rule("module_head_prefix") == "post_fcnet":
            widths.append(settings.size("model.encoder_latent_dim"))
        function = self.context.activation("model.fcnet_activation")
        normed = len(self.weights.shape_of(rf"{torch}\.net\.mlp\.1\.weight") or ()) == 1
        layers = [(width, function, normed) for width in widths]
        if layers and self.weights.shape_of(rf"{torch}\.net\.mlp\.0\.weight_mu"):
            # A noisy encoder ends with the head's activation.
            last = self.context.activation(f"model.{settings.rule('module_head_prefix')}_activation")
            layers[-1] = (widths[-1], last, normed)
        return self._mlp(cast(x), name, torch, layers)

    def _mlp(self, x: Node, name: str, torch: str, layers: list[tuple[int, str, bool]]) -> Node:
        """Apply dense layers, each given as its width, its activation and whether it has a norm."""
        index = 0
        for at, (width, function, normed) in enumerate(layers):
            kernel, bias = self.weights.layer(rf"{torch}\.net\.mlp\.{index}", "", width, x.size)
            x = dense(x, f"{name}.{at}", kernel, bias, "linear" if normed else function)
            if normed:
                scale, shift = self.weights.norm(rf"{torch}\.net\.mlp\.{index + 1}", "", width)
                x = layer_norm(x, f"{name}.{at}.norm", scale, shift, NORM_EPSILON, function)
            index += 2 if normed else 1
            if function != "linear":  # torch numbers the activations too.
                index += 1
        return x

    def _cnn(self, x: Node, name: str, torch: str) -> Node:
        settings = self.context.settings
        if settings.flag("model.conv_use_layernorm"):
            raise Error("unsupported", "model.conv_use_layernorm is not supported.")
        function, index = self.context.activation("model.conv_activation"), 0
        for at, item in enumerate(
            conv_filters(settings, "model.conv_filters", settings.get("model.conv_filters"), x.shape[1:])
        ):
            index += item.padded
            kernel, bias = self.weights.layer(
                rf"{torch}\.net\.0\.cnn\.{index}", "", item.channels, x.shape[0], *item.kernel
            )
            pads = item.pads(x.shape[1:], may_crop=self.weights.is_torch)
            x = conv(x, f"{name}.conv.{at}", kernel, bias, item.stride, pads, function)
            index += 1 if function == "linear" else 2
        return flatten(channels_last(x))
