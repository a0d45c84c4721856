"""The server on GPUs: sharing them between workers, never waiting for one, and outliving a failed one."""

import asyncio
import os
import re
import signal
import threading
from contextlib import suppress

import httpx
import pytest

import rlexport
from rlexport.runtime.engines import selection
from rlexport.runtime.engines.gpus import Gpu
from rlexport.server.app import create_app
from rlexport.server.options import ServerOptions
from tests.server.test_batching import intercept, run, together
from tests.server.zoo import POLE, assert_error
from tests.servers import FATAL, eventually, serving, with_stand_ins

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(os.name == "nt", reason="It signals workers.")]

HEALTH = ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"]


def is_healthy(server):
    with suppress(httpx.TransportError):
        return server.http.get("/healthz").is_success


@pytest.mark.parametrize("device", ["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.slow)])
def test_a_failed_engine_fails_health_and_its_worker_is_replaced(cartpole, device, request):
    flags = {"cpu": ["--device", "cpu"], "stand-in": ["--engine", "onnxruntime"]}.get(device)
    flags = flags or ["--engine", "torch", "--device", request.getfixturevalue("gpu")]
    expected = rlexport.load(cartpole).act(POLE)
    with serving(
        cartpole.path, *flags, "--drain", 5, env=with_stand_ins(int(device == "stand-in"))
    ) as server:
        assert server.act(obs=POLE)["action"] == expected
        assert_error(server.http.post("/act", json={"obs": FATAL}), 503, "no-device", "being replaced")
        for route in HEALTH:
            assert_error(server.http.get(route), 503, "no-device")
        assert_error(server.http.post("/act", json={"obs": POLE}), 503, "no-device")
        eventually(lambda: is_healthy(server), 120)
        assert server.act(obs=POLE)["action"] == expected
        assert server.http.get("/readyz").is_success
        assert server.log().count("must be replaced") == server.log().count("Starting another") == 1
    assert server.process.returncode == 0


def test_a_failed_worker_that_is_told_to_stop_is_not_replaced(cartpole):
    with serving(cartpole.path, "--device", "cpu", "--drain", 5, env=with_stand_ins(0)) as server:
        assert server.http.post("/act", json={"obs": FATAL}).status_code == 503
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Starting another" not in server.log()


@pytest.mark.parametrize(
    ("fault", "healthy"),
    [
        (lambda call, rows: call() if rows != 1 else 1 / 0, True),  # The probes have three rows.
        (lambda call, rows: [][0] if rows == 1 else [column + 1 for column in call()], False),
        (lambda call, rows: bytearray(2**62), True),
    ],
    ids=["one request", "wrong answers", "out of memory"],
)
def test_only_failed_probes_fail_health(cartpole, fault, healthy):
    app = create_app(ServerOptions((cartpole.path,)))
    intercept(app, cartpole.path.name, lambda run, graph, x: fault(lambda: run(graph, x), len(x[0])))
    assert together(app, [{"obs": POLE}])[0].status_code == (500 if healthy else 503)
    assert run(app, lambda client: client.get("/healthz")).is_success == healthy


def test_an_engine_that_fails_before_its_first_request(cartpole):
    app = create_app(ServerOptions((cartpole.path,)))
    app.service.repository.models[cartpole.path.name].default.engine.run = lambda *_: 1 / 0
    assert_error(together(app, [{"obs": POLE}])[0], 503, "no-device")


@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["stand-in", "cuda"]
)
def test_the_event_loop_never_waits_for_the_gpu(cartpole, other_cartpole, real, request, monkeypatch):
    if real:
        options = selection.EngineOptions("torch", request.getfixturevalue("gpu"))
        from rlexport.runtime.engines.on_torch.cuda import LOCK as lock
    else:
        options, lock, start = (
            selection.EngineOptions("onnxruntime", "cuda"),
            threading.Lock(),
            selection.start_engine,
        )

        def start_locking_engine(name, bundle, options, gpu):
            engine = start(name, bundle, options, None)
            engine.device, run = gpu.device, engine.run
            engine.run = lambda *call: lock.acquire() and (lock.release() or run(*call))
            return engine

        monkeypatch.setattr(selection, "find_gpu", lambda *_: Gpu(0, "stand-in", 2**30))
        monkeypatch.setattr(selection, "start_engine", start_locking_engine)
    app = create_app(ServerOptions((cartpole.path, other_cartpole.path), options))
    held, release, released_in_time = threading.Event(), threading.Event(), []

    def hold():  # As a reload does while it captures.
        with lock:
            held.set()
            released_in_time.append(release.wait(10))

    async def scenario(client):
        bodies = [{"model": name, "obs": POLE} for name in app.service.repository.models]
        waiting = [asyncio.create_task(client.post("/act", json=body)) for body in bodies]
        await asyncio.sleep(0.2)
        assert (await client.get("/healthz")).is_success
        assert not any(task.done() for task in waiting)
        release.set()
        assert all(response.is_success for response in await asyncio.gather(*waiting))

    holder = threading.Thread(target=hold)
    holder.start()
    held.wait()
    run(app, scenario)
    holder.join()
    assert released_in_time == [True]


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("auto", ["cuda:0", "cuda:0", "cuda:1"]),
        ("cuda", ["cuda:0", "cuda:0", "cuda:1"]),
        ("cuda:1", ["cuda:1"] * 3),
    ],
)
def test_workers_spread_over_the_gpus(cartpole, device, expected):
    flags = ["--workers", 3, "--engine", "onnxruntime", "--device", device, "--log-format", "json"]
    with serving(cartpole.path, *flags, env=with_stand_ins(2)) as server:

        def workers():
            return re.findall(r'"pid": (\d+), "message": "Model .* \((cuda:\d)\)', server.log())

        assert sorted(gpu for _, gpu in workers()) == expected
        os.kill(next(int(pid) for pid, gpu in workers() if gpu == "cuda:1"), signal.SIGKILL)
        assert eventually(lambda: workers()[3:], 60)[0][1] == "cuda:1"


def test_a_machine_without_a_gpu_is_told_once(cartpole, other_cartpole):
    with serving(
        cartpole.path, other_cartpole.path, "--workers", 2, env={"CUDA_VISIBLE_DEVICES": ""}
    ) as server:
        (line,) = [line for line in server.log().splitlines() if re.search("GPU|driver|CUDA", line)]
        assert line.endswith("INFO    No GPU was found, so policies run on the CPU.")
