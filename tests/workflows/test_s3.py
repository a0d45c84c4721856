"""Writing to, watching and serving from a real S3 server."""

import json
import os
import pickle
import shutil
from types import SimpleNamespace

import pytest

import rlexport
from rlexport.storage.stores import Location
from rlexport.workflows.watch.experiment import Experiment
from tests.cases import CARTPOLE, Case, run_cli
from tests.servers import eventually, retrained, serving
from tests.stores import local_s3, needs_s3

CHECKPOINT = Case(CARTPOLE).checkpoint
GRID = Case("2.61.0-ppo-torch-grid-search")
WEAK = sorted(GRID.folder.glob("run/*_00000_*/checkpoint_*"))


@pytest.fixture
def s3():
    with local_s3("bucket") as server:
        yield server


def succeeds(*words):
    done = run_cli(*words)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(function, *arguments, **options):
    with pytest.raises(rlexport.Error) as caught:
        function(*arguments, **options)
    return str(caught.value)


@needs_s3
def test_convert_writes_the_spec_last_and_replaces_only_an_artifact(s3, cartpole):
    url = "s3://bucket/my modèle"
    artifact = rlexport.convert(CHECKPOINT, url)
    assert [path for method, path in s3.requests if method == "PUT"][-1].endswith("/spec.json")
    assert (os.fspath(artifact), artifact.spec) == (url, cartpole.spec)
    assert rlexport.load(pickle.loads(pickle.dumps(artifact))).artifact_id == artifact.id == cartpole.id
    assert "no local path" in refusal(lambda: artifact.path)

    assert "--overwrite" in refusal(rlexport.convert, CHECKPOINT, url)
    s3.fs.pipe("bucket/my modèle/old_policy/act.onnx", b"stale")
    other = rlexport.convert(WEAK[0], url, overwrite=True)
    assert rlexport.load(url).artifact_id == other.id != cartpole.id
    assert sorted(s3.keys("bucket/my modèle")) == sorted([*other.spec["files"], "spec.json"])

    s3.fs.pipe({"bucket/my modèle/notes.txt": b"mine", "bucket/data/a/weights.safetensors": b"mine"})
    s3.fs.put(str(CHECKPOINT), "bucket/run", recursive=True)
    before = s3.keys("bucket")
    for source, target, said in [
        (CHECKPOINT, url, "also holds 'notes.txt'"),
        (CHECKPOINT, "s3://bucket/data", "never replaced"),
        (CHECKPOINT, "s3://bucket/data/a/weights.safetensors", "never replaced"),
        (CHECKPOINT, "s3://no-such-bucket/model", "bucket does not exist"),
        ("s3://bucket/run", "s3://bucket/run/model", "one inside the other"),
    ]:
        assert said in refusal(rlexport.convert, source, target, overwrite=True)
    assert s3.keys("bucket") == before and s3.fs.ls("") == ["bucket"]


@needs_s3
def test_an_upload_that_stopped_is_no_version_and_can_be_run_again(s3, cartpole):
    rlexport.convert(CHECKPOINT, "s3://bucket/model/1")
    s3.refuses = lambda method, path: method == "PUT" and path.endswith("weights.safetensors")
    assert "Access Denied" in refusal(rlexport.convert, WEAK[0], "s3://bucket/model/2")
    assert s3.keys("bucket/model/2") and rlexport.load("s3://bucket/model").artifact_id == cartpole.id
    s3.refuses = lambda *_: False
    second = rlexport.convert(WEAK[0], "s3://bucket/model/2")
    s3.requests.clear()
    assert rlexport.load("s3://bucket/model").artifact_id == second.id
    assert not [path for _, path in s3.requests if "/1/" in path or "training" in path]
    s3.refuses = lambda method, path: "/2/" in path  # That is no reason to act with an older version.
    assert "Cannot download" in refusal(rlexport.load, "s3://bucket/model")


