"""Convert the trained CartPole checkpoint, serve it, and play an episode over HTTP. `make demo` runs this."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import httpx

CHECKPOINT = Path(__file__).absolute().with_name("cartpole-checkpoint")


def rlexport(*words):
    """Show the command as you would type it."""
    print(f"\n$ rlexport {shlex.join(map(str, words))}", flush=True)
    return [sys.executable, "-m", "rlexport", *words]


def address_of(server):
    for line in server.stdout:
        print(line, end="")
        if found := re.search(r"Serving on (http://[\d.]+:\d+)", line):
            return found[1]
    sys.exit("The server did not start.")


def play(http):
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    total, done = 0.0, False
    while not done:
        reply = http.post("/act", json={"observation": observation.tolist()}).raise_for_status()
        if total == 0:
            body = reply.request.content.decode()
            print(f"\n$ curl {reply.url} -H 'Content-Type: application/json' -d '{body}'\n{reply.text}")
        observation, reward, terminated, truncated, _ = env.step(reply.json()["action"])
        total, done = total + reward, terminated or truncated
    return total


def main():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(rlexport("convert", CHECKPOINT, "-o", "cartpole"), cwd=folder, check=True)
        command = rlexport("serve", "cartpole", "--port", "0")  # 0 takes a free port.
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, cwd=folder, **output) as server:
            try:
                with httpx.Client(base_url=address_of(server), trust_env=False) as http:
                    total = play(http)
            finally:
                server.terminate()
    print(f"\nPlayed one episode of CartPole-v1 over HTTP. Return: {total:g} of a possible 500.")


if __name__ == "__main__":
    main()
