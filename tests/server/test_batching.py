"""Requests that share a turn of the event loop. They go to the app itself, since a network would spread them."""

import asyncio
import threading

import httpx
import numpy as np
import pytest

import rlexport
from rlexport.server.app import create_app
from rlexport.server.options import ServerOptions
from tests.cases import assert_same
from tests.server.zoo import POLE, assert_error, metric


def run(app, scenario):
    async def main():
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://127.0.0.1"
        ) as client:
            return await asyncio.wait_for(scenario(client), 60)

    return asyncio.run(main())


def together(app, bodies):
    return run(app, lambda client: asyncio.gather(*(client.post("/act", json=body) for body in bodies)))


def intercept(app, model, wrapper):
    """Put `wrapper(run, graph, inputs)` around the model's engine."""
    policy = app.service.repository.models[model].default.policy(None)
    engine, real = policy.runner.engine, policy.runner.engine.run
    policy.batcher._latency.measure()
    engine.run = lambda graph, inputs: wrapper(real, graph, inputs)
    return policy


def test_neighbours_share_a_batch_and_change_nothing(cartpole):
    app, local = create_app(ServerOptions((cartpole.path,))), rlexport.load(cartpole)
    observations = np.random.default_rng(0).uniform(-0.1, 0.1, (24, 4)).tolist()
    bodies = [
        {
            "obs": obs,
            "explore": at % 2 == 0,
            "seed": at,
            "include": ["dist_inputs", "logp", "value"][: 2 + (at % 3 == 0)],
        }
        for at, obs in enumerate(observations)
    ]
    bad, many, *replies = together(app, [{"obs": [1]}, {"observations": observations}, *bodies])
    assert_error(bad, 422, "bad-observation")
    assert many.json()["actions"] == local.act_batch(observations)
    for body, reply in zip(bodies, replies, strict=True):
        alone = local.decide(body["obs"], explore=body["explore"], seed=body["seed"])
        for field, found in reply.json().items():
            assert field == "version" or found == pytest.approx(getattr(alone, field), abs=1e-4)
    text = app.service.render_metrics().decode()
    assert (metric(text, "batch_size_sum"), metric(text, "batch_size_count")) == (48, 4)


def test_what_the_network_fails_on_fails_alone(cartpole, caplog):
    def fragile(run, graph, inputs):
        if (inputs[0] == 7).any():
            raise RuntimeError("in /srv/secret/model.onnx")
        if graph != "act":
            return run(graph, inputs)
        action, logits = run(graph, inputs)
        logits[inputs[0][:, 0] == 8] = np.nan
        logits[inputs[0][:, 0] == 9, 0] = -np.inf
        return action, logits

    app = create_app(ServerOptions((cartpole.path,)))
    intercept(app, cartpole.path.name, fragile)
    expected = rlexport.load(cartpole).decide(POLE).dist_inputs
    for first, status, code in ((7, 500, "internal"), (8, 422, "not-finite")):
        bodies = [{"obs": obs, "include": ["dist_inputs"]} for obs in ([9, 0, 0, 0], [first, 0, 0, 0], POLE)]
        masked, failed, good = together(app, bodies)
        assert_error(failed, status, code)
        assert "secret" not in failed.text
        assert masked.json()["dist_inputs"][0] == "-inf"
        assert_same(good.json()["dist_inputs"], expected)
    assert "/srv/secret" in caplog.text


def test_a_slow_model_fills_only_its_own_queue(cartpole, other_cartpole):
    app = create_app(ServerOptions((cartpole.path, other_cartpole.path), max_queue=3))
    release = threading.Event()
    policy = intercept(app, "cartpole", lambda run, *call: release.wait(30) and run(*call))
    policy.batcher._latency.largest_inline_batch = 0
    slow = {"model": "cartpole", "obs": POLE}

    async def scenario(client):
        waiting = [asyncio.create_task(client.post("/act", json=slow)) for _ in range(3)]
        while metric((await client.get("/metrics")).text, "queue_depth") < 3:
            await asyncio.sleep(0.01)
        refused = await client.post("/act", json=slow)
        assert_error(refused, 503, "busy")
        assert refused.headers["retry-after"] == "1"
        assert (await client.get("/readyz")).is_success
        assert (await client.post("/act", json={**slow, "model": cartpole.path.name})).is_success
        waiting.pop(0).cancel()
        release.set()
        assert all(response.is_success for response in await asyncio.gather(*waiting))
        assert metric((await client.get("/metrics")).text, "queue_depth") == 0

    run(app, scenario)


def test_a_model_that_is_measured_as_slow_runs_on_a_thread(cartpole):
    app, threads = create_app(ServerOptions((cartpole.path,))), []

    def slow(graph, inputs):
        threads.append(threading.current_thread())
        threading.Event().wait(0.003)
        return real(graph, inputs)

    engine = app.service.repository.models[cartpole.path.name].default.engine
    real, engine.run = engine.run, slow
    assert together(app, [{"obs": POLE}])[0].is_success
    assert threads[-1] is not threading.main_thread()
