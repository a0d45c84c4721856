"""A starter: the source of a network that fits a checkpoint's tensors, with blanks for all that they don't show.

Tensors show sizes. They show no activation, stride, padding or scaling, and a wrong one would still give actions.
So each of those is a call to `fill_in`, which raises. A name from the checkpoint is written only as a string literal.
"""

import re
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Literal

from rlexport.errors import Error, brief, listing
from rlexport.exporter.frontends.rllib.checkpoint.stored import Checkpoint, StoredPolicy
from rlexport.exporter.frontends.rllib.custom_parts import is_traced
from rlexport.exporter.frontends.rllib.frontend import require_policies, without_networks
from rlexport.exporter.frontends.rllib.policy import framework, open_context
from rlexport.exporter.graph.transforms import encoded, members, observed
from rlexport.exporter.options import ConvertOptions
from rlexport.formats.spaces import Array
from rlexport.storage.atomic import new_files

_MOST_TENSORS = 400
_TORCH_NAME = re.compile(r"[^.]+(\.[^.]+)*")
_TENSORFLOW_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)*", re.ASCII)
_OPTIMIZER = re.compile(r".*/(Adam|RMSProp|Momentum)(_\d+)?")
# Vectors of batch normalization, and of recurrent and attention layers.
_OTHER_LAYERS = re.compile(r"(.*[./])?((running|moving)_\w+|\w*(weight|bias|kernel)\w*)", re.DOTALL)


@dataclass(frozen=True)
class Starter:
    source: str
    options: list[str]  # What `rlexport convert` needs besides --code.


@dataclass(eq=False)
class _Layer:
    name: str
    kind: Literal["dense", "conv", "norm"]
    inputs: int
    outputs: int
    window: tuple[int, ...] = ()
    has_bias: bool = True
    variable: str = ""  # What the starter calls its result.
    sources: "list[_Layer]" = field(default_factory=list)  # The layers whose results fit its input.
    may_observe: bool = False  # Whether the observation may be its input.
    is_settled: bool = False  # Whether its input can only be its one source's result, as that is.


def make_starter(checkpoint: Checkpoint, policy_id: str | None = None) -> Starter:
    """Return the starter for a policy. It needs naming only where there are several."""
    names = [name for name in checkpoint.policies if name not in without_networks(checkpoint)]
    if policy_id is None and len(names) != 1:
        raise Error("bad-argument", f"A starter is for one policy. Choose with --policy: {listing(names)}.")
    policy_id = names[0] if policy_id is None else policy_id
    require_policies(checkpoint, "--policy", [policy_id])
    context = open_context(checkpoint, policy_id, ConvertOptions(code=["net.py"]))
    tensors = _named_tensors(context.stored, policy_id)
    is_torch = framework(context) == "torch"
    layers, vectors = _find_layers(tensors, is_torch)
    _find_sources(layers, _observed_widths(context.stored), is_torch)
    steps = _in_running_order(layers)
    for number, layer in enumerate(steps, 1):
        layer.variable = f"h{number}"
    source = _torch_source(layers, steps, vectors) if is_torch else _keras_source(layers, steps, vectors)
    options = ["--policy", policy_id] if len(checkpoint.policies) > 1 else []
    if not is_traced(context):
        options += ["--set", "model.custom_model=net"]
    return Starter(source, options)


def write_starter(starter: Starter, target: Path) -> None:
    if target.suffix != ".py":
        raise Error("bad-argument", f"--starter names a .py file to write, not {brief(str(target), 200)}.")
    with new_files([target]) as (stage,):
        stage.write_text(starter.source, encoding="utf-8")
        try:
            target.touch(exist_ok=False)
        except FileExistsError:
            raise Error(
                "exists",
                f"{brief(str(target), 200)} exists, and a starter replaces nothing. Name a new file.",
            ) from None


def _named_tensors(stored: StoredPolicy, policy_id: str) -> dict[str, Array]:
    """Return the model's tensors, under the names that its code must give them."""
    weights = stored.weights
    if not isinstance(weights, dict | list) or not weights:
        raise Error(
            "no-weights", "The checkpoint holds no separate tensors for this policy, so no layer shows."
        )
    if len(weights) > _MOST_TENSORS:
        raise Error("too-large", f"The policy has {len(weights)} tensors. A starter takes {_MOST_TENSORS}.")
    if isinstance(weights, list):  # Eager TensorFlow saves no names, and lists each kernel before its bias.
        pairs = zip(weights[::2], weights[1::2], strict=False)
        if len(weights) % 2 or any(
            kernel.ndim < 2 or bias.shape != kernel.shape[-1:] for kernel, bias in pairs
        ):
            raise _not_plain(
                f"Its unnamed tensors are not kernels and biases in turn: {listing(item.shape for item in weights)}"
            )
        return {f"layer{at // 2}/{'bias' if at % 2 else 'kernel'}": item for at, item in enumerate(weights)}
    if not any("/" in str(name) for name in weights):
        return {str(name): array for name, array in weights.items()}
    scope = re.compile(rf"^({re.escape(policy_id)}(_wk\d+)?(_\d+)?/)+|:0$")
    short = {scope.sub("", str(name)): array for name, array in weights.items()}
    # Single numbers are the algorithm's coefficients and counters.
    return {name: array for name, array in short.items() if array.ndim and not _OPTIMIZER.fullmatch(name)}


