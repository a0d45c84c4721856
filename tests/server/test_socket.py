import json

import msgpack
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.cases import assert_same
from tests.server.zoo import POLE, lstm_steps


def ask(socket, **body):
    socket.send(json.dumps(body))
    return json.loads(socket.recv(30))


def ask_in_msgpack(socket, **body):
    socket.send(msgpack.packb(body))
    return msgpack.unpackb(socket.recv(30))


@pytest.mark.parametrize("ask", [ask, ask_in_msgpack])
def test_the_server_keeps_the_state_and_an_error_changes_nothing(zoo, ask):
    steps = lstm_steps()[:4]
    with connect(zoo.ws_url) as socket:
        assert ask(socket, model="lstm", obs=steps[0]["obs"])["code"] == "bad-state"
        for start in [{"model": "lstm", "state": None}] * 2:
            for at, step in enumerate(steps):
                fields = {"obs": step["obs"], "reward": step["reward"], "include": ["dist_inputs"]}
                reply = ask(socket, **fields, **({} if at else start))
                assert_same(reply["dist_inputs"], step["dist_inputs"])
                assert "state" not in reply
                assert ask(socket, obs=[], model="lstm", state=None)["code"] == "bad-observation"
                assert ask(socket, **fields, model="cartpole")["code"] == "bad-state"
                assert len(ask(socket, model="cartpole", observations=[POLE])["actions"]) == 1


def test_an_episode_moves_between_sockets_and_http(zoo):
    first, second, third = (
        {"model": "lstm", "obs": step["obs"], "reward": step["reward"]} for step in lstm_steps()[:3]
    )
    with connect(zoo.ws_url) as one, connect(zoo.ws_url) as other:
        assert ask(one, include=["state"]) == {"state": None}
        state = ask(one, **first, state=None, include=["state"])["state"]
        assert ask(one, include=["state"]) == {"state": state}
        state = zoo.act(**second, state=state)["state"]
        assert_same(ask(other, **third, state=state, include=["value"])["value"], lstm_steps()[2]["value"])


def test_without_an_episode_it_is_like_http(zoo):
    with connect(zoo.ws_url) as socket:
        socket.send("{")
        assert json.loads(socket.recv(30))["code"] == "bad-request"
        for model in ("cartpole", "dqn"):
            body = {"model": model, "obs": POLE, "include": ["dist_inputs"]}
            assert ask(socket, **body) == zoo.http.post("/act", json=body).json()


def test_a_message_past_the_limit_closes_the_socket(zoo):
    with connect(zoo.ws_url) as socket, pytest.raises(ConnectionClosed):
        ask(socket, obs=" " * 2**20)
    with pytest.raises(InvalidStatus, match="404"):
        connect(zoo.ws_url + "x")
