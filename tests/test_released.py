"""Programs written against a release keep working, and what users stored with one still opens."""

import json
import pickle
import shutil
import typing

import pytest

import rlexport
from rlexport.errors import Code
from tests import released
from tests.cases import CASES, Case, assert_same
from tests.released import ARTIFACTS, EXPLORING, LSTM, STEPS_BEFORE
from tests.servers import serving


@pytest.fixture(params=sorted((CASES.parent / "released").iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server():
    with released.serving_samples() as running:
        yield running


def read(release, name):
    return json.loads((release / name).read_text())


def assert_holds(today, then, where="the value"):
    """Today's value may have further keys, and its numbers may differ in their last bits."""
    if isinstance(then, dict):
        for key in then:
            assert key in today, f"{where} has lost {key}"
            assert_holds(today[key], then[key], f"{where}[{key!r}]")
    elif isinstance(then, list):
        assert len(today) == len(then), where
        for pair in zip(today, then, strict=True):
            assert_holds(*pair, where)
    else:
        assert today == (pytest.approx(then, abs=1e-4) if isinstance(then, float) else then), where


def assert_goes_on_as_rllib(episode):
    for step in Case(LSTM).episodes()[0][STEPS_BEFORE:]:
        assert_same(episode.decide(step["obs"], step["reward"]).dist_inputs, step["dist_inputs"])


def test_every_call_that_worked_still_fits(release):
    today = released.signatures()
    for name, parameters in read(release, "interface.json")["signatures"].items():
        assert (today[name] is None) == (parameters is None), name
        # `**options` may be spelled out.
        promised = [item for item in parameters or [] if item[1] != "VAR_KEYWORD"]
        positional = [item for item in promised if item[1] != "KEYWORD_ONLY"]
        assert (today[name] or [])[: len(positional)] == positional, name
        added = [item for item in today[name] or [] if item not in promised]
        assert len(added) == len(today[name] or []) - len(promised), name
        assert all(default or kind.startswith("VAR_") for _, kind, default in added), name


def test_flags_codes_and_routes_stay(release, server):
    interface = read(release, "interface.json")
    flags = released.flags()
    for flag, then in interface["flags"].items():
        today = flags[flag]
        # A flag may become repeatable or optional, or gain a variable.
        assert (today["default"], today["switch"]) == (then["default"], then["switch"]), flag
        assert today["repeats"] >= then["repeats"] and today["required"] <= then["required"], flag
        assert then["variable"] in (None, today["variable"]), flag
    commands = {flag.split()[0] for flag in interface["flags"]}
    added = [flag for flag in flags.keys() - interface["flags"].keys() if flag.split()[0] in commands]
    assert not [flag for flag in added if flags[flag]["required"]]
    assert set(interface["error codes"]) <= set(typing.get_args(Code))
    paths = server.http.get("/openapi.json").json()["paths"]
    assert set(interface["routes"]) <= {f"{method} {path}" for path in paths for method in paths[path]}


def test_json_outputs_keep_their_fields(release):
    assert_holds(released.json_outputs(), read(release, "interface.json")["json outputs"])


def test_the_server_replies_as_it_did(release, server):
    for *request, then in read(release, "replies.json"):
        assert_holds(released.reply(server, *request), then, str(request))


def test_checkpoints_convert_to_the_same_graphs_and_weights(release, converted):
    for name, hashes in read(release, "graphs.json").items():
        assert released.graph_hashes(converted(name)) == hashes, name


def test_a_stored_episode_state_goes_on(release, server):
    states, policy = read(release, "states.json"), rlexport.load(ARTIFACTS / LSTM)
    with rlexport.connect(server.url, model=LSTM) as remote:
        for one in (policy, remote):
            greedy, exploring = one.episode(), one.episode(**EXPLORING)
            greedy.state, exploring.state = states["greedy"], states["exploring"]
            assert_goes_on_as_rllib(greedy)
            assert released.remaining_actions(exploring) == states["explored actions"]


def test_pickles_open(release, server):
    objects = pickle.loads((release / "objects.pickle").read_bytes())
    Case(LSTM).assert_matches(objects["policy"])
    assert objects["policy"].spec == rlexport.load(ARTIFACTS / LSTM).spec
    assert_goes_on_as_rllib(objects["episode"])
    explored = read(release, "states.json")["explored actions"]
    assert released.remaining_actions(objects["exploring episode"]) == explored
    assert_same(objects["decision"].dist_inputs, Case(LSTM).episodes()[0][0]["dist_inputs"])
    assert (objects["error"].code, str(objects["error"])) == ("gone", "A message.")
    assert (objects["evaluation"].mean_return, objects["evaluation"].capped) == (5, 2)
    remote = (release / "remote.pickle").read_bytes().replace(released.PORT.encode(), b"%05d" % server.port)
    with pickle.loads(remote) as policy:
        Case(LSTM).assert_matches(policy)


def test_a_watchers_folder_is_served_and_carried_on(release, tmp_path):
    models = shutil.copytree(release / "models", tmp_path / "models")
    run = released.copy_trial(tmp_path / "run", 3)
    with rlexport.watch(run, models, promote="all", keep=1) as watching:
        pass
    assert watching.published == [models / "run" / "3"]
    assert sorted(path.name for path in (models / "run").iterdir()) == ["1", "3", "pin"]
    with serving(models, "--device", "cpu") as server:
        assert server.act(obs=[0, 0, 0, 0])["version"] == "1"