def _find_layers(tensors: dict[str, Array], is_torch: bool) -> tuple[list[_Layer], dict[str, Array]]:
    """Return the layers in their stored order, and the vectors of no layer, such as a free log-std."""
    pattern = _TORCH_NAME if is_torch else _TENSORFLOW_NAME
    left = {
        name: array for name, array in tensors.items() if pattern.fullmatch(name) and array.dtype.kind == "f"
    }
    unknown = [name for name in tensors if name not in left]
    separator = "." if is_torch else "/"
    biases = {"weight": "bias"} if is_torch else {"kernel": "bias", "gamma": "beta"}
    layers = []
    for name, array in list(left.items()):
        owner, _, role = name.rpartition(separator)
        if not (owner and role in biases and array.size):
            continue
        bias = f"{owner}{separator}{biases[role]}"
        shape = array.shape if is_torch else (*array.shape[:-3:-1], *array.shape[:-2])
        has_bias = bias in left and left[bias].shape == shape[:1]
        if array.ndim == 1 and has_bias and role != "kernel":
            layers.append(_Layer(owner, "norm", shape[0], shape[0]))
        elif array.ndim in (2, 3, 4) and role != "gamma":
            kind: Literal["dense", "conv"] = "dense" if array.ndim == 2 else "conv"
            layers.append(_Layer(owner, kind, shape[1], shape[0], shape[2:], has_bias))
        else:
            continue
        del left[name]
        if has_bias:
            del left[bias]
    unknown += [name for name, array in left.items() if array.ndim > 1 or _OTHER_LAYERS.fullmatch(name)]
    if unknown or not layers:
        names = listing(unknown or tensors)
        raise _not_plain(f"These tensors are of no dense layer, convolution or layer norm: {names}")
    return layers, left


def _not_plain(reason: str) -> Error:
    return Error(
        "unsupported",
        f"A starter is for a plain MLP or CNN, and this policy is neither. {reason}. Write the network by hand, as "
        '"Code that needs no Ray" in docs/your-code.md shows.'
        " `rlexport convert --weights-only` writes its tensors.",
    )


def _observed_widths(stored: StoredPolicy) -> set[int] | None:
    """Return the sizes that a layer on the observation or on its members may take, if a space is recorded."""
    spaces = [space for space in (stored.observation_space, stored.model_observation_space) if space]
    widths: set[int] = set()
    for space in spaces:
        nodes = [encoded(member, respects_start=True) for member in members(observed(space))]
        widths.add(sum(node.size for node in nodes))
        widths.update(size for node in nodes for size in (node.size, *node.shape))
    return widths or None


def _find_sources(layers: list[_Layer], observed_widths: set[int] | None, is_torch: bool) -> None:
    """Note what each layer may take. Its input is settled where one thing fits, or it continues a Sequential."""
    before = _predecessors(layers) if is_torch else {}
    ends = [layer for layer in layers if layer not in before.values()]
    for layer in layers:
        if layer in before:
            layer.sources = [before[layer]]
            layer.is_settled = _fits_as_it_is(before[layer], layer)
            continue
        others = [other for other in ends if _first_of(other, before) is not layer]
        layer.sources = [other for other in others if _may_feed(other, layer)]
        layer.may_observe = not layer.sources or layer.inputs in (observed_widths or {layers[0].inputs})
    roots = {layer.inputs for layer in layers if layer.may_observe}
    for layer in layers:
        if layer in before:
            continue
        layer.may_observe = layer.may_observe or (observed_widths is None and layer.inputs in roots)
        widths = [*(other.outputs for other in ends if other is not layer), *roots, *(observed_widths or ())]
        may_join = any(first + second == layer.inputs for first, second in combinations(widths, 2))
        is_only = len(layer.sources) == 1 and not (layer.may_observe or may_join)
        layer.is_settled = is_only and _fits_as_it_is(layer.sources[0], layer)


