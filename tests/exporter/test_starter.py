"""`rlexport inspect --starter`: a network that fits the tensors, and guesses nothing."""

import ast
import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import rlexport
from rlexport.exporter.frontends.rllib.frontend import read_chosen
from rlexport.exporter.frontends.rllib.starter import make_starter
from rlexport.exporter.options import ConvertOptions
from tests.cases import Case, run_cli

MASKED = Case("2.61.0-ppo-torch-action-mask")
BLANK = re.compile(r'fill_in\("([\w ]+):[^"]*"\)')


def starter_of(path):
    return make_starter(read_chosen(path, ConvertOptions()))


def starter_for(folder, shapes):
    weights = {name: np.ones(shape, "f") for name, shape in shapes.items()}
    worker = {"state": {"default_policy": {"weights": weights, "global_timestep": 0}}, "filters": {}}
    (folder / "checkpoint-1").write_bytes(pickle.dumps({"worker": pickle.dumps(worker)}))
    return starter_of(folder / "checkpoint-1").source


def answers(inputs, activations, **others):
    """Return the answers to the blanks, from those for h1, h2 and so on. A dash stands for no blank."""
    found = {key.replace("_", " "): text for key, text in others.items()}
    for kind, texts in (("input", inputs), ("activation", activations)):
        found |= {f"{kind} of h{at}": text for at, text in enumerate(texts.split(), 1) if text != "-"}
    return found


FILLED = {
    "2.61.0-ppo-torch-action-mask": answers(
        "obs['observations']",
        "torch.tanh torch.tanh linear linear",
        outputs="h3 + obs['action_mask'].float().log().clamp(min=-1e9)",
        value="h4",
    ),
    "2.9.3-ppo-torch-custom-action-mask": answers(
        "obs['board'] - obs['board'] - h2 h4",
        "torch.tanh " * 4 + "linear linear",
        outputs="(h5 * v1).masked_fill(obs['action_mask'] == 0, -3.4e38)",
        value="h6",
    ),
    "2.61.0-ppo-torch-cartpole": answers(
        "obs - obs - h2 h4", "torch.tanh " * 4 + "linear linear", outputs="h5", value="h6"
    ),
    "1.2.0-ppo-torch-strided-1": answers(
        "obs.permute(0,3,1,2) - obs.permute(0,3,1,2)",
        "linear " * 5,
        outputs="h2.flatten(1)",
        value="h5",
        **{f"stride_of_h{at}": "3" if at in (1, 3) else "1" for at in range(1, 6)},
        **{f"padding_of_h{at}": "(-1, 0, -1, 0)" if at in (1, 3) else "(0, 0, 0, 0)" for at in range(1, 6)},
    ),
    "1.13.0-ppo-tf2-dict-obs": answers(
        "tf.concat(tf.nest.flatten(obs),1) " * 2 + "h1 h2 h3 h4",
        "tf.tanh " * 4 + "linear linear",
        outputs="h5",
        value="h6",
    ),
    "2.9.3-ppo-tf-custom-keras": answers(
        "obs h1 - h1+h3 h4 h4",
        "tf.nn.elu tf.tanh " + "linear " * 4,
        epsilon_of_h4="1e-3",
        outputs="0.25 * h5",
        value="h6",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILLED)
def test_a_filled_starter_gives_rllibs_answers(name, tmp_path):
    case = Case(name)
    starter = starter_of(case.checkpoint)
    assert set(BLANK.findall(starter.source)) == FILLED[name].keys()
    (tmp_path / "net.py").write_text(BLANK.sub(lambda blank: FILLED[name][blank[1]], starter.source))
    settings = dict(option.split("=") for option in starter.options[1::2]) | (case.hints["settings"] or {})
    case.assert_matches(
        rlexport.load(case.convert(tmp_path / "out", code=tmp_path / "net.py", settings=settings))
    )


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_keras_convolution_and_a_free_vector(tmp_path):
    from gymnasium.spaces import Box

    shapes = {
        "net/conv/kernel": (2, 3, 4, 1),
        "net/conv/bias": (1,),
        "log_std": (1,),
        "net/conv/bias/Adam": (1,),
    }
    source = starter_for(tmp_path, {f"default_policy/{name}": shape for name, shape in shapes.items()})
    filled = answers("obs", "linear", stride_of_h1="1", padding_of_h1="'valid'", value="None")
    filled["outputs"] = "tf.concat([h1[:, 0, 0], 0 * h1[:, 0, 0] + v1], 1)"
    (tmp_path / "net.py").write_text(BLANK.sub(lambda blank: filled[blank[1]], source))
    artifact = rlexport.convert(
        tmp_path / "checkpoint-1",
        tmp_path / "out",
        code=tmp_path / "net.py",
        spaces=(Box(0, 1, (2, 3, 4)), Box(-1, 1, (1,))),
        settings={"algorithm": "PG"},
    )
    assert rlexport.load(artifact).decide(np.ones((2, 3, 4), "f")).dist_inputs.tolist() == [25, 1]


@pytest.mark.slow
def test_a_blank_stops_the_conversion(tmp_path):
    (tmp_path / "net.py").write_text(starter_of(MASKED.checkpoint).source)
    with pytest.raises(rlexport.Error, match=r'(?s)net\.py", line \d+.*a blank to fill in: input of h1'):
        MASKED.convert(tmp_path / "out", code=tmp_path / "net.py")


def test_inspect_offers_a_starter_only_where_one_is_possible():
    assert "--starter net.py" in run_cli("inspect", MASKED.checkpoint).stdout
    assert "--starter" not in run_cli("inspect", Case("2.61.0-ppo-torch-custom-gru").checkpoint).stdout


def test_it_writes_one_new_local_file(tmp_path):
    def write(target):
        return run_cli("inspect", MASKED.checkpoint, "--starter", target, cwd=tmp_path)

    assert "--code net.py" in write("net.py").stdout
    (tmp_path / "net.py").write_text("mine")
    assert "replaces nothing" in write("net.py").stderr
    assert "not the URL" in write("memory://bucket/net.py").stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("net.py", "mine")]


