import subprocess
import sys

import gymnasium
import msgpack
import msgpack_numpy
import numpy as np
import pytest

import rlexport
from tests.cases import Case, assert_same, typed
from tests.server.zoo import LSTM, POLE, ZOO, assert_error, lstm_steps, plain

EVERYTHING = ["dist_inputs", "value", "logp"]


def over_msgpack(server, **body):
    content = msgpack.packb(body, default=msgpack_numpy.encode)
    response = server.http.post("/act", content=content, headers={"content-type": "application/msgpack"})
    assert response.headers["content-type"] == "application/msgpack", response.text
    return msgpack.unpackb(response.content)


def over_json(server, **body):
    return server.act(**plain(body))


@pytest.mark.parametrize("send", [over_json, over_msgpack])
@pytest.mark.parametrize("model", ZOO)
def test_gives_rllibs_answers(zoo, model, send):
    case = Case(ZOO[model])
    for policy, spaces in case.facts["spaces"].items():
        state = None
        for step in case.episodes(policy)[0][:6]:
            fields = {"observation": step["obs"], "reward": step["reward"], "state": state}
            reply = send(zoo, model=model, policy=policy, include=EVERYTHING, **fields)
            state = reply["state"]
            assert_same(typed(spaces["action"], reply["action"]), step["action"])
            for field in {"dist_inputs", "value"} & step.keys():
                assert_same(reply[field], step[field])


def test_cartpole_scores_500_and_its_graph_agrees_without_rlexport(zoo, cartpole):
    with gymnasium.make("CartPole-v1") as env:
        observation, _ = env.reset(seed=0)
        observations, actions, score, done = [], [], 0, False
        while not done:
            observations.append(observation.tolist())
            actions.append(zoo.act(model="cartpole", observation=observations[-1])["action"])
            observation, reward, *ends, _ = env.step(actions[-1])
            score, done = score + reward, any(ends)
    assert score == 500
    script = (
        "import sys; sys.modules['rlexport'] = None; import json, onnxruntime\n"
        "session = onnxruntime.InferenceSession(sys.argv[1])\n"
        "print(session.run(['action'], {'observation': json.load(sys.stdin)})[0].tolist())"
    )
    command = [sys.executable, "-c", script, cartpole.path / "default_policy" / "act.onnx"]
    assert subprocess.check_output(command, input=str(observations), text=True).strip() == str(actions)


def test_a_plain_reply_has_only_the_action_and_version(zoo, cartpole):
    expected = {"action": rlexport.load(cartpole).act(POLE), "version": cartpole.id}
    assert zoo.act(model="cartpole", observation=POLE) == zoo.act(model="cartpole", obs=POLE) == expected


@pytest.mark.parametrize("send", [over_json, over_msgpack])
@pytest.mark.parametrize("model", ["cartpole", "dict", "nested"])
def test_a_seeded_batch_is_that_of_load(zoo, converted, model, send):
    observations = [step["obs"] for step in Case(ZOO[model]).episodes()[0][:5]]
    expected = rlexport.load(converted(ZOO[model])).decide_batch(observations, explore=True, seed=7)
    reply = send(zoo, model=model, observations=observations, explore=True, seed=7, include=EVERYTHING)
    for row, decision in enumerate(expected):
        assert_same(decision.action, reply["actions"][row])
        assert_same(reply["logps"][row], decision.logp)
        assert_same(reply["values"][row], decision.value)
        assert_same(reply["dist_inputs"][row], decision.dist_inputs)


def test_a_state_counts_the_steps_of_a_seeded_episode(zoo, cartpole):
    episode, state, actions = rlexport.load(cartpole).episode(explore=True, seed=3), None, set()
    for _ in range(20):
        reply = zoo.act(model="cartpole", obs=[0] * 4, explore=True, seed=3, state=state)
        assert (reply["action"], reply["state"]) == (episode.act([0] * 4), episode.state)
        state = reply["state"]
        actions.add(reply["action"])
    assert actions == {0, 1}


def test_a_batch_of_episodes(zoo):
    episodes, states = plain(Case(LSTM).episodes()[:2]), [None, None]
    for steps in list(zip(*episodes, strict=False))[:4]:
        columns = {
            "observations": [step["obs"] for step in steps],
            "rewards": [step["reward"] for step in steps],
        }
        reply = zoo.act(model="lstm", states=states, include=["dist_inputs"], **columns)
        states = reply["states"]
        assert_same(reply["dist_inputs"], [step["dist_inputs"] for step in steps])


