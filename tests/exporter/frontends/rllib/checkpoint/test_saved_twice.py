"""Folders that were saved to more than once, and trial files that are another run's."""

import itertools
import json
import pickle
import random
import shutil

import pytest

import rlexport
from rlexport.exporter.frontends.rllib.checkpoint.connectors import read_pipeline
from tests.cases import CARTPOLE, Case, run_cli
from tests.clusters import local_ray
from tests.untidy import UNTIDY, convert, refusal, saved_in_turn

FILTERED, TEAM = Case("2.61.0-ppo-torch-mean-std-filter"), Case("2.61.0-ppo-torch-multi-agent")
OLD_TEAM, MSGPACK = Case("2.3.1-ppo-torch-multi-agent"), Case("2.61.0-ppo-torch-msgpack")
SAVES = [
    FILTERED,
    TEAM,
    OLD_TEAM,
    *map(
        Case,
        [
            "2.61.0-ppo-torch-no-local-runner",
            "2.61.0-bc-torch-cartpole",
            "2.61.0-ppo-torch-dict-obs",
            "2.40.0-ppo-torch-mean-std-filter",
            "2.9.3-ppo-torch-nested-actions",
            "2.6.3-ppo-tf2-hybrid-lstm-1",
        ],
    ),
]


@pytest.mark.parametrize("last", SAVES, ids=lambda case: case.name)
def test_the_last_save_counts(last, converted, tmp_path):
    for first in SAVES:
        folder = saved_in_turn(tmp_path / first.name, first.checkpoint, last.checkpoint)
        assert convert(folder, tmp_path / "model")[0].id == converted(last.name).id, first.name


def test_what_is_left_over_is_named_and_converts_by_its_path(tmp_path):
    folder = saved_in_turn(tmp_path / "run", OLD_TEAM.checkpoint, TEAM.checkpoint, FILTERED.checkpoint)
    artifact, warned = convert(folder, tmp_path / "model", strict=True)
    (note,) = artifact.spec["source"]["notes"]
    assert note in warned and "'policies'" in note
    assert all(f"rl_module/{name}'" in note for name in TEAM.facts["spaces"])
    assert note in str(refusal(folder, tmp_path / "model", policies="driver"))
    assert note in run_cli("inspect", folder).stdout
    driver, warned = convert(folder / "policies" / "driver", tmp_path / "driver")
    assert "left from an earlier save" in warned
    OLD_TEAM.assert_matches(rlexport.load(driver), "driver")


@pytest.mark.parametrize("order", [1, -1], ids=["msgpack last", "msgpack first"])
def test_rllib_restores_msgpack_in_either_order(order, converted, tmp_path):
    pickled = saved_in_turn(tmp_path / "pickled", MSGPACK.checkpoint)
    for file in list(pickled.rglob("*.msgpack")):
        file.with_suffix(".pkl").write_bytes(pickle.dumps({"training_iteration": 99}))
        file.unlink()
    folder = saved_in_turn(tmp_path / "run", *[pickled, MSGPACK.checkpoint][::order])
    artifact, warned = convert(folder, tmp_path / "model")
    assert artifact.id == converted(MSGPACK.name).id
    assert "and not algorithm_state.pkl (iteration 99)" in warned


def test_a_policy_or_a_module_saved_over_an_algorithm(converted, tmp_path):
    module, policy = Case("2.61.0-ppo-torch-module-only"), Case("2.1.0-simpleq-torch-policy-only")
    for first, last in [(FILTERED, module), (module, FILTERED), (OLD_TEAM, policy), (policy, OLD_TEAM)]:
        folder = saved_in_turn(tmp_path / (first.name + last.name), first.checkpoint, last.checkpoint)
        artifact, warned = convert(folder, tmp_path / "model")
        assert artifact.id == converted(last.name).id
        assert "saved to more than once" in warned


def test_without_a_marker_two_kinds_of_save_are_refused(tmp_path):
    for first, last in [(OLD_TEAM, MSGPACK), (OLD_TEAM, Case("2.1.0-simpleq-torch-policy-only"))]:
        folder = saved_in_turn(tmp_path / last.name, first.checkpoint, last.checkpoint)
        (folder / "rllib_checkpoint.json").unlink()
        assert "no marker file tells which" in str(refusal(folder, tmp_path / "model"))


