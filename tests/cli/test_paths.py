"""Paths and names as people type them, and as strangers' files have them."""

import json
import os
import subprocess
import tarfile

import pytest

import rlexport
from tests.cases import CARTPOLE, Case, run_cli

CHECKPOINT, URL = Case(CARTPOLE).checkpoint, "s3://user:secret@bucket/model"
posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names.")


@pytest.mark.parametrize(
    "words",
    [
        ["convert", CHECKPOINT, "--weights-only", "-o", URL],
        ["convert", CHECKPOINT, "--spaces", URL],
        ["convert", CHECKPOINT, "--code", URL],
        ["watch", CHECKPOINT, "--once", "-o", "models", "--tensorboard", URL],
    ],
    ids=lambda words: " ".join(word for word in words if isinstance(word, str)),
)
def test_no_command_takes_a_url_for_a_local_path(words, tmp_path):
    done = run_cli(*words, cwd=tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "not the URL 's3://bucket/model'" in done.stderr


@pytest.mark.parametrize(
    ("url", "said"),
    [(URL, "'s3://bucket/model' takes no credentials"), ("http://127.0.0.1/model", "can only be read")],
)
def test_an_output_that_is_no_store_is_refused(url, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rlexport.Error, match=said):
        rlexport.convert(CHECKPOINT, url)
    assert list(tmp_path.iterdir()) == []


@posix_only
def test_a_local_folder_never_stands_in_for_a_url(cartpole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "memory:").symlink_to(cartpole.path.parent)
    with pytest.raises(rlexport.Error, match="nothing at"):
        rlexport.load(f"memory://{cartpole.path.name}")
    assert rlexport.load(f"./memory:/{cartpole.path.name}").artifact_id == cartpole.id


@posix_only
def test_what_the_system_refuses_is_an_error_with_a_code(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    space = {"type": "Discrete", "n": 2}
    for _ in range(400):
        space = {"type": "Tuple", "spaces": [space]}
    (tmp_path / "deep.json").write_text(json.dumps({"observation": space, "action": space}))
    for *words, said in [
        ("convert", CHECKPOINT, "-o", "loop", "error (io)"),
        ("inspect", "loop", "error (io)"),
        ("serve", "x" * 300, "--port", 0, "error (io)"),
        ("convert", CHECKPOINT, "--spaces", "deep.json", "error (bad-argument)"),
    ]:
        assert run_cli(*words, cwd=tmp_path).stderr.startswith(said)


@posix_only
def test_a_name_forges_no_line(tmp_path):
    with tarfile.open(tmp_path / "shared.tar", "w") as archive:
        archive.add(CHECKPOINT, "ppo\nNext: echo forged")
    for words in (["convert", "-o", "model"], ["inspect"], ["convert", "--policy", "nobody"]):
        done = run_cli(*words, "shared.tar", cwd=tmp_path)
        assert not [
            line for line in (done.stdout + done.stderr).splitlines() if line.startswith("Next: echo")
        ]


@posix_only
@pytest.mark.parametrize("name", ["a\u3000b", "it's \n$HOME", "-o"])
def test_the_next_command_works_when_pasted(name, tmp_path):
    last = run_cli("convert", CHECKPOINT, f"--output={name}", cwd=tmp_path).stdout.splitlines()[-1]
    pasted = subprocess.check_output(["bash", "-c", "printf %s " + last.partition(" serve ")[2]], text=True)
    assert (tmp_path / pasted / "spec.json").is_file() and not pasted.startswith("-")
