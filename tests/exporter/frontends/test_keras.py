"""Keras actors, from files and live."""

import json
import os
import zipfile

import numpy as np
import pytest

import rlexport
from tests.cases import Case, assert_same, run_cli

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
ARCHIVE, LEGACY = Case("keras-3-functional"), Case("keras-2.0-sequential-h5")
SPACES = {"observation": {"type": "Box", "shape": [3]}, "action": {"type": "Box", "shape": [2]}}
LAMBDA_SOURCE = """
import keras

def build():
    layers = [keras.Input((3,)), keras.layers.Dense(2), keras.layers.Lambda(lambda x: 2 * keras.ops.tanh(x))]
    return keras.Sequential(layers)
"""


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras

    keras.utils.set_random_seed(0)
    return keras


def with_layer(tmp_path, layer):
    """The fixture's archive, with one more layer in its config."""
    with (
        zipfile.ZipFile(ARCHIVE.checkpoint) as source,
        zipfile.ZipFile(tmp_path / "model.keras", "w") as target,
    ):
        config = json.loads(source.read("config.json"))
        config["config"]["layers"].append(layer)
        for name in source.namelist():
            target.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    return tmp_path / "model.keras"


@pytest.mark.parametrize("case", [ARCHIVE, LEGACY], ids=lambda case: case.name)
def test_files(case, tmp_path):
    case.assert_matches(rlexport.load(case.convert(tmp_path / "out")))


def test_inspect_shows_the_layers_and_the_next_step():
    shown = " ".join(run_cli("inspect", LEGACY.checkpoint).stdout.split())
    assert all(part in shown for part in ("Keras", "[24]", "Dense 4", "--spaces"))


@pytest.mark.parametrize(
    "layer",
    [
        {"module": "keras.layers", "class_name": "Lambda", "config": {"name": "scale"}},
        {"module": "keras.layers", "class_name": "TFSMLayer", "config": {}},
        {"module": "theirs", "class_name": "Gate", "config": {}},
        {"class_name": "TFOpLambda", "config": {"function": "io.read_file"}},
        {"class_name": "TimeDistributed", "config": {"layer": {"class_name": "Lambda", "config": {}}}},
    ],
    ids=lambda layer: layer["class_name"],
)
def test_code_in_a_file_is_refused_before_keras_is_imported(layer, tmp_path, monkeypatch):
    for name in ("keras", "tensorflow"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(
        rlexport.Error, match=layer["class_name"].replace("TimeDistributed", "Lambda")
    ) as caught:
        rlexport.convert(with_layer(tmp_path, layer), tmp_path / "out", spaces=ARCHIVE.facts["spaces"])
    assert caught.value.code == "needs-code"


@pytest.mark.parametrize("case", [ARCHIVE, LEGACY], ids=lambda case: case.name)
def test_a_cut_file(case, tmp_path):
    path = tmp_path / case.checkpoint.name
    path.write_bytes(case.checkpoint.read_bytes()[:3000])
    with pytest.raises(rlexport.Error) as caught:
        rlexport.convert(path, tmp_path / "out", spaces=case.facts["spaces"])
    assert caught.value.code == "corrupt"


def test_a_lambda_converts_from_the_code_that_builds_it(keras, tmp_path):
    (tmp_path / "actor.py").write_text(LAMBDA_SOURCE)
    exec(LAMBDA_SOURCE, names := {})
    model, path = names["build"](), tmp_path / "actor.keras"
    model.save(path)
    with pytest.raises(rlexport.Error, match="Lambda"):
        rlexport.convert(path, tmp_path / "out", spaces=SPACES)
    artifact = rlexport.convert(path, tmp_path / "out", spaces=SPACES, code=f"{tmp_path / 'actor.py'}:build")
    observation = np.float32([0.3, -2, 1])
    assert_same(rlexport.load(artifact).act(observation), model(observation[None]).numpy()[0])


def test_a_live_model_with_named_inputs_and_a_value(keras, tmp_path):
    layers = keras.layers
    inputs = {"track": keras.Input((4, 2), name="track"), "gear": keras.Input((3,), name="gear")}
    features = layers.Dense(5, "gelu")(layers.Concatenate()([layers.GRU(4)(inputs["track"]), inputs["gear"]]))
    model = keras.Model(inputs, [layers.Dense(1)(features), layers.Dense(4, "softmax")(features)])
    members = {"gear": {"type": "Discrete", "n": 3}, "track": {"type": "Box", "shape": [4, 2]}}
    spaces = {"observation": {"type": "Dict", "spaces": members}, "action": {"type": "Discrete", "n": 4}}
    policy = rlexport.load(rlexport.convert(model, tmp_path / "out", spaces=spaces))

    track = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)
    value, scores = (
        item.numpy()[0] for item in model({"track": track[None], "gear": np.float32([[0, 0, 1]])})
    )
    decision = policy.decide({"track": track, "gear": 2})
    assert_same((decision.action, decision.dist_inputs, decision.value), (scores.argmax(), scores, value[0]))
    assert not any(getattr(layer, "unroll", False) for layer in model.layers)


def test_spaces_that_do_not_fit(keras, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(5)])
    with pytest.raises(rlexport.Error, match=r"sizes \[5\].*one output of 2"):
        rlexport.convert(model, tmp_path / "out", spaces=SPACES)
    with pytest.raises(rlexport.Error, match=r"shape \(3,\).*has \(4,\)"):
        rlexport.convert(model, tmp_path / "out", env="CartPole-v1")