def test_a_filter_left_in_a_pipeline_that_lists_no_connectors(converted, tmp_path):
    """Ray 2.33 to 2.38 have only a folder for each connector."""
    case, place = Case("2.35.0-ppo-torch-module-team-1"), "env_runner/env_to_module_connector/MeanStdFilter"
    folder = saved_in_turn(tmp_path / "run", case.checkpoint)
    assert convert(folder, tmp_path / "model")[0].id == converted(case.name).id
    filtered, unfiltered = Case("2.35.0-ppo-torch-module-clamped-1"), Case("2.35.0-ppo-torch-module-mlp-1")
    folder = saved_in_turn(tmp_path / "twice", filtered.checkpoint, unfiltered.checkpoint)
    artifact, warned = convert(folder, tmp_path / "model")
    assert place in warned
    unfiltered.assert_matches(rlexport.load(artifact))


@pytest.fixture(scope="module")
def connector_saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    shutil.unpack_archive(UNTIDY / "connector-saves.tar.xz", folder, filter="data")
    return folder


def connectors_read(folder, first, last):
    """Each connector's name, and whether it may be left over. Links stand for the two saves, as they are quicker."""
    folder.mkdir()
    place = "env_runner/env_to_module_connector"
    for name, item in {
        item.name: item for save in (first, last) for item in (save / place).iterdir()
    }.items():
        (folder / name).symlink_to(item)
    pipeline = read_pipeline(folder, has_own="-" in last.name, is_multi_agent=last.name.startswith("team"))
    return {item.name.rpartition(".")[2]: item.may_be_leftover for item in pipeline.connectors}


@pytest.mark.parametrize("bound", ["3", "10", "inf"])
def test_no_connector_of_an_earlier_save_is_taken_unnoticed(bound, connector_saves, tmp_path):
    """Ray 2.35's filter clips to 10, so with that bound the spaces tell the least."""
    saves = sorted((connector_saves / bound).iterdir())
    assert len(saves) == 12
    for last in saves:
        steps, clean = last.name.split("-")[1:], connectors_read(tmp_path / last.name, last, last)
        assert ("MeanStdFilter" in clean) == ("filter" in steps)
        assert not any(clean.values()) or (bound == "10" and steps[0] == "filter" != steps[-1])
        for first in saves:
            pair = f"{first.name}, then {last.name}"
            found = connectors_read(tmp_path / pair, first, last)
            extra = found.keys() - clean.keys() - {"FlattenObservations"}  # It changes no flat observation.
            assert clean.keys() <= found.keys(), pair
            assert not extra or (bound == "10" and all(found[name] for name in extra)), pair


@pytest.mark.parametrize("first", ["single-filter-flatten", "team-filter", "team-filter-history-flatten"])
@pytest.mark.parametrize("last", ["single", "single-flatten"])
def test_one_leftover_does_not_vouch_for_another(first, last, connector_saves, tmp_path):
    earlier, later = (connector_saves / "3" / name for name in (first, last))
    artifact, warned = convert(
        saved_in_turn(tmp_path / "run", earlier, later), tmp_path / "untidy", strict=True
    )
    assert artifact.id == convert(later, tmp_path / "clean")[0].id
    assert "saved to more than once" in warned


def test_a_filter_that_may_be_left_over_is_an_assumption(connector_saves, tmp_path):
    filtered, plain = (connector_saves / "10" / f"single-{name}" for name in ("filter-flatten", "flatten"))
    settle = """--set 'connectors.order=["MeanStdFilter","FlattenObservations"]'"""
    assumed, warned = convert(filtered, tmp_path / "assumed")
    assert settle in warned
    both, one = (
        {"connectors.order": ["MeanStdFilter", "FlattenObservations"]},
        {"connectors.order": ["FlattenObservations"]},
    )
    assert convert(filtered, tmp_path / "model", settings=both, strict=True)[0].id == assumed.id

    folder = saved_in_turn(tmp_path / "run", filtered, plain)
    assert settle in str(refusal(folder, tmp_path / "model", strict=True))
    settled = convert(folder, tmp_path / "settled", settings=one, strict=True)[0]
    assert settled.id == convert(plain, tmp_path / "model", strict=True)[0].id
    certain = connector_saves / "3" / filtered.name
    assert "as they ran" in str(refusal(certain, tmp_path / "model", settings=one))
    twice = {"connectors.order": ["MeanStdFilter", "MeanStdFilter", "FlattenObservations"]}
    assert "MeanStdFilter' more than once" in str(refusal(certain, tmp_path / "model", settings=twice))


