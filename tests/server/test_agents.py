"""A multi-agent step on the wire. tests/contract has what it shares with `load`."""

import json

from websockets.sync.client import connect

from tests.cases import Case, assert_same
from tests.server.zoo import POLE, ZOO, assert_error, lstm_steps, metric, plain

STEPS = lstm_steps()


def step(at, *agents, **fields):
    return {
        "model": "lstm",
        "observations": dict.fromkeys(agents, STEPS[at]["obs"]),
        "rewards": dict.fromkeys(agents, STEPS[at]["reward"]),
        "include": ["dist_inputs"],
        **fields,
    }


def test_agents_on_one_policy_run_as_one_batch(zoo):
    def batches():
        text = zoo.http.get("/metrics").text
        return [
            metric(text, f"batch_size_{part}", model="agents", policy="driver") for part in ("count", "sum")
        ]

    car, light = (plain(Case(ZOO["agents"]).episodes(name)[0][0]) for name in ("driver", "signal"))
    before = batches()
    reply = zoo.act(
        model="agents",
        observations={"a": car["obs"], "signal": light["obs"], "b": car["obs"]},
        policy={"a": "driver", "b": "driver"},
    )
    assert reply.keys() == {"actions", "version"}
    assert_same(reply["actions"], {"a": car["action"], "signal": light["action"], "b": car["action"]})
    assert batches() == [before[0] + 1, before[1] + 2]


def test_no_agent_forgets_in_silence(zoo):
    assert_error(zoo.http.post("/act", json=step(0, "a")), 422, "bad-state", "'a'", '"states": null')
    states = zoo.act(**step(0, "a", "b", states=None))["states"]
    lost = zoo.http.post("/act", json=step(1, "a", "b", states={"a": states["a"]}))
    assert_error(lost, 422, "bad-state", "'b'", "null")
    restarted = zoo.act(**step(0, "b", states={"a": states["a"], "b": None}))
    joined = zoo.act(**step(0, "c", states=states))
    assert_same(restarted["dist_inputs"]["b"], STEPS[0]["dist_inputs"])
    assert_same(joined["dist_inputs"]["c"], STEPS[0]["dist_inputs"])
    assert_same(zoo.act(**step(1, "a", states=joined["states"]))["dist_inputs"]["a"], STEPS[1]["dist_inputs"])


def test_an_episode_moves_between_http_and_a_socket(zoo):
    states = zoo.act(**step(0, "a", states=None))["states"]
    with connect(zoo.ws_url) as socket:

        def ask(body):
            socket.send(json.dumps(body))
            return json.loads(socket.recv(30))

        assert "states" not in ask(step(1, "a", states=states))
        assert ask(step(2, "a", model="cartpole"))["code"] == "bad-state"
        assert_same(ask(step(2, "a"))["dist_inputs"]["a"], STEPS[2]["dist_inputs"])
        states = ask({"include": ["states"]})["states"]
    assert_same(zoo.act(**step(3, "a", states=states))["dist_inputs"]["a"], STEPS[3]["dist_inputs"])


def test_fields_of_the_wrong_shape_are_named(zoo):
    for fields, status, code, words in [
        ({"states": [None]}, 422, "bad-argument", "`states` must be a dict"),
        ({"rewards": [1]}, 422, "bad-argument", "`rewards` must be a dict"),
        ({"action_mask": [1, 0]}, 422, "bad-argument", "`action_masks`"),
        ({"episode_ids": ["a"]}, 422, "bad-argument", "`episode_id`"),
        ({"states": {"a": "AAAA"}}, 422, "bad-state", "'a'"),
        ({"observations": dict.fromkeys(range(65), POLE)}, 413, "too-large", "64"),
    ]:
        body = {"model": "cartpole", "observations": {"a": POLE}, **fields}
        assert_error(zoo.http.post("/act", json=body), status, code, words)
