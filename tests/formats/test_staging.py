import os
import shutil
import subprocess
import sys

import pytest

import rlexport
from rlexport.formats.artifact import staged
from tests.cases import CARTPOLE, Case

OTHER = Case("2.9.3-ppo-torch-actor-handle")
# Dies, with no clean-up, just before its nth change to the disk.
KILLED = """
import os, sys
from pathlib import Path
from rlexport.formats.artifact import staged

source, target, left = Path(sys.argv[1]), Path(sys.argv[2]), [int(sys.argv[3])]

def count(event, arguments):
    if event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") or (event == "open" and arguments[1] == "w"):
        left[0] -= 1
        if left[0] < 0:
            os._exit(9)

sys.addaudithook(count)
with staged(target, overwrite=True) as stage:
    (stage / "default_policy").mkdir()
    for path in [*source.glob("*/*"), source / "spec.json"]:
        (stage / path.relative_to(source)).write_bytes(path.read_bytes())
"""


def test_an_artifact_is_replaced_only_on_request(cartpole, tmp_path):
    target = shutil.copytree(cartpole, tmp_path / "model")
    with pytest.raises(rlexport.Error, match="--overwrite") as caught:
        OTHER.convert(target)
    assert (caught.value.code, rlexport.load(target).artifact_id) == ("exists", cartpole.id)
    assert OTHER.convert(target, overwrite=True).id != cartpole.id
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize("name", ["model", "model/notes.txt", "model/spec.json"])
def test_what_is_no_artifact_is_never_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(rlexport.Error, match="not an artifact"):
        OTHER.convert(tmp_path / "model", overwrite=True)
    assert (tmp_path / name).read_text() == "mine"


def test_files_kept_inside_an_artifact_are_not_deleted(cartpole, tmp_path):
    target = shutil.copytree(cartpole, tmp_path / "model")
    (target / "notes.txt").write_text("mine")
    with pytest.raises(rlexport.Error, match=r"notes\.txt"):
        OTHER.convert(target, overwrite=True)
    assert (target / "notes.txt").exists()


def test_an_empty_folder_and_missing_parents_are_fine(tmp_path):
    assert (
        OTHER.convert(tmp_path).id == OTHER.convert(tmp_path.parent / f"{tmp_path.name}-more" / "a" / "b").id
    )


def test_a_refusal_leaves_nothing_behind(tmp_path):
    with pytest.raises(rlexport.Error):
        OTHER.convert(tmp_path / "model", settings={"model": {"fcnet_hiddens": [1]}})
    assert not list(tmp_path.iterdir())


def test_a_kill_at_any_moment_loses_nothing(cartpole, converted, tmp_path):
    new, seen = converted(OTHER.name), set()
    for moment in range(100):
        target = shutil.copytree(cartpole, tmp_path / str(moment) / "model")
        if subprocess.run([sys.executable, "-c", KILLED, new.path, target, str(moment)]).returncode == 0:
            break
        if not target.exists():
            with pytest.raises(rlexport.Error, match="The old artifact is whole in"):
                rlexport.load(target)
            seen.add("aside")
        # The next run, even one that is refused, puts things in order.
        with pytest.raises(rlexport.Error, match="--overwrite"):
            Case(CARTPOLE).convert(target)
        assert [path.name for path in target.parent.iterdir()] == ["model"]
        seen.add(rlexport.load(target).artifact_id)
    assert seen == {cartpole.id, "aside", new.id}


@pytest.mark.skipif(os.name == "nt", reason="Windows has no locks on folders.")
def test_a_second_writer_leaves_a_live_one_alone(cartpole, tmp_path):
    target = shutil.copytree(cartpole, tmp_path / "model")
    with staged(target, overwrite=True) as first:
        shutil.copytree(cartpole, first, dirs_exist_ok=True)
        with pytest.raises(rlexport.Error, match="exists"), staged(target, overwrite=False):
            pass
        with staged(target, overwrite=True) as second:
            shutil.copytree(cartpole, second, dirs_exist_ok=True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert rlexport.load(target).artifact_id == cartpole.id
