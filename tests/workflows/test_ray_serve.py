import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rlexport
from tests.cases import assert_same
from tests.clusters import local_ray
from tests.servers import FATAL, eventually, free_port, http_client, with_stand_ins

pytestmark = pytest.mark.filterwarnings("ignore")  # Ray's own.
EXAMPLE = Path(__file__).parents[2] / "examples" / "ray-serve.yaml"
STEPS = 41


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ({}, "missing required field `path`"),
        ({"path": ""}, "`path` is empty"),
        ({"path": "models", "replicas": 2}, "unknown field `replicas`"),
        ({"path": "models", "num_replicas": "0"}, "num_replicas"),
        ({"path": Path("models"), "device": "gpu"}, "device must be"),
        ({"path": "models", "num_gpus": 2}, "num_gpus"),
        ("models", "a dict with `path`"),
    ],
)
def test_bad_args_are_refused_before_anything_is_deployed(args, cause):
    with pytest.raises(rlexport.Error, match=cause) as refusal:
        rlexport.ray_serve_app(args)
    assert refusal.value.code == "bad-argument"


@pytest.fixture(scope="module")
def cluster():
    """Ray's address, and a client of Serve's proxy."""
    port = free_port()
    with (
        local_ray(cpus=4, gpus=1) as address,
        http_client(f"http://127.0.0.1:{port}") as http,
    ):
        from ray import serve

        serve.start(http_options={"host": "127.0.0.1", "port": port})
        yield address, http
        serve.shutdown()


def serve_run(address, *arguments, **options):
    command = [
        Path(sys.executable).with_name("serve"),
        "run",
        "--non-blocking",
        "--address",
        address,
        *arguments,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr


def acts_counted(http):
    """By whichever replica answers: each has its own metrics."""
    lines = re.findall(r'^rlexport_requests_total\{.*route="/act".*\} (\S+)', http.get("/metrics").text, re.M)
    return sum(map(float, lines))


@pytest.mark.slow
def test_a_stateful_episode_crosses_two_replicas(cluster, converted, tmp_path):
    import yaml
    from ray import serve

    (address, http), artifact = cluster, converted("1.7.0-ppo-tf-lstm-prev")
    config = yaml.safe_load(EXAMPLE.read_text())
    config["http_options"]["port"] = http.base_url.port
    config["applications"][0]["args"]["path"] = os.fspath(artifact)
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    serve_run(address, tmp_path / "serve.yaml")
    eventually(lambda: serve.status().applications["policies"].status == "RUNNING", 300)
    assert serve.status().applications["policies"].deployments["rlexport"].replica_states == {"RUNNING": 2}
    eventually(lambda: http.get("/readyz").status_code == 200)

    policy, state = rlexport.load(artifact), None
    episode, random = policy.episode(), np.random.default_rng(0)
    for _ in range(STEPS):
        obs, reward = random.uniform(-1, 1, policy.observation_space.shape).tolist(), random.normal()
        body = {"observation": obs, "state": state, "reward": reward, "include": ["dist_inputs"]}
        reply = http.post("/act", json=body).raise_for_status().json()
        expected, state = episode.decide(obs, reward), reply["state"]
        assert_same(reply["action"], expected.action)
        assert_same(reply["dist_inputs"], expected.dist_inputs)

    shares = {acts_counted(http) for _ in range(40)}
    assert len(shares) == 2 and sum(shares) == STEPS and min(shares) > 0
    refusal = http.post("/act", json={"observation": obs})
    assert (refusal.status_code, refusal.json()["code"]) == (422, "bad-state")
    serve.delete("policies")


@pytest.mark.slow
def test_serve_run_with_args_a_prefix_and_a_key(cluster, cartpole):
    address, http = cluster
    runtime = '{"env_vars": {"RLEXPORT_API_KEY": "open-sesame"}}'
    arguments = [
        "rlexport:ray_serve_app",
        f"path={cartpole.path.name}",
        "max_batch=2",
        "--route-prefix",
        "/pole",
    ]
    serve_run(address, *arguments, "--runtime-env-json", runtime, cwd=cartpole.path.parent)
    obs, key = [0.0, 0.1, -0.2, 0.3], {"x-api-key": "open-sesame"}
    assert http.post("/pole/act", json={"observation": obs}).status_code == 401
    assert http.post("/pole/act", json={"observations": [obs] * 3}, headers=key).status_code == 413
    reply = http.post("/pole/act", json={"observation": obs}, headers=key)
    assert reply.json()["action"] == rlexport.load(cartpole).act(obs)


def run_with_a_stand_in_gpu(address, artifact, *arguments):
    environment = with_stand_ins(1)
    runtime = json.dumps({"env_vars": environment})
    arguments = ["rlexport:ray_serve_app", f"path={artifact.path}", "engine=onnxruntime", *arguments]
    serve_run(address, *arguments, "--runtime-env-json", runtime)


@pytest.mark.slow
@pytest.mark.parametrize(("num_gpus", "device"), [(0, "cpu"), (0.5, "cuda:0")])
def test_a_replica_takes_a_gpu_only_if_ray_gave_it_one(cluster, cartpole, num_gpus, device):
    address, http = cluster
    run_with_a_stand_in_gpu(address, cartpole, f"num_gpus={num_gpus}")
    assert http.get(f"/models/{cartpole.path.name}").json()["device"] == device


@pytest.mark.slow
def test_a_replica_with_a_failed_engine_is_replaced(cluster, cartpole):
    address, http = cluster
    run_with_a_stand_in_gpu(address, cartpole, "num_gpus=0.5")
    assert http.post("/act", json={"obs": FATAL}).json()["code"] == "no-device"
    assert http.get("/healthz").status_code == 503
    eventually(lambda: http.post("/act", json={"obs": [0, 0, 0.1, 0]}).is_success, 180)


@pytest.mark.slow
def test_a_replica_that_needs_a_gpu_says_how_to_get_one(cluster, cartpole):
    from ray import serve

    with pytest.raises(RuntimeError):
        serve.run(rlexport.ray_serve_app({"path": cartpole.path, "device": "cuda"}))
    assert "add num_gpus=1" in serve.status().applications["default"].deployments["rlexport"].message