def _predecessors(layers: list[_Layer]) -> dict[_Layer, _Layer]:
    """Return the layer before each in its Sequential: their names differ only in numbers, and all sizes fit in turn."""
    groups: dict[str, list[tuple[list[int], _Layer]]] = {}
    for layer in layers:
        if found := re.fullmatch(r"(.*?)((?:(?:^|\.)(?:[0-9]{1,9}|_model))+)", layer.name, re.DOTALL):
            place = [int(part) for part in found[2].split(".") if part.isdigit()]
            groups.setdefault(found[1], []).append((place, layer))
    before: dict[_Layer, _Layer] = {}
    for group in groups.values():
        chain = [layer for _, layer in sorted(group, key=lambda item: item[0])]
        pairs = list(zip(chain[1:], chain, strict=False))
        # Layers that are all alike may as well be a list of heads.
        are_alike = len({(layer.inputs, layer.outputs) for layer in chain}) == 1
        if not are_alike and all(_may_feed(source, layer) for layer, source in pairs):
            before.update(pairs)
    return before


def _first_of(layer: _Layer, before: dict[_Layer, _Layer]) -> _Layer:
    while layer in before:
        layer = before[layer]
    return layer


def _may_feed(source: _Layer, layer: _Layer) -> bool:
    if source.kind == "conv" and layer.kind != "conv":
        return layer.inputs % source.outputs == 0
    return source.outputs == layer.inputs and not (source.kind == "dense" and layer.kind == "conv")


def _fits_as_it_is(source: _Layer, layer: _Layer) -> bool:
    return source.outputs == layer.inputs and len(source.window) == len(layer.window)


def _in_running_order(layers: list[_Layer]) -> list[_Layer]:
    """Return the layers with each after what it may take, one branch at a time. Heads come last."""
    feeding = {source for layer in layers for source in layer.sources}
    left = sorted(layers, key=lambda layer: layer not in feeding)
    done: list[_Layer] = []
    while left:
        ready = (layer for layer in left if layer.may_observe or any(item in done for item in layer.sources))
        following = (layer for layer in left if layer.is_settled and layer.sources == done[-1:])
        done.append(next(following, None) or next(ready, left[0]))
        left.remove(done[-1])
    for at, layer in enumerate(done):
        layer.is_settled = layer.is_settled and layer.sources[0] in done[:at]
    return done


_HEAD = '''"""A network that fits a checkpoint's tensors. Replace each call to fill_in, then give this file to --code.

Tensors show only sizes, so take the answers from the training code or its config. A wrong one gives wrong actions,
and no check can tell. A layer's input is written where one result fits, or where its name continues a Sequential.
Add what has no weights: skip connections, pooling, dilation, scaling and masks. Lines may be moved or dropped.
"""

{imports}


def fill_in(blank):
    raise NotImplementedError("This file still has a blank to fill in: " + blank)


def linear(x):
    """The activation of a layer that has none."""
    return x
'''
_TORCH_CLASS = '''

def _attach(model, name, part):
    """Put a layer or a parameter where it gets this name in the checkpoint."""
    *parents, last = name.split(".")
    for parent in parents:
        if not hasattr(model, parent):
            model.add_module(parent, nn.Module())
        model = getattr(model, parent)
    setattr(model, last, part)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
{parts}

    def forward(self, obs):
        part = dict([*self.named_modules(), *self.named_parameters()])
{steps}
'''
_KERAS_CLASS = '''

def _built(name, layer, shape):
    """Make a layer's weights under the name that they have in the checkpoint."""
    with tf.name_scope(name):
        layer.build(shape)
    return layer


class Net(tf.keras.Model):
    def __init__(self):
        super().__init__()
{parts}

    def call(self, obs, training=False):
{steps}
'''


def _torch_source(layers: list[_Layer], steps: list[_Layer], vectors: dict[str, Array]) -> str:
    # A layer that holds another must be there first.
    outer_first = sorted(layers, key=lambda layer: layer.name.count("."))
    parts = [f"_attach(self, {layer.name!a}, {_torch_layer(layer)})" for layer in outer_first]
    parts += [
        f"_attach(self, {name!a}, nn.Parameter(torch.zeros({item.shape})))" for name, item in vectors.items()
    ]
    lines = [f"v{number} = part[{name!a}]" for number, name in enumerate(vectors, 1)]
    for layer in steps:
        given = _input(layer, "channels first")
        if layer.kind == "conv":
            sides = "(left, right, top, bottom)" if len(layer.window) == 2 else "(left, right)"
            given = f"nn.functional.pad({given}, {_blank(f'padding of {layer.variable}: {sides}')})"
        lines += _step(layer, f"part[{layer.name!a}]({given})", "torch.relu, torch.tanh")
    lines += _results(steps, vectors)
    return _file("import torch\nfrom torch import nn", _TORCH_CLASS, parts, lines)


