"""What only a remote policy promises. The rest is in tests/contract."""

import gc
import http.server
import shutil
import socket
import subprocess
import sys
import threading

import numpy as np
import pytest

import rlexport
from tests.cases import CARTPOLE, Case, assert_same
from tests.contract.kinds import LSTM, MULTI_AGENT, play, refused, steps
from tests.servers import eventually, free_port, serving

OLD, NEW = "1.7.0-ppo-tf-lstm-prev", "2.1.0-ppo-tf2-lstm"
OBS = [0, 0, 0, 0]


@pytest.fixture(params=["http", "ws"])
def scheme(request):
    return request.param


@pytest.fixture(scope="module")
def models(converted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for place, name in {"cart pole #1?": CARTPOLE, "lstm": LSTM, "team": MULTI_AGENT}.items():
        shutil.copytree(converted(name), folder / place)
    return folder


@pytest.fixture(scope="module")
def server(models):
    with serving(
        models, "--api-key", "sesame", "--max-body", 4096, "--max-batch", 8, "--poll", 0.05
    ) as running:
        yield running


@pytest.fixture
def connect(server, scheme):
    def connect(model="cart pole #1?", path="", **options):
        url = f"{scheme}://127.0.0.1:{server.port}{path}"
        return rlexport.connect(url, model=model, **{"api_key": "sesame", **options})

    return connect


def assert_plays(episode, some_steps):
    assert_same(play(episode, some_steps), [step["dist_inputs"] for step in some_steps])


def test_the_key_and_the_model_are_checked_at_once(connect):
    for key in (None, "wrong", "é"):
        with refused("unauthorized"):
            connect(api_key=key)
    with refused("bad-argument", "'lstm'", "'team'"):
        connect(None)
    with refused("not-found", "'lstm'"):
        connect("other")


@pytest.mark.parametrize("path", ["/", "/act", "/ws "])
def test_an_address_and_a_key_may_be_as_people_paste_them(connect, path):
    assert (
        connect(path=path, api_key="sesame\n").act(steps(CARTPOLE)[0]["obs"]) == steps(CARTPOLE)[0]["action"]
    )


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:8000",
        "ftp://127.0.0.1",
        "http://",
        "http://127.0.0.1:x",
        "http://me:secret@127.0.0.1",
        None,
    ],
)
def test_a_bad_address_is_refused_without_showing_its_password(url):
    with pytest.raises(rlexport.Error) as caught:
        rlexport.connect(url)
    assert caught.value.code == "bad-argument"
    assert "secret" not in str(caught.value)


def test_the_servers_limits_are_errors_that_leave_the_policy_usable(connect):
    with connect() as policy:
        for rows in (9, 1000):
            with refused("too-large"):
                policy.act_batch(np.zeros((rows, 4)))
            assert policy.act_batch([OBS]) == [policy.act(OBS)]
        with refused("unsupported", "rlexport.load"):
            _ = policy.weights


def test_silence_and_a_closed_port_are_errors():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with refused("io", url, "timed out"):
            rlexport.connect(url, timeout=0.1)
    with refused("io", url, "rlexport serve"):
        rlexport.connect(url)


def test_another_kind_of_server_is_named():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request).start()
        with refused("io", "does not answer as an rlexport server", "501"):
            rlexport.connect(f"http://127.0.0.1:{other.server_port}")


def test_a_proxy_in_the_environment_is_not_used_for_this_machine(connect, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "ws_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert connect(timeout=10).act(OBS) in (0, 1)


def test_new_episodes_follow_an_update_and_begun_ones_stay(connect, converted, models, scheme):
    name = f"updated over {scheme}"
    shutil.copytree(converted(OLD), models / ".new" / "1")
    (models / ".new").rename(models / name)
    with connect(name) as policy:
        begun = policy.episode()
        assert_plays(begun, steps(OLD)[:2])
        shutil.copytree(converted(NEW), models / name / "2")
        eventually(lambda: connect(name).artifact_id == converted(NEW).id)
        assert_plays(policy.episode(), steps(NEW))
        assert policy.artifact_id == converted(NEW).id
        resumed = policy.episode()
        resumed.state = begun.state
        for episode in (begun, resumed):
            assert_plays(episode, steps(OLD)[2:])
        assert policy.artifact_id == converted(NEW).id


@pytest.mark.slow
def test_a_restart_loses_only_the_state_that_the_server_kept(converted):
    with serving(converted(LSTM).path, "--port", free_port()) as first:
        carried, kept = (rlexport.connect(url).episode() for url in (first.url, first.ws_url))
        for episode in (carried, kept):
            assert_plays(episode, steps(LSTM)[:2])
        saved, idle = kept.state, rlexport.connect(first.ws_url)
        assert_plays(idle.episode(), steps(LSTM)[:1])
    with serving(converted(LSTM).path, "--port", first.port):
        assert_plays(carried, steps(LSTM)[2:])
        assert_plays(idle.episode(), steps(LSTM))
        for words in ("No answer", "episode.state"):
            with refused("io", words):
                play(kept, steps(LSTM)[2:])
        kept.state = saved
        assert_plays(kept, steps(LSTM)[2:])


def test_finished_episodes_hand_on_their_socket(server):
    gc.collect()
    with rlexport.connect(server.ws_url, model="lstm", api_key="sesame") as policy:
        assert_plays(policy.episode(), steps(LSTM)[:2])
        threads = threading.active_count()
        for _ in range(10):
            assert_plays(policy.episode(), steps(LSTM)[:2])
        assert threading.active_count() <= threads
    Case(LSTM).assert_matches(policy)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_process_gets_its_own_answers(server, scheme):
    code = """
import os, sys, rlexport
policy = rlexport.connect(sys.argv[1], model="cart pole #1?", api_key="sesame")
expected = [policy.decide([0, 0, x, 0]).value for x in (0, 0.1)]
child = os.fork()
at = int(child == 0)
assert all(abs(policy.decide([0, 0, at / 10, 0]).value - expected[at]) < 1e-3 for _ in range(50))
sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run(
        [sys.executable, "-c", code, f"{scheme}://127.0.0.1:{server.port}"], check=True, timeout=60
    )
