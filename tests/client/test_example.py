"""examples/client.py, on Python 3.7 where there is one, and with no installed package in sight."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract.kinds import LSTM, steps
from tests.servers import serving

EXAMPLES = Path(__file__).parents[2] / "examples"
PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
PYTHON = next(PYENV.glob("versions/3.7.*/bin/python"), None) or shutil.which("python3.7") or sys.executable


@pytest.fixture(scope="module")
def server(converted):
    with serving(converted(LSTM).path, "--api-key", "sesame") as running:
        yield running


def run(*arguments, key="sesame"):
    environment = {**os.environ, "RLEXPORT_API_KEY": key}
    command = [PYTHON, "-B", "-E", "-S", *arguments]
    return subprocess.run(command, cwd=EXAMPLES, env=environment, capture_output=True, text=True, timeout=60)


def test_it_plays_an_episode_through_a_refusal_and_a_dropped_connection(server):
    code = """
import array, json, socket, sys
from client import Client, Error
policy = Client(sys.argv[1], api_key="sesame")
episode = policy.episode()
for obs, reward in json.loads(sys.argv[2]):
    print(episode.act(array.array("f", obs), reward))
    try:
        episode.act([1], 0)
        sys.exit("A bad observation was accepted.")
    except Error as error:
        assert error.code == "bad-observation"
    policy._connection.sock.shutdown(socket.SHUT_RDWR)
"""
    result = run(
        "-c", code, server.url, json.dumps([(step["obs"].tolist(), step["reward"]) for step in steps(LSTM)])
    )
    assert (result.stderr, result.stdout.split()) == ("", [str(step["action"]) for step in steps(LSTM)])


def test_it_runs_as_a_script(server):
    step = steps(LSTM)[0]
    arguments = ["client.py", server.url, json.dumps(step["obs"].tolist())]
    assert run(*arguments).stdout == f"{step['action']}\n"
    refused = run(*arguments, key="wrong")
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: The API key")
