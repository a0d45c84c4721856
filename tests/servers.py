"""A real `rlexport serve` process on a free loopback port."""

import os
import pickle
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np

import rlexport
from rlexport.formats.artifact import staged

FATAL = [7777, 0, 0, 0]  # The observation that ruins a stand-in's engine.


@dataclass
class Server:
    url: str
    http: httpx.Client
    process: subprocess.Popen
    log_file: Path

    @property
    def ws_url(self):
        return self.url.replace("http", "ws", 1) + "/ws"

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def log(self):
        return self.log_file.read_text(errors="replace")

    def act(self, **body):
        """The reply to a request that must succeed."""
        response = self.http.post("/act", json=body)
        assert response.status_code == 200, response.text
        return response.json()


def http_client(url):
    return httpx.Client(base_url=url, timeout=60, trust_env=False, verify=False)


@contextmanager
def serving(*arguments, env=None):
    command = [sys.executable, "-m", "rlexport", "serve", "--port", "0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as folder:
        log_file = Path(folder, "log")
        with open(log_file, "wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **(env or {})})

        def address():
            assert process.poll() is None, log_file.read_text()
            return re.search(r"Serving on (http://[\d.]+:\d+)", log_file.read_text(errors="replace"))

        try:
            url = eventually(address, timeout=120)[1]
            with http_client(url) as http:
                http.get("/healthz").raise_for_status()
                yield Server(url, http, process, log_file)
        finally:
            process.send_signal(signal.SIGTERM if os.name == "nt" else signal.SIGINT)
            try:
                process.wait(40)
            finally:
                process.kill()


def with_stand_ins(gpus):
    """The variables under which a server has this many stand-in GPUs, and engines that `FATAL` ruins."""
    paths = [str(Path(__file__).with_name("stand_ins")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths), "STAND_IN_GPUS": str(gpus)}


def free_port():
    """For a server that can't take port 0. It lies above Ray's, and below those that the system gives to clients."""
    while True:
        port = int(np.random.default_rng().integers(20_000, 32_768))
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


def eventually(condition, timeout=30):
    """The first true result of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return result


def retrained(case, seed, output):
    """An artifact like the case's, with other weights: what the next checkpoint of its run would give."""
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = shutil.copytree(case.checkpoint, Path(scratch, "checkpoint"))
        path = checkpoint / "learner_group/learner/rl_module/default_policy/module_state.pkl"
        weights = pickle.loads(path.read_bytes())
        bias = weights["pi.net.mlp.0.bias"]
        weights["pi.net.mlp.0.bias"] = bias + np.random.default_rng(seed).random(bias.shape, np.float32)
        path.write_bytes(pickle.dumps(weights))
        return rlexport.convert(checkpoint, output)


def publish(artifact, target):
    """Put a copy in place as `rlexport convert --overwrite` does."""
    with staged(target, overwrite=True) as stage:
        shutil.copytree(artifact, stage, dirs_exist_ok=True)
