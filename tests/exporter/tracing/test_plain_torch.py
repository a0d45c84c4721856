"""Torch code that needs no Ray, and the checks that every trace passes."""

import shutil
from textwrap import indent

import numpy as np
import pytest

import rlexport
from tests.cases import Case

pytestmark = pytest.mark.slow
MASKED, GRU = Case("2.61.0-ppo-torch-action-mask"), Case("2.61.0-ppo-torch-custom-gru")
MASKED_SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, hiddens, num_outputs):
        super().__init__()
        sizes = zip([6, *hiddens], hiddens)
        self.body = nn.Sequential(*(part for pair in sizes for part in (nn.Linear(*pair), nn.Tanh())))
        self.logits, self.value = nn.Linear(hiddens[-1], num_outputs), nn.Linear(hiddens[-1], 1)
{setup}

    def forward(self, obs):
        x, mask = obs["observations"], obs["action_mask"]
{change}
        logits = self.logits(self.body(x))
        {masking}
        return logits, self.value(self.body(x))
"""
GRU_SOURCE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width, memory):
        super().__init__()
        self.embed, self.gru = nn.Linear(5, width), nn.GRU(width, memory)
        parts = dict(norm=nn.LayerNorm(width), up=nn.Linear(width, 2 * width), down=nn.Linear(2 * width, width))
        self.block = nn.ModuleDict(parts)
        self.mean, self.value = nn.Linear(memory, 2), nn.Linear(memory, 1)
        self.log_std = nn.Parameter(torch.zeros(2))

    def get_initial_state(self):
        return torch.zeros(self.gru.hidden_size)

    def forward(self, obs, state):
        x = self.embed(obs)
        x = x + self.block.down(nn.functional.gelu(self.block.up(self.block.norm(x))))
        state = self.gru(x[None], state[None])[1].squeeze(0)
        mean = self.mean(state)
        return torch.cat([mean, self.log_std.expand_as(mean)], 1), self.value(state), state

def build(model_config):
    return Net(model_config["width"], model_config["memory"])
"""


def convert(
    folder, change="", setup="", masking="logits = logits + mask.float().log().clamp(min=-1e9)", **options
):
    source = MASKED_SOURCE.format(
        setup=indent(setup, " " * 8), change=indent(change, " " * 8), masking=masking
    )
    (folder / "net.py").write_text(source)
    return MASKED.convert(folder / "out", code=folder / "net.py", **options)


def test_guards_and_logging_are_no_branches(tmp_path):
    change = "assert x.isfinite().all()\nself.seen = x.mean().item()\nif x.shape[1] != 6 or x.max() > 9:\n    print(x)"
    MASKED.assert_matches(rlexport.load(convert(tmp_path, change)))


def test_minus_infinity_masks(tmp_path):
    policy = rlexport.load(convert(tmp_path, masking="logits[mask == 0] = -torch.inf"))
    for step in MASKED.episodes()[0]:
        mask = step["obs"]["action_mask"]
        assert np.array_equal(np.isneginf(policy.decide(step["obs"]).dist_inputs), mask == 0)
        assert policy.act(step["obs"]) == step["action"]
        assert all(mask[policy.act(step["obs"], explore=True, seed=seed)] for seed in range(8))


def test_recurrent_factory_gives_one_id_wherever_it_lies(tmp_path):
    artifacts = []
    for folder in (tmp_path / "first", tmp_path / "other place"):
        shutil.copytree(GRU.checkpoint, folder / "run")
        (folder / "my-net.py").write_text(GRU_SOURCE)
        artifacts.append(
            rlexport.convert(folder / "run", folder / "out", code=f"{folder / 'my-net.py'}:build")
        )
    GRU.assert_matches(rlexport.load(artifacts[0]))
    assert artifacts[0].id == artifacts[1].id
    files = [path for path in artifacts[0].path.rglob("*") if path.is_file()]
    assert not any(
        text in path.read_bytes() for path in files for text in (tmp_path.name.encode(), b"my-net")
    )


@pytest.mark.parametrize(
    ("change", "setup", "code", "words"),
    [
        # No sample comes near this one.
        ("if x.max() > 1e9:\n    x = x.clamp(max=1e9)", "", "unsupported", r"net\.py, line 15"),
        ("x = torch.from_numpy(x.numpy() * 2)", "", "unsupported", "depends on the data"),
        ("if len(x) == 1:\n    x = -x", "", "unsupported", "code depends on the batch size"),
        ("x = x * len(x) / x.shape[0]", "", "unsupported", "has kept a batch size"),
        (
            "x = self.angle(x, x)",
            "self.angle = torch.jit.trace(lambda y, x: y.atan2(x), (torch.ones(1), torch.ones(1)))",
            "unsupported",
            r"obs\['observations'\] = \[.*exported wrongly.*net\.py, line 1[15]",
        ),
        ("x = x.lgamma()", "", "unsupported", r"can't export the model at .*net\.py, line 15: .*lgamma"),
        ("x = x - x.mean(0)", "", "unsupported", "others in its batch"),
        ("x = nn.functional.dropout(x)", "", "unsupported", "different answers to the same input"),
        ("x = self.extra[0](x)", "self.extra = [nn.Linear(6, 6)]", "no-weights", "never saved"),
        (
            "x = x * x[:, :4].reshape(-1, 2, 2).det()[:, None]",
            "",
            "unsupported",
            r"operators.*Det.*net\.py, line 15",
        ),
        ("", "self.extra = nn.Linear(1, 1)", "mismatch", "checkpoint lacks 'extra.weight'"),
    ],
    ids=[
        "rare branch",
        "numpy",
        "batch size",
        "kept size",
        "wrong operator",
        "no export",
        "mixed rows",
        "random",
        "unsaved",
        "operator",
        "weights",
    ],
)
def test_refusals(change, setup, code, words, tmp_path):
    with pytest.raises(rlexport.Error, match=words) as caught:
        convert(tmp_path, change, setup)
    assert caught.value.code == code


def test_settings_reach_the_code(tmp_path):
    with pytest.raises(rlexport.Error, match=r"\(3, 6\) in the model"):
        convert(tmp_path, settings={"model": {"hiddens": [3, 3]}})