@pytest.fixture
def trial(tmp_path):
    """A single-file checkpoint in its trial's folder, and the case."""
    case = Case("1.4.1-ppo-torch-continuous")
    folder = saved_in_turn(tmp_path / "trial", case.checkpoint.parent.parent)
    return folder, folder / case.checkpoint.parent.name, case


def test_params_that_nothing_ties_to_the_checkpoint_are_an_assumption(trial, converted, tmp_path):
    folder, checkpoint, case = trial
    options = {"spaces": case.facts["spaces"], "strict": True}
    assert convert(checkpoint, tmp_path / "model", **options)[1] == ""
    (folder / "result.json").unlink()
    assert "--set trial_config=true" in str(refusal(checkpoint, tmp_path / "model", **options))
    settled = convert(
        checkpoint, tmp_path / "model", settings={"trial_config": True, "algorithm": "PPO"}, **options
    )[0]
    assert settled.id == converted(case.name).id


def test_another_runs_files_in_the_same_trial_folder(trial, converted, tmp_path):
    folder, checkpoint, case = trial
    later = json.loads((folder / "result.json").read_text().splitlines()[-1])
    later["config"]["model"]["fcnet_activation"] = "elu"
    with open(folder / "result.json", "a") as file:
        print(json.dumps({**later, "experiment_id": "another", "time_total_s": 0.125}), file=file)
    (folder / "params.pkl").write_bytes(
        pickle.dumps({"env": "Other-v0", "model": {"fcnet_activation": "elu"}})
    )
    artifact, warned = convert(checkpoint, tmp_path / "model", spaces=case.facts["spaces"], strict=True)
    assert artifact.id == converted(case.name).id
    assert "another run's" in warned


@pytest.mark.parametrize("name", ["params.json", "params.pkl", "result.json"])
def test_a_damaged_trial_file_is_named(trial, name, tmp_path):
    folder, checkpoint, case = trial
    (folder / "result.json").unlink()
    (folder / name).write_text('{"env": "CartPole-v0",}\n')
    assert f"'{name}' is damaged" in convert(checkpoint, tmp_path / "model", spaces=case.facts["spaces"])[1]
    assert f"'{name}' is damaged" in str(refusal(checkpoint, tmp_path / "model", policies="nobody"))


def algorithms():
    """Untrained, each with its own weights. One step of sampling gives a filter its statistics."""
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.connectors.env_to_module import MeanStdFilter
    from ray.rllib.examples.envs.classes.multi_agent import MultiAgentCartPole

    def config(old=False, policies=None, filtered=False):
        made = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
        made.api_stack(enable_rl_module_and_learner=not old, enable_env_runner_and_connector_v2=not old)
        made.training(train_batch_size=64, minibatch_size=64, num_epochs=1)
        made.training(model={"fcnet_hiddens": [4]}) if old else made.rl_module(
            model_config={"fcnet_hiddens": [4]}
        )
        if policies:
            made.environment(MultiAgentCartPole, env_config={"num_agents": 2})
            made.multi_agent(
                policies=set(policies), policy_mapping_fn=lambda agent, *_, **__: policies[agent]
            )
        if filtered and old:
            made.env_runners(observation_filter="MeanStdFilter")
        elif filtered:
            made.env_runners(env_to_module_connector=lambda *_: MeanStdFilter())
        return made

    kinds = [{}, {"filtered": True}, {"policies": ["a", "b"]}, {"policies": ["a", "a"]}]
    for old, kind in itertools.product((False, True), kinds):
        algorithm = config(old, **kind).build_algo()
        algorithm.train()
        yield algorithm


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # Ray's own.
def test_drawn_sequences_of_real_saves_convert_to_what_rllib_restores(tmp_path):
    """What RLlib restores is saved to a new folder, so that the two conversions can be compared."""
    draws = random.Random(0)
    with local_ray(cpus=2):
        from ray.rllib.algorithms.algorithm import Algorithm

        pool = list(algorithms())
        for number in range(12):
            folder = tmp_path / f"untidy-{number}"
            for algorithm in draws.sample(pool, draws.randint(2, 4)):
                algorithm.save(str(folder))
            if algorithm.config.enable_rl_module_and_learner and number % 2:
                algorithm.train()
                algorithm.save_to_path(folder, use_msgpack=True)
                algorithm.train()
                if number % 4 == 1:
                    algorithm.save_to_path(folder)
            restored = Algorithm.from_checkpoint(str(folder))
            restored.save(str(tmp_path / "clean"))
            restored.stop()
            ours, theirs = (convert(item, tmp_path / "model")[0].id for item in (folder, tmp_path / "clean"))
            assert ours == theirs, number
            shutil.rmtree(tmp_path / "clean")