@needs_s3
def test_convert_all_goes_on_where_it_stopped(s3):
    words = "convert", WEAK[0].parent, "--all", "-o", "s3://bucket/models"
    s3.refuses = lambda method, path: method == "PUT" and path.endswith("/2/spec.json")
    assert run_cli(*words).returncode == 1
    s3.refuses = lambda *_: False
    assert f"Converted 1 of {len(WEAK)} checkpoints to s3://bucket/models" in succeeds(*words)
    listed = json.loads(succeeds("inspect", "s3://bucket/models", "--json"))["versions"]
    assert [int(row["version"]) for row in listed] == [row["iteration"] for row in listed]
    assert len(listed) == len(WEAK)


@needs_s3
def test_export_and_verify(s3, cartpole):
    assert "Next: rlexport serve s3://bucket/m/1" in succeeds("convert", CHECKPOINT, "-o", "s3://bucket/m/1")
    words = "export", "s3://bucket/m", "--to", "onnx", "-o"
    succeeds(*words, "s3://bucket/out/a.onnx")
    assert s3.keys("bucket/out") == ["a.json", "a.onnx"]
    assert cartpole.id.encode() in s3.fs.cat("bucket/out/a.onnx")
    assert "--overwrite" in run_cli(*words, "s3://bucket/out/a.onnx").stderr
    assert "inside the artifact" in run_cli(*words, "s3://bucket/m/1/a.onnx").stderr
    s3.fs.pipe("bucket/m/1/default_policy/value.onnx", b"cut")
    assert (
        "s3://bucket/m/1/default_policy/value.onnx is truncated" in run_cli("verify", "s3://bucket/m").stderr
    )


@needs_s3
def test_a_saved_model_is_the_next_version_and_its_graph_goes_last(s3, cartpole):
    s3.fs.pipe("bucket/serving/4/saved_model.pb", b"earlier")
    succeeds("export", cartpole.path, "--to", "savedmodel", "-o", "s3://bucket/serving")
    assert [path for method, path in s3.requests if method == "PUT"][-1] == "/bucket/serving/5/saved_model.pb"
    assert "variables/variables.index" in s3.keys("bucket/serving/5")


@needs_s3
def test_serve_follows_a_store_through_an_outage(s3, cartpole, tmp_path):
    def version():
        return server.act(obs=[0, 0, 0, 0])["version"]

    s3.fill("bucket/models/a-logs", 1100)  # The model is on the listing's second page.
    first = rlexport.convert(CHECKPOINT, "s3://bucket/models/walker/1")
    s3.fs.pipe("bucket/models/walker/1/training.safetensors", b"not for serving")
    second = retrained(Case(CARTPOLE), 1, tmp_path / "second")
    s3.requests.clear()
    with serving("s3://bucket/models", "--poll", 0.05, "--workers", 2, "--device", "cpu") as server:
        assert version() == "1"
        s3.fs.put(str(second.path), "bucket/models/walker/2", recursive=True)
        eventually(lambda: version() == "2")
        with s3.outage():
            eventually(lambda: "Cannot read 's3://bucket/models'" in server.log(), 120)
            assert server.act(obs=[0, 0, 0, 0], version=first.id)["version"] == "1"
        s3.fs.pipe("bucket/models/walker/pin", b"1\n")
        eventually(lambda: version() == "1", 120)
        s3.fs.rm("bucket/models/walker/pin")
        eventually(lambda: version() == "2")
        assert server.log().count("Cannot read 's3://bucket/models'") == 1
    downloads = [path for method, path in s3.requests if method == "GET" and "/walker/1/" in path]
    assert len(downloads) == len(set(downloads)) and not [path for path in downloads if "training" in path]


def watch_once(experiment, **options):
    with rlexport.watch(experiment, "s3://bucket/models", **options) as watching:
        pass
    assert watching.failures == {}
    return watching.published