def _torch_layer(layer: _Layer) -> str:
    sizes, bias = f"{layer.inputs}, {layer.outputs}", "" if layer.has_bias else ", bias=False"
    if layer.kind == "dense":
        return f"nn.Linear({sizes}{bias})"
    if layer.kind == "conv":
        stride = _blank(f"stride of {layer.variable}: a number")
        return f"nn.Conv{len(layer.window)}d({sizes}, {layer.window}, stride={stride}{bias})"
    return _blank(f"norm of {layer.variable}: nn.LayerNorm({layer.inputs}), or an nn.GroupNorm, with its eps")


def _keras_source(layers: list[_Layer], steps: list[_Layer], vectors: dict[str, Array]) -> str:
    parts = []
    for layer in layers:
        shape = (None, *[None] * len(layer.window), layer.inputs)
        parts.append(f"self.{layer.variable} = _built({layer.name!a}, {_keras_layer(layer)}, {shape})")
    lines = []
    for number, (name, item) in enumerate(vectors.items(), 1):
        parts.append(f"self.v{number} = tf.Variable(tf.zeros({item.shape}), name={name!a})")
        lines.append(f"v{number} = self.v{number}")
    for layer in steps:
        lines += _step(
            layer, f"self.{layer.variable}({_input(layer, 'channels last')})", "tf.nn.relu, tf.tanh"
        )
    lines += _results(steps, vectors)
    return _file("import tensorflow as tf\n\nlayers = tf.keras.layers", _KERAS_CLASS, parts, lines)


def _keras_layer(layer: _Layer) -> str:
    options = f"name={layer.name.rpartition('/')[2]!a}" + ("" if layer.has_bias else ", use_bias=False")
    if layer.kind == "dense":
        return f"layers.Dense({layer.outputs}, {options})"
    if layer.kind == "conv":
        stride = _blank(f"stride of {layer.variable}: a number")
        padding = _blank(f"padding of {layer.variable}: 'same' or 'valid'")
        return f"layers.Conv{len(layer.window)}D({layer.outputs}, {layer.window}, {stride}, {padding}, {options})"
    epsilon = _blank(f"epsilon of {layer.variable}: 1e-3 unless the code set it")
    return f"layers.LayerNormalization(epsilon={epsilon}, {options})"


def _input(layer: _Layer, layout: str) -> str:
    if layer.is_settled:
        return layer.sources[0].variable
    wanted = f"{layer.inputs} channels, {layout}" if layer.kind == "conv" else f"{layer.inputs} numbers"
    choices = ["obs"] if layer.may_observe else []
    choices += [
        source.variable if _fits_as_it_is(source, layer) else f"{source.variable} (reshaped)"
        for source in layer.sources
    ]
    return _blank(f"input of {layer.variable}: {wanted}, perhaps from {' or '.join(choices)}")


def _step(layer: _Layer, call: str, examples: str) -> list[str]:
    activation = _blank(f"activation of {layer.variable}: such as {examples} or linear")
    return [f"{layer.variable} = {call}", f"{layer.variable} = {activation}({layer.variable})"]


def _results(steps: list[_Layer], vectors: dict[str, Array]) -> list[str]:
    taken = {layer.sources[0] for layer in steps if layer.is_settled}
    sizes = {layer.variable: layer.outputs for layer in steps if layer not in taken}
    sizes |= {f"v{number}": item.size for number, item in enumerate(vectors.values(), 1)}
    shown = ", ".join(f"{name} has {size}" for name, size in sizes.items())
    outputs = _blank(f"outputs: the logits with any mask, means then log-stds, or Q-values ({shown})")
    singles = [layer.variable for layer in steps if layer.outputs == 1]
    if not singles:
        return [f"return {outputs}"]
    value = _blank(f"value: {' or '.join([*singles, 'None'])}")
    return [f"outputs = {outputs}", f"return outputs, {value}"]


def _blank(question: str) -> str:
    """Return a blank. The question holds no text from the checkpoint."""
    return f'fill_in("{question}")'


def _file(imports: str, template: str, parts: list[str], steps: list[str]) -> str:
    built, run = ("\n".join(" " * 8 + line for line in lines) for lines in (parts, steps))
    return _HEAD.format(imports=imports) + template.format(parts=built, steps=run)
