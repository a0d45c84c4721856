"""The command: what it takes, and how it starts and stops."""

import json
import os
import re
import shutil
import signal
import socket

import httpx
import pytest
import typer.main
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from rlexport import Error
from rlexport.cli import make_app
from rlexport.cli.flags import read_port
from rlexport.server import workers
from rlexport.server.app import create_app
from rlexport.server.options import ProcessOptions, ServerOptions
from tests.cases import CARTPOLE, Case, run_cli
from tests.server.zoo import POLE, ZOO, metric
from tests.servers import eventually, serving

posix_only = pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch.")


def test_a_checkpoint_and_an_archive_leave_nothing_behind(tmp_path, cartpole, other_cartpole):
    archive = shutil.make_archive(tmp_path / "packed", "gztar", other_cartpole.path.parent)
    (scratch := tmp_path / "scratch").mkdir()
    checkpoint = Case(CARTPOLE).checkpoint
    with serving(checkpoint, archive, env={"TMPDIR": str(scratch)}) as server:
        assert server.act(model=checkpoint.name, obs=POLE)["version"] == cartpole.id
        assert server.act(model="cartpole", obs=POLE)["version"] == other_cartpole.id
    assert os.name == "nt" or (server.process.returncode, list(scratch.glob("rlexport*"))) == (0, [])


def test_every_flag_has_a_variable():
    for option in typer.main.get_command(make_app()).commands["serve"].params[1:]:
        flag = option.opts[0]
        assert option.envvar == "RLEXPORT" + flag[1:].upper().replace("-", "_")


def test_the_port_variable_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("RLEXPORT_PORT", "tcp://10.0.0.1:80")
    assert (read_port("tcp://10.0.0.1:80"), read_port("81")) == (8000, 81)
    with pytest.raises(Error, match="65535"):
        read_port("80000")


@pytest.mark.parametrize(
    ("flags", "env", "code"),
    [
        (["--device", "cuda:99"], {}, "no-device"),
        (["--device", "cuda:99", "--workers", 2], {}, "no-device"),
        ([], {"RLEXPORT_API_KEY": ""}, "bad-argument"),
        (["--cors-origin", "example.com"], {}, "bad-argument"),
    ],
)
def test_it_fails_before_the_port_opens(cartpole, flags, env, code):
    result = run_cli("serve", cartpole.path, "--port", 0, *flags, env={**os.environ, **env})
    assert result.returncode == 1 and f"error ({code})" in result.stderr
    assert "Serving on" not in result.stderr and "Traceback" not in result.stderr


def test_what_it_will_not_start_on(tmp_path, converted, cartpole):
    broken = shutil.copytree(cartpole, tmp_path / "broken", ignore=shutil.ignore_patterns("act.onnx"))
    twin = shutil.copytree(cartpole, tmp_path / "twin" / cartpole.path.name)
    shutil.copytree(cartpole, tmp_path / "pinned" / "2")
    (tmp_path / "pinned" / "pin").write_text("1")
    for settings, words in [
        (ServerOptions((converted(ZOO["assumed"]).path,), strict=True), "--strict"),
        (ServerOptions((broken,)), "act.onnx is missing"),
        (ServerOptions((cartpole.path, twin)), "same name"),
        (ServerOptions((tmp_path / "pinned",)), "one of the versions '2'"),
        (ServerOptions((tmp_path / "missing",)), "no artifact"),
    ]:
        with pytest.raises(Error, match=words):
            create_app(settings)


def test_a_taken_port_and_the_warning_beyond_loopback(tmp_path, monkeypatch, caplog):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(Error, match="another --host or --port"),
    ):
        workers.run(ServerOptions(()), ProcessOptions(*taken.getsockname(), 1, 30, 0, "text", "info"))
    monkeypatch.setattr(workers, "_bind", lambda _: socket.socket())  # Tests open no outside port.
    for host, key, warned in [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("::1", None, False)]:
        caplog.clear()
        with pytest.raises(Error, match="no artifact"):
            workers.run(
                ServerOptions((tmp_path / "x",), api_key=key),
                ProcessOptions(host, 0, 1, 30, 0, "text", "info"),
            )
        assert ("RLEXPORT_API_KEY" in caplog.text) == warned


@posix_only
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_fails_readiness_and_then_drains(cartpole, workers):
    body = json.dumps({"obs": POLE}).encode()
    with (
        serving(cartpole.path, "--workers", workers, "--drain", 5) as server,
        socket.create_connection(("127.0.0.1", server.port), 30) as slow,
        connect(server.ws_url) as episode,
    ):
        slow.sendall(b"POST /act HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body))
        server.process.terminate()
        eventually(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.get("/healthz").is_success and "action" in server.act(obs=POLE)

        def refuses():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port))

        eventually(refuses)
        slow.sendall(body)
        assert slow.recv(12) == b"HTTP/1.1 200"
        assert server.process.wait(30) == 0
        with pytest.raises(ConnectionClosed, match="1012"):
            episode.recv(30)


@posix_only
def test_workers_pool_their_metrics_and_are_replaced(cartpole):
    with serving(cartpole.path, "--workers", 2, "--access-log", "--log-format", "json") as server:
        sent = 0

        def workers_that_answered():
            nonlocal sent
            server.http.post("/act", json={"obs": POLE}, headers={"connection": "close"}).raise_for_status()
            sent += 1
            return set(re.findall(r'"pid": (\d+), .*"path": "/act"', server.log()))

        def counted():
            text = server.http.get("/metrics", headers={"connection": "close"}).text
            return metric(text, "requests_total", route="/act"), metric(text, "batch_size_sum")

        eventually(lambda: len(workers_that_answered()) == 2)
        eventually(lambda: all(counted() == (sent, sent) for _ in range(6)))
        assert metric(server.http.get("/metrics", headers={"connection": "close"}).text, "model_workers") == 2
        os.kill(int(re.search(r'"pid": (\d+), .*"path": "/act"', server.log())[1]), signal.SIGKILL)
        eventually(lambda: "Starting another" in server.log())
        eventually(lambda: len(workers_that_answered()) == 3)
        eventually(lambda: counted() == (sent, sent))

        def is_down():
            try:
                server.http.get("/healthz")
            except httpx.TransportError as error:
                return isinstance(error, httpx.ConnectError)

        server.process.kill()
        eventually(is_down)