def test_several_policies_need_a_choice(tmp_path):
    case = Case("2.61.0-ppo-torch-multi-agent")
    command, policy = (
        ("inspect", case.checkpoint, "--starter", tmp_path / "net.py"),
        next(iter(case.facts["spaces"])),
    )
    assert "Choose with --policy" in run_cli(*command).stderr
    assert json.loads(run_cli(*command, "--policy", policy, "--json").stdout)["options"][:2] == [
        "--policy",
        policy,
    ]


def test_it_imports_no_framework(tmp_path):
    script = "import runpy, sys; sys.modules.update(torch=None, tensorflow=None, ray=None)"
    script += "; runpy.run_module('rlexport', run_name='__main__')"
    arguments = ["inspect", MASKED.checkpoint, "--starter", tmp_path / "net.py"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("shapes", "asked"),
    [
        ({"a.weight": (8, 4), "b.weight": (7, 8), "c.weight": (2, 7)}, [1]),
        ({"a.weight": (7, 4), "b.weight": (7, 7), "c.weight": (2, 7)}, [1, 3]),
        ({"n.0.0.weight": (7, 4), "n.1.0.weight": (7, 7), "n.10.weight": (2, 7)}, [1]),
        ({"a.weight": (7, 4), "heads.0.weight": (7, 7), "heads.1.weight": (7, 7)}, [1, 2, 3]),
        ({"a.weight": (4, 4), "b.weight": (2, 4)}, [1, 2]),
        ({"a.weight": (7, 4, 3, 3), "b.weight": (2, 7)}, [1, 2]),
    ],
    ids=[
        "one fits",
        "two fit",
        "nested sequential",
        "list of heads",
        "as wide as the observation",
        "after a conv",
    ],
)
def test_it_asks_for_each_input_that_is_open(shapes, asked, tmp_path):
    blanks = BLANK.findall(starter_for(tmp_path, shapes))
    assert [blank for blank in blanks if blank.startswith("input")] == [f"input of h{at}" for at in asked]
    assert sum(blank.startswith("activation") for blank in blanks) == len(shapes)


@pytest.mark.parametrize("name", ["a'\"); evil() #", "a\nevil()", "{evil}\\", "\u202eevil\udc80"])
def test_names_never_become_code(name, tmp_path):
    source = starter_for(tmp_path, {f"{name}.weight": (2, 4), f"v{name}": (2,)})
    nodes = list(ast.walk(ast.parse(source)))
    assert source.isascii()
    assert not any(isinstance(node, ast.Name) and "evil" in node.id for node in nodes)
    assert any(isinstance(node, ast.Constant) and node.value == name for node in nodes)


@pytest.mark.parametrize(
    ("name", "shape"), [("gru.weight_ih_l0", (6, 4)), ("norm.running_mean", (4,)), ("positions", (1, 3, 4))]
)
def test_other_tensors_are_refused_by_name(name, shape, tmp_path):
    with pytest.raises(rlexport.Error, match=f"plain MLP or CNN.*'{name}'"):
        starter_for(tmp_path, {"a.weight": (2, 4), name: shape})
