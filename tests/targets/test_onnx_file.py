import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import rlexport
from rlexport.formats.artifact import read_bundle
from rlexport.targets.onnx_file import export_onnx
from rlexport.targets.opsets import lower_opset
from tests.cases import Case, run_cli
from tests.runtime.engines.graphs import assert_same_arrays, model_of, on_onnxruntime
from tests.runtime.engines.samples import SAMPLES, real
from tests.targets.episodes import BUILT_IN, LSTM, assert_play_like_rllib, first_policy, recorded

EXAMPLE = Path(__file__).parents[2] / "examples" / "javascript"


@pytest.mark.parametrize("opset", [15, 18])
def test_every_policy_plays_like_rllib_without_rlexport(converted, tmp_path, opset):
    exports = [(tmp_path / f"{case.name}.onnx", case, first_policy(case, converted)) for case in BUILT_IN]
    for path, _, bundle in exports:
        export_onnx(bundle, path, opset=opset)
        assert [(entry.domain, entry.version) for entry in onnx.load(path).opset_import] == [("", opset)]
    assert_play_like_rllib("onnx", exports)


@pytest.mark.parametrize("opset", [15, 16, 17])
@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"scatter by input"}))
def test_lowering_keeps_the_answers(name, opset):
    model, inputs = SAMPLES[name]
    lowered = ir.from_proto(model)
    lower_opset(lowered, opset)
    assert_same_arrays(on_onnxruntime(ir.to_proto(lowered), inputs), on_onnxruntime(model, inputs))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (
            'i = Cast<to=7>(x) y = ScatterElements<reduction="add">(x, i, x)',
            "ScatterElements with this reduction",
        ),
        ("a = Shape<end=1>(x) y = ReduceMax(x, a)", "ReduceMax with computed axes"),
    ],
)
def test_what_an_old_opset_lacks_is_refused(body, words):
    with pytest.raises(rlexport.Error, match=f"{words}, which opset 15 lacks"):
        lower_opset(ir.from_proto(model_of(body, {"x": real(1, 3)})), 15)


def test_the_command_writes_two_files_and_replaces_none(converted, tmp_path):
    arguments = ["export", converted(LSTM).path, "--to", "onnx", "-o", tmp_path / "new" / "a b.onnx"]
    assert run_cli(*arguments, "--graph", "explore", "--opset", 15).returncode == 0
    files = {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}
    assert files.keys() == {"a b.onnx", "a b.json"}
    manifest = json.loads(files["a b.json"])
    assert (manifest["graph"], manifest["opset"], manifest["artifact"]) == ("explore", 15, converted(LSTM).id)
    assert [item["name"] for item in manifest["inputs"]][-2:] == ["reward", "noise"]
    again = run_cli(*arguments)
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)
    assert files == {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()}


def test_the_json_is_not_overwritten_either(cartpole, tmp_path):
    bundle, mine = read_bundle(cartpole.path, None), tmp_path / "policy.json"
    mine.write_text("mine")
    with pytest.raises(rlexport.Error, match=r"policy\.json exists"):
        export_onnx(bundle, tmp_path / "policy.onnx")
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")
    export_onnx(bundle, tmp_path / "policy.onnx", overwrite=True)
    assert json.loads(mine.read_text())["graph"] == "act"


@pytest.mark.parametrize(
    ("output", "options", "code"),
    [
        ("p.json", {}, "bad-argument"),
        ("p.onnx", {"opset": 9}, "bad-argument"),
        ("p.onnx", {"graph": "explore"}, "not-found"),
        ("file/p.onnx", {}, "io"),
        ("folder.onnx", {"overwrite": True}, "exists"),
    ],
)
def test_refusals(converted, tmp_path, output, options, code):
    (tmp_path / "file").touch()
    (tmp_path / "folder.onnx").mkdir()
    bundle = read_bundle(converted("0.7.3-dqn-tf-dueling").path, None)
    with pytest.raises(rlexport.Error) as caught:
        export_onnx(bundle, tmp_path / output, **options)
    assert caught.value.code == code
    assert len(list(tmp_path.iterdir())) == 2


def test_an_artifacts_own_graph_is_never_replaced(cartpole):
    target = cartpole.path / "default_policy" / "act.onnx"
    done = run_cli("export", cartpole.path, "--to", "onnx", "-o", target, "--overwrite")
    assert (done.returncode, "inside the artifact" in done.stderr) == (1, True)


@pytest.fixture(scope="module")
def javascript(tmp_path_factory):
    if not shutil.which("npm"):
        pytest.skip("This needs Node.js.")
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("node") / "example")
    subprocess.run(
        [shutil.which("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True, timeout=600
    )
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", [LSTM, "2.1.0-ppo-torch-attention", "2.61.0-ppo-torch-mean-std-filter"])
def test_the_javascript_example_plays_like_rllib(converted, javascript, tmp_path, name):
    bundle, path = first_policy(Case(name), converted), tmp_path / "policy.onnx"
    export_onnx(bundle, path)
    inputs, actions = recorded(Case(name), bundle)
    command = {"args": ["node", "play.js", path], "cwd": javascript, "capture_output": True, "text": True}
    done = subprocess.run(**command, input="\n".join(map(json.dumps, inputs)))
    assert done.returncode == 0, done.stderr
    for line, action in zip(done.stdout.splitlines(), actions, strict=True):
        np.testing.assert_allclose(json.loads(line)["action"], np.ravel(action["action"]), 1e-4, 1e-4)

    manifest = json.loads(path.with_suffix(".json").read_text())
    manifest["tests"][-1]["outputs"]["dist_inputs"][0] += 0.1
    path.with_suffix(".json").write_text(json.dumps(manifest))
    assert "dist_inputs is" in subprocess.run(**command, input="").stderr
