"""Operators and layers that people put in policies. Each takes a batch of 6 numbers. It runs on Python 3.7."""

import torch
from torch import atan2 as imported_atan2
from torch import nn
from torch.nn import functional as F

ABSENT = -7.25


def grid(x):
    return x.reshape(-1, 2, 3)


def image(x):
    return (x[:, :, None] * x[:, None, :] + x[:, :, None]).tanh()[:, None].repeat(1, 2, 1, 1)


def tokens(x):
    return torch.cat([x, x.flip(1)], 1).tanh().reshape(-1, 3, 4)


def padding(x):
    """Up to two tokens at the end are padding."""
    return torch.arange(3)[None] > (x[:, :2] > 0).long().sum(1, keepdim=True)


def gaps(x):
    """Any token but the last may be padding."""
    return torch.cat([x[:, :2] > 0, torch.zeros_like(x[:, :1]) > 0], 1)


def future():
    return torch.ones(3, 3).triu(1) > 0


def index(x):
    return (x > 0).long().sum(1)


def encoder(norm=None, **options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0, **options), 2, norm)


def attend(x, **options):
    heads = tokens(x).reshape(-1, 3, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.flip(2), heads * 2, **options)


def squeezed_in_place(x):
    y = x[:, None, :, None] + 1
    y.squeeze_((1, 3))
    return y @ torch.ones(6, 2)


def whole(x):
    return x.round().long()


def divided_in_place(x):
    quotient, rest, half = whole(x), x.clone(), x.clone()
    quotient //= 3
    rest %= 0.1
    half /= 2
    return torch.cat([quotient, rest, half], 1)


def written(write, view=lambda y: y):
    """Return a step that takes a view of a copy, writes, and gives both. No sample of a conversion holds `ABSENT`."""

    def step(x):
        y = x.clone()
        part = view(y)
        write(y, part)
        return torch.cat([y, part.reshape(x.shape[0], -1)], 1)

    return step


def clear(y, part):
    part[part == ABSENT] = 0


def fill(y, part):
    part.masked_fill_(part == ABSENT, 0)


def assigned(y, part):
    y[:, 1:3] = y[:, 3:5] * 2
    y[:, 0] += y[:, 5]
    y[y == ABSENT] = 0
    y[:, 3:][:, 1] = 4
    y[:, None, 2] = 3
    part[:, 0, :2] = y[None, :, 2:3] - y[:, 5:]
    part[part[:, :, 0] > 1] = 1
    y[:, 4:].copy_(y[:, :2] > 0)
    y[torch.arange(y.shape[0]), index(y) % 6] = 5


def replaced_data(y, part):
    y.data = torch.where(y == ABSENT, torch.zeros_like(y), y)
    y[:, :2].add_(1)


def reshaped_in_place(y, part):
    y.unsqueeze_(1)
    part.unsqueeze_(2)
    fill(y, part)
    y.squeeze_(1)


def written_to_reshaped(x):
    """`reshape` gives a view of one row, and a copy of several."""
    y = x.clone()
    fill(y, y[:, 3:].reshape(-1))
    return y


def written_to_numpy(y, part):
    part.detach().numpy()[part.detach().numpy() == ABSENT] = 0


