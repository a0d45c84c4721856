"""Ordinary torch converts, and each operator gives torch's own answer."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import rlexport

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SOURCE = Path(__file__).with_name("models") / "operators.py"


def convert(folder, names, width, **options):
    import gymnasium

    state = {"default_policy": {"weights": {"scale": np.ones(1, "f")}, "global_timestep": 0}}
    worker = pickle.dumps({"state": state, "filters": {}})
    (folder / "checkpoint-1").write_bytes(pickle.dumps({"worker": worker}))
    return rlexport.convert(
        folder / "checkpoint-1",
        folder / "out",
        code=f"{SOURCE}:Operators",
        spaces=(gymnasium.spaces.Box(-9, 9, (6,)), gymnasium.spaces.Discrete(len(names) * width)),
        settings={"algorithm": "PG", "model.custom_model_config.names": names},
        **options,
    )


@pytest.fixture(scope="module")
def operators(tmp_path_factory):
    """The names, the live model, and its artifact."""
    code = runpy.run_path(str(SOURCE))
    names = [*code["FUNCTIONS"], *code["LAYERS"]]
    return (
        names,
        code["Operators"](names),
        convert(tmp_path_factory.mktemp("operators"), names, code["WIDTH"]),
    )


def test_each_operator_gives_torchs_answer(operators):
    import torch

    names, model, artifact = operators
    policy, random = rlexport.load(artifact), np.random.default_rng(0)
    drawn = [random.normal(size=(4, 6)) * scale for scale in (1e-4, 1, 3)]
    drawn.append(np.where(random.random((4, 6)) < 0.5, runpy.run_path(str(SOURCE))["ABSENT"], drawn[1]))
    wrong = set()
    for row in np.concatenate([*drawn, random.integers(-1, 2, (12, 6)), np.zeros((1, 6))]).astype("f"):
        with torch.no_grad():
            expected = model(torch.from_numpy(row[None])).numpy().reshape(len(names), -1)
        found = policy.decide(row).dist_inputs.reshape(expected.shape)
        is_close = np.isclose(found, expected, rtol=1e-4, atol=1e-4).all(1)
        wrong |= {name for name, close in zip(names, is_close, strict=True) if not close}
    assert not wrong


def test_ties_are_named_with_their_line(tmp_path):
    """The advice is the operator "stable sort"."""
    with pytest.raises(rlexport.Error, match=r"ties for topk at .*operators\.py, line .*stable=True"):
        convert(tmp_path, ["topk of ties"], runpy.run_path(str(SOURCE))["WIDTH"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("one row only", "one row.*torch.where"),
        ("overlap", "lose that write.*torch.where"),
        ("numpy", "read-only"),
    ],
)
def test_lost_writes_are_named_with_their_line(name, words, tmp_path):
    with pytest.raises(rlexport.Error, match=rf"operators\.py, line \d+.*{words}"):
        convert(tmp_path, [name], runpy.run_path(str(SOURCE))["WIDTH"])


@pytest.mark.parametrize(
    ("name", "is_named"), [("write to a view", True), ("write to a split", True), ("atan2", False)]
)
def test_for_an_old_torch_a_write_to_a_view_is_named(name, is_named):
    import torch

    from rlexport.isolation.guest.tracing.torch_aliases import line_that_writes_to_a_view

    step = runpy.run_path(str(SOURCE))["FUNCTIONS"][name]

    def run():
        x = torch.ones(2, 6)
        x[:, 0] += 1
        step(x)

    line = line_that_writes_to_a_view(run)
    assert "operators.py, line" in line if is_named else line is None