@needs_s3
def test_watch_reads_and_writes_a_store_and_a_restart_redoes_nothing(s3, converted):
    s3.fs.put(str(GRID.folder / "run"), "bucket/run", recursive=True)
    assert "nothing at" in run_cli("watch", "s3://bucket/typo", "-o", "s3://bucket/other", "--once").stderr
    published = watch_once("s3://bucket/run", keep=1)
    best = rlexport.Artifact(published[-1])
    assert len(published) > 1 and best.id == converted(GRID.name).id
    assert s3.fs.ls("bucket/models/run") == [published[-1].removeprefix("s3://")]
    assert best.spec["source"]["metric"] == GRID.facts["best_by"]
    s3.requests.clear()
    assert watch_once("s3://bucket/run", keep=1) == []
    assert [path for method, path in s3.requests if method == "PUT"] == [
        "/bucket/models/.run.rlexport-watch/owner"
    ]
    s3.fs.rm("bucket/models/.run.rlexport-watch", recursive=True)
    assert watch_once("s3://bucket/run") == []  # The version's own score is the bar.


@needs_s3
def test_a_live_run_in_a_store_and_a_second_watcher(s3, cartpole):
    options = {"poll": 0.05, "env": "CartPole-v1", "episodes": 1}
    first = rlexport.watch("s3://bucket/run", "s3://bucket/models", **options)
    with pytest.raises(rlexport.Error, match="Another watcher has taken over"), first:
        s3.fs.put(str(WEAK[0]), "bucket/run/trial/checkpoint_000000", recursive=True)
        eventually(lambda: first.published, 60)
        with rlexport.watch("s3://bucket/run", "s3://bucket/models", **options) as second:
            s3.fs.put(str(CHECKPOINT), "bucket/run/trial/checkpoint_000001", recursive=True)
    assert (first.published, second.published) == (["s3://bucket/models/run/1"], ["s3://bucket/models/run/2"])
    source = rlexport.Artifact(second.published[0]).spec["source"]
    assert (source["trial"], source["metric"], source["score"]) == ("trial", "return", 500)


@needs_s3
def test_the_tune_callback_follows_a_storage_path_in_a_store(s3):
    s3.fs.put(str(WEAK[0].parent), "bucket/run/trial", recursive=True)
    storage = SimpleNamespace(
        storage_filesystem=SimpleNamespace(type_name="s3"), experiment_fs_path="bucket/run"
    )
    callback = rlexport.watch_callback("s3://bucket/models", promote="all")
    callback.on_trial_start(0, [], SimpleNamespace(storage=storage))
    callback.on_experiment_end([])
    assert len(s3.fs.ls("bucket/models/run")) == len(WEAK)


@needs_s3
def test_watch_publishes_after_an_outage(s3, caplog):
    s3.fs.put(str(WEAK[0]), "bucket/run/trial/checkpoint_000000", recursive=True)
    options = {"poll": 0.05, "env": "CartPole-v1", "episodes": 1}
    with rlexport.watch("s3://bucket/run", "s3://bucket/models", **options) as watching:
        eventually(lambda: watching.published, 60)
        with s3.outage():
            eventually(lambda: "Cannot read 's3://bucket/run'" in caplog.text, 120)
        s3.fs.put(str(CHECKPOINT), "bucket/run/trial/checkpoint_000001", recursive=True)
    assert (watching.published[1:], watching.failures) == (["s3://bucket/models/run/2"], {})


def test_a_checkpoint_that_changes_during_its_download_waits_for_the_next_look(tmp_path, monkeypatch):
    checkpoint = shutil.copytree(WEAK[0], tmp_path / "run" / "checkpoint_000000")
    experiment, download = (
        Experiment(Location(checkpoint.parent.as_uri()), tmp_path / "scratch"),
        Location.download,
    )

    def overwriting(*arguments):
        monkeypatch.undo()
        shutil.copytree(WEAK[1], checkpoint, copy_function=shutil.copyfile, dirs_exist_ok=True)
        return download(*arguments)

    monkeypatch.setattr(Location, "download", overwriting)
    assert experiment.checkpoints() == []
    assert len(experiment.checkpoints()) == 1
    shutil.rmtree(checkpoint)
    assert experiment.checkpoints() is None