def test_checkpoints_inside_a_checkpoint_are_found(tmp_path):
    first, *later = sorted(Case("2.61.0-ppo-torch-grid-search").folder.glob("run/*_00000_*/checkpoint_*"))
    folder = saved_in_turn(tmp_path / "run" / "saved", first)
    for name, checkpoint in zip(("later/second", "iter_3"), later, strict=False):
        saved_in_turn(folder / name, checkpoint)
    saved_in_turn(folder / "exported", Case("2.1.0-simpleq-torch-policy-only").checkpoint)
    for path in (folder, folder.parent):
        artifact, warned = convert(path, tmp_path / "model")
        assert artifact.spec["source"]["iteration"] == 1
        assert "holds 2 more, which may be later. Newest first: 'iter_3', 'later/second'" in warned
    listed = json.loads(run_cli("inspect", folder, "--json").stdout)["checkpoints"]
    assert [item["path"] for item in listed] == [".", "later/second", "iter_3"]
    done = run_cli("convert", folder, "--all", "-o", tmp_path / "models")
    assert ("Converted 3 of 3" in done.stdout, done.stderr) == (True, "")


def test_a_second_convert_all_adds_what_is_new(cartpole, tmp_path):
    grid, trial = Case("2.61.0-ppo-torch-grid-search").folder, tmp_path / "run" / "trial"
    own, donor = (sorted(grid.glob(f"run/*_0000{number}_*/checkpoint_*")) for number in (0, 1))

    def versions(*options):
        done = run_cli("convert", trial.parent, "--all", "-o", tmp_path / "models", *options)
        assert done.returncode == 0, done.stderr
        found = {
            int(path.name): rlexport.Artifact(path).id for path in (tmp_path / "models" / "trial").iterdir()
        }
        return dict(sorted(found.items()))

    for checkpoint in own[1:3]:
        saved_in_turn(trial / checkpoint.name, checkpoint)
    before = versions()
    newest = saved_in_turn(trial / "checkpoint_000003", donor[2])  # It repeats the last iteration.
    expected = {**before, 4: convert(newest, tmp_path / "newest")[0].id}
    assert versions() == expected
    saved_in_turn(trial / own[1].name, own[1])  # Copied again, and no different.
    assert versions() == versions("--overwrite") == expected
    shutil.rmtree(newest)
    saved_in_turn(newest, Case(CARTPOLE).checkpoint)
    assert versions() == {**expected, cartpole.spec["source"]["iteration"]: cartpole.id}


@pytest.mark.parametrize(
    "damage", [lambda text: text.encode("utf-16"), lambda text: text[9:].encode()[:-9] + b"\n"]
)
def test_best_names_a_result_file_that_it_cannot_read(damage, tmp_path):
    case = Case("1.4.1-dqn-tf-pbt")
    experiment = saved_in_turn(tmp_path / "run", case.folder / case.facts["experiment"])
    file = max(experiment.rglob("result.json"))
    file.write_bytes(damage(file.read_text()))
    warned = convert(experiment, tmp_path / "model", best=case.facts["best_by"], spaces=case.facts["spaces"])[
        1
    ]
    assert "--best passed over" in warned and file.parent.name[:40] in warned
