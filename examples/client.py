"""A client for `rlexport serve` that needs only Python 3.7's standard library. Copy it beside your simulator.

    policy = Client("http://127.0.0.1:8000")
    episode = policy.episode()
    obs, reward, done = env.reset(), None, False
    while not done:
        obs, reward, done, info = env.step(episode.act(obs, reward))

Actions come as numbers, lists and dicts. As a script: python client.py URL '[0.01, 0.02, -0.03, 0.04]' ...
"""

import http.client
import json
import os
import sys
from urllib.parse import urlsplit


class Error(Exception):
    """The server's refusal. `code` is stable, such as "bad-observation"."""

    def __init__(self, code, message):
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self):
        return self.message


class Client:
    """It keeps one connection open, so make one for each thread or process."""

    def __init__(self, url, model=None, policy=None, api_key=None, timeout=30):
        parts = urlsplit(url)
        kinds = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}
        if parts.scheme not in kinds:
            raise Error("bad-argument", f"Expected a URL such as http://127.0.0.1:8000, not {url!r}.")
        self._connection = kinds[parts.scheme](parts.netloc, timeout=timeout)
        self._path = parts.path.rstrip("/") + "/act"
        self._names = {"model": model, "policy": policy}
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def act(self, obs, explore=False, seed=None):
        """The action of a policy that remembers nothing."""
        return self.ask(observation=obs, explore=explore, seed=seed)["action"]

    def episode(self, explore=False, seed=None):
        """Any policy can act through an episode. One that remembers earlier steps must."""
        return Episode(self, explore, seed)

    def ask(self, **fields):
        """The whole reply to a POST /act with these fields."""
        body = json.dumps({**self._names, **fields}, default=lambda array: array.tolist()).encode()
        try:
            status, data = self._post(body)
        except ConnectionError:  # The server closes idle connections, and asking twice does no harm.
            status, data = self._post(body)
        try:
            reply = json.loads(data)
            if status != 200:
                raise Error(reply["code"], reply["error"])
        except (ValueError, KeyError, TypeError):
            raise Error("io", f"Status {status}, and no reply of rlexport's: {data[:80]!r}") from None
        return reply

    def close(self):
        self._connection.close()

    def _post(self, body):
        try:
            self._connection.request("POST", self._path, body, self._headers)
            response = self._connection.getresponse()
            return response.status, response.read()
        except BaseException:
            self.close()  # A late reply must not be taken for the next request's.
            raise


class Episode:
    def __init__(self, client, explore, seed):
        self._client, self._options = client, {"explore": explore, "seed": seed}
        self.state = None

    def act(self, obs, reward=None):
        """`reward` is what the previous action earned."""
        reply = self._client.ask(observation=obs, reward=reward, state=self.state, **self._options)
        self.state = reply["state"]
        return reply["action"]


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    try:
        episode = Client(sys.argv[1], api_key=os.environ.get("RLEXPORT_API_KEY")).episode()
        for text in sys.argv[2:]:
            print(json.dumps(episode.act(json.loads(text))))
    except (Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
