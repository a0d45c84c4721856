"""A folder of versions: their scores, and the one that is loaded."""

import json
import shutil

import pytest

import rlexport
from tests.cases import CARTPOLE, Case, run_cli
from tests.servers import retrained


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return retrained(Case(CARTPOLE), 1, tmp_path_factory.mktemp("second") / "artifact")


@pytest.fixture
def model(cartpole, second, tmp_path):
    shutil.copytree(cartpole, tmp_path / "models" / "walker" / "9")
    shutil.copytree(second, tmp_path / "models" / "walker" / "10")
    return tmp_path / "models" / "walker"


@pytest.fixture(params=["path", "url", "archive"])
def given(request, model, tmp_path):
    """Gives the model as it is by then."""
    return {
        "path": lambda: model,
        "url": model.as_uri,
        "archive": lambda: shutil.make_archive(tmp_path / "walker", "tar", model),
    }[request.param]


def test_the_pin_decides_or_else_the_highest_number(model, given, cartpole, second):
    assert rlexport.load(given()).artifact_id == second.id
    for pin, artifact in [("9", cartpole), ("9 10\n10 90", second), ("10 10\n9 90", cartpole)]:
        (model / "pin").write_text(pin)
        assert rlexport.load(given()).artifact_id == artifact.id
    (model / "pin").write_text("11")
    with pytest.raises(rlexport.Error, match="must hold one of the versions '10', '9'"):
        rlexport.load(given())


def test_a_broken_version_is_skipped_with_a_warning_unless_it_is_pinned(model, given, cartpole, caplog):
    (model / "10" / "default_policy" / "act.onnx").write_bytes(b"cut")
    assert rlexport.load(given()).artifact_id == cartpole.id
    assert "Version 9 is used, since 10 does not load" in caplog.text
    (model / "pin").write_text("10")
    with pytest.raises(rlexport.Error, match=r"10.default_policy.act.onnx is truncated"):
        rlexport.load(given())
    (model / "pin").unlink()
    (model / "9" / "spec.json").write_text("{}")
    with pytest.raises(rlexport.Error, match=r"10.default_policy.act.onnx is truncated"):
        rlexport.load(given())


def test_a_folder_of_models_is_refused_with_their_names(model):
    for source in (model.parent, model.parent.as_uri()):
        with pytest.raises(rlexport.Error, match="holds the models 'walker'"):
            rlexport.load(source)


def test_the_other_commands_take_the_same_version(model, cartpole, tmp_path):
    (model / "pin").write_text("9")
    assert rlexport.evaluate(model, "CartPole-v1", episodes=1, max_steps=5).mean_return == 5
    assert run_cli("export", model, "--to", "onnx", "-o", tmp_path / "a.onnx").returncode == 0
    assert cartpole.id in (tmp_path / "a.json").read_text()


@pytest.mark.parametrize("name", ["2.61.0-ppo-torch-grid-search", "1.4.1-dqn-tf-pbt"])
def test_best_records_the_score_and_keeps_the_id(name, converted, tmp_path):
    case = Case(name)
    experiment, metric = case.folder / case.facts["experiment"], case.facts["best_by"]
    artifact = rlexport.convert(experiment, tmp_path / "best", best=metric.rpartition("/")[2])
    source = artifact.spec["source"]
    assert artifact.id == converted(name).id and "score" not in converted(name).spec["source"]
    rows = [
        json.loads(line) for line in (experiment / source["trial"] / "result.json").read_text().splitlines()
    ]
    reported = [
        (row.get("num_env_steps_sampled_lifetime") or row["timesteps_total"], row.get("env_runners", row))
        for row in rows
    ]
    assert source["metric"] == metric
    assert (source["steps"], source["score"]) in [
        (steps, row[metric.split("/")[-1]]) for steps, row in reported
    ]


def test_inspect_lists_the_versions(model):
    case = Case("2.61.0-ppo-torch-grid-search")
    best = rlexport.convert(case.folder / "run", model / "11", best="episode_return_mean")
    (model / "pin").write_text("9 90\n11 10")
    (model / "10" / "spec.json").write_text("{")
    source = best.spec["source"]
    lines = run_cli("inspect", model).stdout.splitlines()
    assert lines[1].split() == [
        *("11", best.id, source["trial"], str(source["iteration"]), f"{source['steps']:,}"),
        *("env_runners/episode_return_mean", f"{source['score']:.6g}", "10.0%"),
    ]
    assert lines[4].startswith("problem") and "is damaged" in lines[4]
    for folder in (model.parent, model.parent.as_uri()):
        listed = json.loads(run_cli("inspect", folder, "--json").stdout)["versions"]
        assert [(row["model"], row["version"], row["score"], row["pin"]) for row in listed] == [
            ("walker", "11", source["score"], 0.1),
            ("walker", "10", None, None),
            ("walker", "9", None, 0.9),
        ]