def written_in_pieces(x):
    y, start, pieces = torch.zeros(x.shape[0], 6), 0, []
    for _ in range(3):
        pieces.append(y[:, start : start + x.shape[1] // 3])
        start += x.shape[1] // 3
    for at, piece in enumerate(pieces):
        piece.copy_(x[:, at : at + 2])
    return y


def written_in_inference_mode(x):
    with torch.inference_mode():
        return written(fill, grid)(x)


def nodes(x):
    """Six edges lead to three of four nodes."""
    return (x > 0).long() + (x > 1).long()


def reduced(x, **options):
    kinds = ("sum", "prod", "mean", "amax", "amin")
    return torch.cat([x[:, :4].scatter_reduce(1, nodes(x), x.tanh(), kind, **options) for kind in kinds], 1)


def added_by_node(x):
    targets = (nodes(x) + 4 * torch.arange(x.shape[0])[:, None]).reshape(-1)
    messages = torch.stack([x, x.tanh()], 2).reshape(-1, 2)
    return torch.ones(x.shape[0] * 4, 2).index_add_(0, targets, messages, alpha=2).reshape(-1, 8)


def unseen(x):
    """All three tokens may be padding."""
    return x[:, :3] <= 0


def attention(**options):
    layer = nn.MultiheadAttention(4, 2, **options)
    nn.init.normal_(layer.out_proj.bias)
    return layer


def attended_both_ways(net, x):
    """Self-attention takes the fused kernel, which gives NaN for no keys. The other call gives the bias."""
    keys, options = tokens(x), {"key_padding_mask": unseen(x), "need_weights": False}
    results = [net(query, keys, keys, **options)[0] for query in (keys, keys[:, :1], keys)]
    return torch.cat(results, 1).nan_to_num(7)


FUNCTIONS = {
    "write to a view": written(clear, grid),
    "write to a slice": written(clear, lambda y: y[:, 3:]),
    "write to a split": written(fill, lambda y: y.split(3, 1)[1]),
    "write to a column": written(fill, lambda y: y.unbind(1)[4]),
    "write to a view of views": written(fill, lambda y: grid(y).transpose(1, 2)[:, 1:].unsqueeze(1)),
    "write to T": written(lambda y, part: fill(y, y.T[2:])),
    "write to data": written(fill, lambda y: y.data),
    "write to detach": written(clear, lambda y: y.detach()),
    "write to the base": written(lambda y, part: clear(y, y), lambda y: y[:, 2:]),
    "write to a sibling": written(lambda y, part: fill(y, y[:, :4]), lambda y: y[:, 2:]),
    "write under an expansion": written(lambda y, part: fill(y, y), lambda y: y[:, None].expand(-1, 2, -1)),
    "write by an option": written(lambda y, part: F.relu(part, inplace=True), grid),
    "write by a stand-in": written(lambda y, part: part.trunc_(), grid),
    "write to a mask": lambda x: written(lambda y, part: part.copy_(~part), lambda y: y[:, 3:])(x > 0),
    "write to a copy or a view": lambda x: written_to_reshaped(x)[:, :3],
    "assignments": written(assigned, grid),
    "assignment to data": written(replaced_data, lambda y: y[:, 1:]),
    "reshape in place": written(reshaped_in_place, lambda y: y[:, 3:]),
    "write in pieces": written_in_pieces,
    "write in inference mode": written_in_inference_mode,
    "index_add": added_by_node,
    "index_add, last axis": lambda x: torch.index_add(x, -1, torch.tensor([1, 1, 0, 5, 1, 0]).int(), x),
    "index_reduce": lambda x: x.index_reduce(
        1, torch.tensor([1, 1, 0]), x[:, 3:], "amax", include_self=False
    ),
    "index_put": lambda x: x.clone().index_put_((torch.arange(x.shape[0]), index(x) % 6), x[:, 0]),
    "index_put, adding": lambda x: grid(x.clone()).index_put_(
        (torch.arange(x.shape[0])[:, None], nodes(x) - 2 + (x <= 0).long()), x[:, :, None], accumulate=True
    ),
    "scatter_add": lambda x: grid(x).scatter_add(2, nodes(x)[:, None, :2], grid(x)),
    "scatter_reduce": reduced,
    "scatter_reduce, without self": lambda x: reduced(x, include_self=False),
    "scatter_reduce of integers": lambda x: whole(x).scatter_reduce_(1, nodes(x)[:, :4], whole(x), "mean"),
    "median": lambda x: x.median(1).values + torch.median(grid(x), dim=-1, keepdim=True)[0].sum((1, 2)),
    "median's index": lambda x: torch.stack([x.sign().median(1).indices, whole(x).median(1)[1]], 1),
    "median of NaN": lambda x: (x / x * x).median(1)[0].nan_to_num(7),
    "sdpa of no keys": lambda x: attend(x, attn_mask=(~unseen(x)).float().log()[:, None, None]),
    ">>": lambda x: whole(x) >> 1,
    "clamp of integers": lambda x: whole(x).clamp(min=0.5) + torch.clip(whole(x), -1, 1),
    "softplus with a threshold": lambda x: F.softplus(x, 2, 1) + nn.Softplus(threshold=1)(x),
    "atan2": lambda x: torch.atan2(x[:, :3], x[:, 3:]),
    "atan2 on the axes": lambda x: x.sign()[:, :, None].atan2(x.sign()[:, None]),
    "atan2 of minus zero": lambda x: torch.atan2(-x[:, :3], -x[:, 3:]),
    "atan2 imported": lambda x: imported_atan2(x[:, :3] * 0, x[:, 3:]),
    "atan2 in place": lambda x: x[:, :3].clone().atan2_(other=x[:, 3:]),
    "atan2 of integers": lambda x: torch.arctan2((x[:, :3] > 0).long(), (x[:, 3:] > 0).long() - 1),
    "squeeze of axes": lambda x: torch.squeeze(x[:, None, :, None], dim=[-1, 1, 2]) @ torch.ones(6, 2),
    "squeeze method": lambda x: x[:, None, :, None].squeeze((1, 3)) + x[:, None, :, None].squeeze(1, 3),
    "squeeze in place": squeezed_in_place,
    "sdpa": attend,
    "sdpa causal": lambda x: attend(x, is_causal=True, scale=0.3),
    "sdpa masked": lambda x: attend(x, attn_mask=x[:, None, None, :3] > 0),
    "sdpa biased": lambda x: attend(x, attn_mask=x[:, None, None, :3].tanh()),
    "hypot": lambda x: torch.hypot(x[:, :3], x[:, 3:]),
    "log1p": lambda x: x.abs().log1p(),
    "expm1": lambda x: torch.expm1(x.tanh()),
    "symexp": lambda x: x.sign() * torch.special.expm1(x.abs().clamp(max=3)),
    "tan": lambda x: x.tanh().tan(),
    "asin": lambda x: x.clamp(-1, 1).asin(),
    "acos": lambda x: x.clamp(-1, 1).acos(),
    "sinh": lambda x: x.clamp(-4, 4).sinh(),
    "cosh": lambda x: torch.cosh(x.clamp(-4, 4)),
    "asinh": lambda x: x.asinh(),
    "acosh": lambda x: (1 + x.abs()).acosh(),
    "atanh": lambda x: (x.tanh() * 0.99).atanh(),
    "erfc": lambda x: x.erfc(),
    "exp2": lambda x: x.tanh().exp2(),
    "log2": lambda x: (x.abs() + 1).log2() + (x.abs() + 1).log10(),
    "logit": lambda x: torch.logit(x.sigmoid(), 0.01),
    "logaddexp": lambda x: torch.logaddexp(x[:, :3], x[:, 3:]),
    "logsumexp": lambda x: x.logsumexp(1),
    "rsqrt": lambda x: (x.square() + 1).rsqrt(),
    "degrees": lambda x: torch.deg2rad(x) + torch.rad2deg(x.tanh()) / 60,
    "remainder": lambda x: x.clamp(-9, 9) % 2 + x.clamp(-9, 9).fmod(2),
    "trunc": lambda x: x.trunc(),
    "frac": lambda x: x.frac(),
    "floor division": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "// of integers": lambda x: torch.cat([whole(x) // 3, whole(x) // -2, 7 // (whole(x) * 2 + 1)], 1),
    "// of int32": lambda x: torch.floor_divide(whole(x).int(), 3) + whole(x).int().floor_divide(-4),
    "// of floats": lambda x: torch.cat(
        [x // 0.1, x // -2, whole(x) // 1.5, x.div(0.1, rounding_mode="floor")], 1
    ),
    "// of sizes": lambda x: x.split(x.shape[1] // 2, 1)[1][:, : -(-x.shape[1] // 4)],
    "% of integers": lambda x: torch.cat(
        [whole(x) % 3, whole(x) % -2, 7 % (whole(x) * 2 + 1), whole(x).fmod(3)], 1
    ),
    "% of floats": lambda x: torch.cat([x % 0.1, torch.remainder(x, -0.1), 1 % (x.abs() + 0.1)], 1),
    "division in place": divided_in_place,
    "diag_embed": lambda x: torch.diag_embed(x) + grid(x).diag_embed(-3).sum(1),
    "diag_embed elsewhere": lambda x: torch.diag_embed(grid(x), offset=1, dim1=3, dim2=1),
    "stable sort": lambda x: x.sign().sort(dim=1, descending=True, stable=True).indices[..., :4],
    "stable argsort": lambda x: torch.argsort(whole(x), dim=1, stable=True) + whole(x).argsort(axis=1),
    "topk of equal things": lambda x: x.sign().gather(1, x.sign().topk(2, axis=1)[1]),
    "lerp": lambda x: torch.lerp(x, x.flip(1), 0.3),
    "nan_to_num": lambda x: torch.nan_to_num(x / x, 2.0),
    "maximum": lambda x: torch.maximum(x, -x) + torch.minimum(x, x * 2),
    "one_hot": lambda x: F.one_hot(index(x), 7),
    "masked_fill": lambda x: x.masked_fill(x < 0, -2),
    "gather": lambda x: x.gather(1, x.argmax(1, keepdim=True)),
    "take_along_dim": lambda x: torch.take_along_dim(x, x.argmax(1, keepdim=True), 1),
    "scatter": lambda x: x.scatter(1, index(x)[:, None] % 6, 1.0),
    "index by row": lambda x: x[torch.arange(x.shape[0]), index(x) % 6],
    "einsum": lambda x: torch.einsum("bij,bkj->bik", grid(x).tanh(), grid(x).tanh()),
    "cumsum": lambda x: x.tanh().cumsum(1),
    "cumprod": lambda x: x.tanh().cumprod(1),
    "diff": lambda x: x.diff(dim=1),
    "normalize": lambda x: F.normalize(x),
    "norm": lambda x: x.norm(dim=1) + torch.linalg.norm(x, dim=1),
    "cosine": lambda x: F.cosine_similarity(x[:, :3], x[:, 3:]),
    "cdist": lambda x: torch.cdist(grid(x), grid(x).flip(2)),
    "cdist 1": lambda x: torch.cdist(grid(x), grid(x), p=1),
    "cross": lambda x: torch.cross(x[:, :3].tanh(), x[:, 3:].tanh(), dim=1),
    "topk": lambda x: x.topk(2)[0],
    "sort": lambda x: x.sort(1)[0] + x.sort(1, descending=True)[0] * 2,
    "amax": lambda x: grid(x).amax((1, 2)) + x.amin(1),
    "any": lambda x: (x > 0).any(1).float() + (x > 0).all(1).float(),
    "std": lambda x: x.tanh().std(1) + x.tanh().var(1, unbiased=False),
    "roll": lambda x: x.roll(2, 1) + x.roll(-1, -1),
    "flip": lambda x: grid(x).flip(1, 2),
    "unflatten": lambda x: x.unflatten(1, (2, 3)).sum(1),
    "movedim": lambda x: grid(x).movedim(1, -1),
    "swapaxes": lambda x: grid(x).swapaxes(1, 2),
    "mT": lambda x: grid(x).mT,
    "diagonal": lambda x: image(x).diagonal(dim1=2, dim2=3),
    "tril": lambda x: image(x).tril(),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "chunk": lambda x: torch.stack(x.chunk(2, 1), 2) + torch.stack(x.unbind(1), 1).reshape(-1, 3, 2),
    "broadcast_to": lambda x: x[:, None].broadcast_to(x.shape[0], 2, 6),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(image(x), 2) + F.adaptive_avg_pool2d(image(x), 1),
    "adaptive average, uneven": lambda x: F.adaptive_avg_pool2d(image(x), (4, None)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(image(x), 1),
    "adaptive max, uneven": lambda x: F.adaptive_max_pool1d(grid(x), 2),
    "pooling": lambda x: F.max_pool2d(image(x), 3, 2, 1) + F.avg_pool2d(image(x), 2),
    "pad": lambda x: F.pad(image(x), (1, 2, 0, 1), "reflect") + F.pad(image(x), (1, 2, 0, 1), "replicate"),
    "circular pad": lambda x: F.pad(grid(x), (1, 1), "circular"),
    "gelu": lambda x: F.gelu(x),
    "gelu by tanh": lambda x: F.gelu(x, approximate="tanh"),
    "activations": lambda x: F.silu(x) + F.softplus(x) + F.hardswish(x) + F.relu6(x) + F.softsign(x),
    "mish": lambda x: F.mish(x),
    "logsigmoid": lambda x: F.logsigmoid(x * 50),
    "as layers": lambda x: nn.LogSigmoid()(x) + nn.AdaptiveMaxPool1d(1)(x[:, None])[:, 0],
    "glu": lambda x: F.glu(x),
}
# What torch leaves undefined.
UNDEFINED = {"topk of ties": lambda x: x.sign().repeat(1, 2).topk(2, largest=False).indices}
# Writes that a trace can't follow.
LOST = {
    "one row only": written_to_reshaped,
    "overlap": written(fill, lambda y: y.unfold(1, 2, 1)),
    "numpy": written(written_to_numpy),
}
# How to make each layer, and how to call it.
LAYERS = {
    "GRUCell": (lambda: nn.GRUCell(6, 3), lambda net, x: net(x.tanh(), x[:, :3].tanh())),
    "LSTMCell": (lambda: nn.LSTMCell(6, 3), lambda net, x: net(x.tanh(), (x[:, :3].tanh(), x[:, 3:]))[0]),
    "LSTM": (lambda: nn.LSTM(4, 3, batch_first=True, bidirectional=True), lambda net, x: net(tokens(x))[0]),
    "GroupNorm": (lambda: nn.GroupNorm(2, 2, 0.01), lambda net, x: net(image(x))),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(2, 0.01), lambda net, x: net(image(x))),
    "RMSNorm": (lambda: nn.RMSNorm(6), lambda net, x: net(x)),
    "Embedding": (lambda: nn.Embedding(7, 3), lambda net, x: net(index(x))),
    "Bilinear": (lambda: nn.Bilinear(3, 3, 2), lambda net, x: net(x[:, :3].tanh(), x[:, 3:].tanh())),
    "Conv, same": (lambda: nn.Conv2d(2, 2, 3, padding="same"), lambda net, x: net(image(x))),
    "attention": (
        lambda: nn.MultiheadAttention(4, 2),
        lambda net, x: net(*[tokens(x).transpose(0, 1)] * 3, key_padding_mask=gaps(x))[0].transpose(0, 1),
    ),
    "attention, batch first": (
        lambda: nn.MultiheadAttention(4, 2, batch_first=True),
        lambda net, x: net(*[tokens(x)] * 3, attn_mask=future(), need_weights=False)[0],
    ),
    "attention to no keys": (lambda: attention(batch_first=True), attended_both_ways),
    "attention to no keys, with weights": (
        attention,
        lambda net, x: net(*[tokens(x).transpose(0, 1)] * 3, unseen(x))[0].transpose(0, 1).nan_to_num(7),
    ),
    "encoder of no keys": (
        encoder,
        lambda net, x: net(tokens(x).transpose(0, 1), src_key_padding_mask=unseen(x)).transpose(0, 1),
    ),
    "fused encoder of no keys": (
        lambda: encoder(batch_first=True, norm_first=True),
        lambda net, x: net(tokens(x), src_key_padding_mask=unseen(x)).nan_to_num(7),
    ),
    "encoder": (encoder, lambda net, x: net(tokens(x).transpose(0, 1), future()).transpose(0, 1)),
    "encoder, norm first": (
        lambda: encoder(batch_first=True, norm_first=True, activation="gelu"),
        lambda net, x: net(tokens(x), src_key_padding_mask=gaps(x)),
    ),
    "encoder, causal": (lambda: encoder(batch_first=True), lambda net, x: net(tokens(x), future())),
    "encoder, padded": (
        lambda: encoder(nn.LayerNorm(4), batch_first=True),
        lambda net, x: net(tokens(x), src_key_padding_mask=padding(x)),
    ),
    "encoder, with gaps": (
        lambda: encoder(batch_first=True),
        lambda net, x: net(tokens(x), src_key_padding_mask=gaps(x)) * ~gaps(x)[:, :, None],
    ),
    "decoder": (
        lambda: nn.TransformerDecoderLayer(4, 2, 8, 0.0, batch_first=True),
        lambda net, x: net(tokens(x), tokens(-x), future()),
    ),
}


WIDTH = 150  # For each one's results.


class Operators(nn.Module):
    """The named operators side by side. Layers get their weights from a seed, and the checkpoint has only `scale`."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(1))
        self.steps = [
            {**FUNCTIONS, **UNDEFINED, **LOST}.get(name) or with_layer(*LAYERS[name]) for name in names
        ]

    def forward(self, x):
        results = [step(x * self.scale).float().reshape(x.shape[0], -1) for step in self.steps]
        return torch.cat([F.pad(result, (0, WIDTH - int(result.shape[1]))) for result in results], 1)


def with_layer(make, call):
    layer = make().eval().requires_grad_(False)
    return lambda x: call(layer, x)
