"""A canary, a version with other spaces, and telling requests and versions apart."""

import json
from collections import Counter

import pytest

import rlexport
from tests.server.zoo import LSTM, POLE, lstm_steps, metric
from tests.servers import eventually, publish, serving

OBS = lstm_steps()[0]["obs"]
IDS = [f"game {number}" for number in range(400)]


def shares(server):
    return server.http.get("/models").json()["models"][0].get("shares")


def pin(server, folder, text, expected):
    (folder / "pin").write_text(text)
    eventually(lambda: shares(server) == expected)


def drawn(server):
    return {name: server.act(obs=OBS, state=None, episode_id=name)["version"] for name in IDS}


@pytest.fixture
def model(lstms, tmp_path):
    for label, artifact in zip("78", lstms, strict=False):
        publish(artifact, tmp_path / "walker" / label)
    (tmp_path / "walker" / "pin").write_text("7 90\n8 10\n")
    return tmp_path / "walker"


def test_a_canary_gets_its_share_and_episodes_stay(model):
    with serving(model, "--poll", 0.05, "--workers", 2) as server:
        server.http.headers["Connection"] = "close"  # Either worker answers.
        replies = [server.act(obs=OBS, state=None) for _ in range(400)]
        assert 15 <= Counter(reply["version"] for reply in replies)["8"] <= 75
        before = drawn(server)
        assert 15 <= Counter(before.values())["8"] <= 75 and drawn(server) == before

        batch = server.act(observations=[OBS] * 400, states=[None] * 400, episode_ids=IDS)
        assert batch["versions"] == list(before.values())
        teams = [server.act(observations={"a": OBS}, states=None, episode_id=name) for name in IDS[:60]]
        assert [reply["version"] for reply in teams] == batch["versions"][:60]

        (model / "pin").write_text("8")
        eventually(lambda: metric(server.http.get("/metrics").text, "model_workers", version="8") == 2)
        for reply in replies[:60]:
            assert server.act(obs=OBS, state=reply["state"], reward=0)["version"] == reply["version"]


def test_an_id_stays_on_the_canary_as_it_grows(model):
    with serving(model, "--poll", 0.05) as server:
        few = {name for name, version in drawn(server).items() if version == "8"}
        text = server.http.get("/metrics").text
        assert metric(text, "requests_total", route="/act", version="8") == len(few)
        assert metric(text, "request_seconds_count", route="/act", version="7") == 400 - len(few)
        pin(server, model, "7: 25%\r\n8: 75%\r\n", {"8": 0.75, "7": 0.25})
        assert few < {name for name, version in drawn(server).items() if version == "8"}

        (model / "pin").write_text("7 90\n9 10")
        eventually(lambda: "two lines" in server.log())
        assert shares(server) == {"8": 0.75, "7": 0.25}


def test_connect_takes_a_version(model, lstms):
    with serving(model) as server:
        for url in (server.url, server.ws_url):
            with rlexport.connect(url, version=8) as remote:
                assert remote.artifact_id == lstms[1].id
                own = rlexport.load(lstms[1]).episode().decide(OBS).dist_inputs
                assert all((remote.episode().decide(OBS).dist_inputs == own).all() for _ in range(5))
            with pytest.raises(rlexport.Error, match="'9'"):
                rlexport.connect(url, version="9")


@pytest.mark.parametrize("holds", [False, True])
def test_other_spaces_are_logged_counted_and_can_be_held_back(holds, cartpole, converted, tmp_path):
    publish(cartpole, tmp_path / "1")
    with serving(tmp_path, "--poll", 0.05, *["--same-spaces"][:holds]) as server:

        def version():
            return server.http.get("/models").json()["models"][0]["version"]

        publish(converted(LSTM), tmp_path / "2")
        eventually(lambda: "version 2 has other spaces than version 1" in server.log())
        if holds:
            assert "held back" in server.log() and server.act(obs=POLE)["version"] == "1"
            publish(cartpole, tmp_path / "3")
            eventually(lambda: version() == "3")
            (tmp_path / "pin").write_text("2")
        eventually(lambda: version() == "2")
        assert metric(server.http.get("/metrics").text, "space_changes_total") == 1 + holds


def test_a_request_id_is_echoed_and_logged(cartpole):
    with serving(cartpole.path, "--access-log", "--log-format", "json") as server:
        assert server.act(obs=POLE, request_id="a\nb")["request_id"] == "a\nb"
        assert server.act(observations=[POLE], request_id=7)["request_id"] == 7
        assert server.http.post("/act", json={"obs": [1], "request_id": "bad"}).json()["request_id"] == "bad"
        for body in ({"obs": POLE}, {"observations": [POLE]}, {"obs": [1]}, {}):
            response = server.http.post("/act", json=body, headers={"X-Request-Id": "from a proxy"})
            assert response.headers["X-Request-Id"] == "from a proxy"
        eventually(lambda: server.log().count("from a proxy") >= 4)
        lines = [json.loads(line) for line in server.log().splitlines()]
    logged = [line["request_id"] for line in lines if line.get("request_id")]
    assert logged == ["a\nb", "7", "bad", *["from a proxy"] * 4]
