import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import rlexport
from rlexport.formats.spec import json_schema
from tests.cases import CARTPOLE, CASES, Case, all_cases

FILES = ["weights.safetensors", "act.onnx", "explore.onnx", "value.onnx", "probes.safetensors"]
SCHEMA = Path(__file__).parents[2] / "docs" / "spec.schema.json"
OBSERVATION = [0.01, 0.02, -0.03, 0.04]


@pytest.fixture
def folder(cartpole, tmp_path):
    return Path(shutil.copytree(cartpole, tmp_path / "copy"))


def refusal(folder):
    with pytest.raises(rlexport.Error) as caught:
        rlexport.load(folder)
    return caught.value


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (Path.unlink, "is missing"),
        (flip_a_bit, "was changed"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes() + b"\n"), "was changed"),
        (
            lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
            "is a Git LFS pointer",
        ),
    ],
)
def test_a_damaged_file_is_refused_by_name(folder, name, damage, cause):
    damage(folder / "default_policy" / name)
    error = refusal(folder)
    assert error.code == "corrupt"
    assert f"{name} {cause}" in str(error)


@pytest.mark.parametrize(
    ("old", "new", "code", "cause"),
    [
        ('"format_version": 2', '"format_version": 3', "newer-format", "format version 3"),
        ('"n": 2', '"n": 3', "corrupt", "was changed"),
        ('"folder": "default_policy"', '"folder": "../default_policy"', "corrupt", "is damaged"),
        ('"format": "rlexport"', '"format": "other"', "corrupt", "not an rlexport spec"),
        ('"checksum"', "", "corrupt", "is damaged"),
    ],
)
def test_a_changed_spec_is_refused(folder, old, new, code, cause):
    text = (folder / "spec.json").read_text()
    assert old in text
    (folder / "spec.json").write_text(text.replace(old, new))
    error = refusal(folder)
    assert (error.code, "spec.json" in str(error), cause in str(error)) == (code, True, True)


def test_a_spec_survives_windows_and_formatters(folder, cartpole):
    text = json.dumps(json.loads((folder / "spec.json").read_text()), indent=4)
    (folder / "spec.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert rlexport.load(folder).artifact_id == cartpole.id


def test_what_is_no_artifact_gets_the_next_step(cartpole, tmp_path):
    assert "does not exist" in str(refusal(tmp_path / "absent"))
    assert "rlexport convert" in str(refusal(Case(CARTPOLE).checkpoint))
    assert "Give the whole folder" in str(refusal(cartpole.path / "default_policy"))


def test_it_opens_behind_symlinks_read_only_and_under_any_name(cartpole, tmp_path):
    store = tmp_path / "mes modèles 模型"
    shutil.copytree(cartpole, store, copy_function=os.symlink)
    (tmp_path / "link").symlink_to(store)
    for path in (store, store / "default_policy"):
        path.chmod(0o555)
    assert rlexport.load(tmp_path / "link").act(OBSERVATION) == rlexport.load(cartpole).act(OBSERVATION)


def test_other_users_can_read_it(cartpole):
    modes = {path.stat().st_mode & 0o444 for path in cartpole.path.rglob("*")}
    assert modes == {(cartpole.path / "spec.json").stat().st_mode & 0o444}


def test_the_published_schema_is_current():
    assert json.loads(SCHEMA.read_text()) == json.loads(json.dumps(json_schema()))


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.converts_plainly][::4], ids=lambda case: case.name
)
def test_a_spec_is_strict_json_that_fits_the_schema_and_names_no_path(case, converted):
    text = (converted(case.name).path / "spec.json").read_text()
    jsonschema.validate(json.loads(text, parse_constant=pytest.fail), json.loads(SCHEMA.read_text()))
    assert not re.search(r'"(/|[A-Z]:\\)', text)


def test_the_id_follows_the_documented_rule(cartpole):
    names = [f"default_policy/{name}" for name in sorted(FILES) if name != "probes.safetensors"]
    lines = "".join(
        f"{hashlib.sha256((cartpole.path / name).read_bytes()).hexdigest()}  {name}\n" for name in names
    )
    entry = cartpole.spec["policies"]["default_policy"]
    acting = {key: entry[key] for key in entry.keys() - {"layers", "constants", "assumptions", "deviations"}}
    content = {
        "networks": hashlib.sha256(lines.encode()).hexdigest()[:16],
        "policies": {"default_policy": acting},
    }
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    assert cartpole.id == hashlib.sha256(text.encode()).hexdigest()[:16]


def test_the_id_covers_which_policy_plays_each_agent(tmp_path):
    case, ids = Case("2.3.1-ppo-torch-multi-agent"), []
    for agents in ({0: "driver", 1: "signal"}, {1: "signal", 0: "driver"}, {0: "signal", 1: "driver"}):
        ids.append(case.convert(tmp_path / "model", agents=agents, overwrite=True).id)
    assert ids[0] == ids[1] != ids[2]


def test_plain_onnxruntime_gives_the_same_actions(cartpole):
    steps = [step for steps in Case(CARTPOLE).episodes() for step in steps]
    script = """
import json, sys
sys.modules["rlexport"] = None
import numpy, onnxruntime
observations = numpy.array(json.load(sys.stdin), numpy.float32)
print(onnxruntime.InferenceSession(sys.argv[1]).run(["action"], {"observation": observations})[0].tolist())
"""
    printed = subprocess.check_output(
        [sys.executable, "-c", script, cartpole.path / "default_policy" / "act.onnx"],
        input=json.dumps(np.stack([step["obs"] for step in steps]).tolist()),
        text=True,
    )
    assert json.loads(printed) == [step["action"] for step in steps]


@pytest.mark.parametrize(
    "artifact", sorted((CASES.parent / "artifacts").glob("v*/*")), ids=lambda path: path.name
)
def test_an_artifact_of_each_format_version_still_opens(artifact):
    """These were written by released versions. Never write them again."""
    for policy_id in rlexport.Artifact(artifact).spec["policies"]:
        Case(artifact.name).assert_matches(rlexport.load(artifact, policy=policy_id), policy_id)