def test_an_empty_batch(zoo, cartpole):
    reply = zoo.act(model="cartpole", observations=[], include=["value"])
    assert reply == {"actions": [], "values": [], "version": cartpole.id}


def test_forgetting_the_state_or_the_reward_is_an_error(zoo):
    body = {"model": "lstm", "observation": lstm_steps()[0]["obs"]}
    assert_error(zoo.http.post("/act", json=body), 422, "bad-state", '"state": null')
    batch = {"model": "lstm", "observations": [body["observation"]]}
    assert_error(zoo.http.post("/act", json=batch), 422, "bad-state", "`states`")
    state = zoo.act(**body, state=None)["state"]
    assert_error(zoo.http.post("/act", json={**body, "state": state}), 422, "bad-argument", "reward")
    assert_error(zoo.http.post("/act", json={**body, "state": state[:-9]}), 422, "bad-state", "damaged")
    assert_error(zoo.http.post("/act", json={**batch, "states": ["x"]}), 422, "bad-state", "row 0")
    foreign = zoo.act(model="cartpole", obs=POLE, state=None)["state"]
    assert_error(zoo.http.post("/act", json={**body, "state": foreign}), 409, "gone")


@pytest.mark.parametrize(
    ("body", "status", "code", "word"),
    [
        ({}, 422, "bad-argument", "`observation`"),
        ({"obs": POLE, "observation": POLE}, 422, "bad-argument", "only one"),
        ({"obs": POLE, "observations": [POLE]}, 422, "bad-argument", "singular"),
        ({"obs": POLE, "states": [None]}, 422, "bad-argument", "`observations`"),
        ({"obs": POLE, "explor": True}, 422, "bad-argument", "'explor'"),
        ({"obs": POLE, "explore": "false"}, 422, "bad-argument", "explore"),
        ({"obs": POLE, "seed": -1}, 422, "bad-argument", "seed"),
        ({"obs": POLE, "seed": 0.5}, 422, "bad-argument", "seed"),
        ({"obs": POLE, "include": ["logits"]}, 422, "bad-argument", "dist_inputs"),
        ({"obs": POLE, "state": [0]}, 422, "bad-state", "state"),
        ({"obs": POLE[:3]}, 422, "bad-observation", "(3,)"),
        ({"obs": None}, 422, "bad-observation", "None"),
        ({"obs": [POLE]}, 422, "bad-observation", "batch"),
        ({"obs": [1e39, 0, 0, 0]}, 422, "bad-observation", "too large"),
        ({"observations": 3}, 422, "bad-observation", "list"),
        ({"observations": [POLE, [1]]}, 422, "bad-observation", "row 1"),
        ({"observations": [POLE], "states": []}, 422, "bad-argument", "list of 1"),
        ({"observations": [POLE] * 65}, 413, "too-large", "64"),
        ({"obs": POLE, "model": None}, 422, "bad-argument", "several models"),
        ({"obs": POLE, "model": "../cartpole"}, 404, "not-found", "'cartpole'"),
        ({"obs": POLE, "version": "../dqn"}, 404, "not-found", "version"),
        ({"obs": POLE, "policy": "nobody"}, 404, "not-found", "default_policy"),
        ({"obs": POLE, "model": "agents"}, 422, "bad-argument", "several policies"),
        ({"obs": POLE, "model": "dqn", "explore": True}, 422, "unsupported", "explore"),
    ],
)
def test_a_bad_request_is_told_why(zoo, body, status, code, word):
    response = zoo.http.post("/act", json={"model": "cartpole", **body})
    assert_error(response, status, code, word)
    assert str(zoo.folder) not in response.text


def test_arrays_in_any_byte_order_and_layout(zoo):
    expected = zoo.act(model="cartpole", observations=[POLE] * 2, include=["dist_inputs"])["dist_inputs"]
    for array in (np.array([POLE] * 2, ">f8"), np.asfortranarray([POLE] * 2, np.float32)):
        assert_same(
            over_msgpack(zoo, model="cartpole", observations=array, include=["dist_inputs"])["dist_inputs"],
            expected,
        )
