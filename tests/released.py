"""What a release promised: its interface, and samples of what users stored with it.

`python -m tests.released FOLDER`, run from a release's checkout, records them. test_released.py holds today's
code to every folder in fixtures/released. Never write one of those again.
"""

import inspect
import json
import pickle
import shutil
import sys
import tempfile
import typing
from pathlib import Path

import typer.main

import rlexport
from rlexport.cli import make_app
from rlexport.errors import Code
from tests.cases import CARTPOLE, CASES, Case, all_cases, run_cli
from tests.servers import serving

ARTIFACTS = CASES.parent / "artifacts" / "v1"
LSTM, FILTERED = "2.61.0-ppo-torch-lstm-prev-action-reward", "2.61.0-ppo-torch-mean-std-filter"
GRID = Case("2.61.0-ppo-torch-grid-search")
STEPS_BEFORE = 3  # A stored episode has taken this many of the LSTM's recorded steps.
EXPLORING = {"explore": True, "seed": 7}
PORT = "54321"  # In a pickled remote policy, in place of the server's.


def signatures():
    """Each public function's, method's and property's parameters, as [name, kind, default]."""

    def parameters(function):
        if not callable(function):
            return None
        every = inspect.signature(function).parameters.values()
        return [
            [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
            for one in every
        ]

    found = {}
    for name in rlexport.__all__:
        found[name] = parameters(public := getattr(rlexport, name))
        members = (
            [*dir(public), *getattr(public, "__dataclass_fields__", ())] if inspect.isclass(public) else []
        )
        for member in members:
            if not member.startswith("_") and not hasattr(Exception, member):
                found[f"{name}.{member}"] = parameters(getattr(public, member, None))
    return found


def flags():
    """What each command's flags and arguments take."""
    return {
        f"{name} {flag}": {
            "default": item.default,
            "variable": item.envvar,
            "required": item.required,
            "repeats": item.multiple,
            "switch": getattr(item, "is_flag", False),
        }
        for name, command in typer.main.get_command(make_app()).commands.items()
        for item in command.params
        for flag in item.opts
    }


def form(value):
    """A JSON value's keys and types, without what differs between machines or runs."""
    if isinstance(value, dict):
        return {key: form(item) for key, item in value.items()}
    if isinstance(value, list):
        return [form(item) for item in value[:1]]
    return "number" if type(value) in (int, float) else type(value).__name__


def json_outputs():
    commands = {
        "inspect artifact": ["inspect", ARTIFACTS / LSTM],
        "inspect checkpoint": ["inspect", Case(CARTPOLE).checkpoint],
        "inspect experiment": ["inspect", GRID.folder / "run"],
        "bench": ["bench", ARTIFACTS / LSTM, "--engine", "onnxruntime", "--device", "cpu", "--seconds", 0.01],
        "eval": ["eval", "pole", "--env", "CartPole-v1", "--episodes", 2, "--max-steps", 5],
    }
    with tempfile.TemporaryDirectory() as folder:
        Case(CARTPOLE).convert(Path(folder, "pole"))
        outputs = {
            name: json.loads(run_cli(*words, "--json", cwd=folder).stdout) for name, words in commands.items()
        }
    return form(outputs)


def requests():
    """(method, path, body) for a server of the LSTM and the filtered policy."""
    obs = Case(FILTERED).episodes()[0][0]["obs"].tolist()
    step = {"model": LSTM, "observation": Case(LSTM).episodes()[0][0]["obs"].tolist()}
    tensor = {"name": "observation", "datatype": "FP32", "shape": [1, len(obs)], "data": obs}
    every = {"include": ["dist_inputs", "value", "logp"], **EXPLORING}
    bodies = [
        {"model": FILTERED, "observation": obs},
        {"model": FILTERED, "obs": obs, **every},
        {"model": FILTERED, "observations": [obs, obs], **every},
        {**step, "state": None},
        {"model": LSTM, "observations": [step["observation"]], "states": [None], "rewards": [0]},
        step,
        {**step, "state": "AAAA"},
        {"observation": obs},
        {"model": "nobody", "observation": obs},
        {"model": FILTERED, "observation": [1]},
    ]
    paths = [
        "/healthz",
        "/readyz",
        "/models",
        f"/models/{LSTM}",
        "/act",
        "/nothing",
        "/v2",
        "/v2/health/live",
    ]
    paths += ["/v2/health/ready", f"/v2/models/{LSTM}", f"/v2/models/{LSTM}/ready"]
    return [
        *(("GET", path, None) for path in paths),
        *(("POST", "/act", body) for body in bodies),
        ("POST", f"/v2/models/{FILTERED}/infer", {"inputs": [tensor]}),
    ]


def reply(server, method, path, body):
    """The status and the JSON. An error's text and a state's last bits are no promise."""
    response = server.http.request(method, path, json=body)
    content = {
        key: form(value)
        if key in ("error", "state", "states") or (path, key) == ("/v2", "version")
        else value
        for key, value in response.json().items()
    }
    return {"status": response.status_code, "content": content}


def serving_samples():
    return serving(ARTIFACTS / LSTM, ARTIFACTS / FILTERED, "--device", "cpu")


def started_episode(policy, **options):
    episode = policy.episode(**options)
    for step in Case(LSTM).episodes()[0][:STEPS_BEFORE]:
        episode.act(step["obs"], step["reward"])
    return episode


def remaining_actions(episode):
    return [episode.act(step["obs"], step["reward"]) for step in Case(LSTM).episodes()[0][STEPS_BEFORE:]]


def copy_trial(run, count):
    """Make `run` an experiment with the first checkpoints of a real trial."""
    for checkpoint in sorted(GRID.folder.glob("run/*_00000_*/checkpoint_*"))[:count]:
        shutil.copytree(checkpoint, run / "trial" / checkpoint.name, copy_function=shutil.copyfile)
    return run


def graph_hashes(artifact):
    files = artifact.spec["files"]
    return {
        name: files[name]["sha256"][:16] for name in files if name.endswith((".onnx", "weights.safetensors"))
    }


def record(folder):
    def write(name, value):
        (folder / name).write_text(json.dumps(value, indent=1) + "\n")

    folder.mkdir(parents=True)
    policy = rlexport.load(ARTIFACTS / LSTM)
    exploring = started_episode(policy, **EXPLORING)
    objects = {
        "policy": policy,
        "episode": started_episode(policy),
        "exploring episode": exploring,
        "decision": policy.episode().decide(Case(LSTM).episodes()[0][0]["obs"]),
        "error": rlexport.Error("gone", "A message."),
    }
    with serving_samples() as server, tempfile.TemporaryDirectory() as scratch:
        write("replies.json", [[*request, reply(server, *request)] for request in requests()])
        routes = server.http.get("/openapi.json").json()["paths"]
        remote = pickle.dumps(rlexport.connect(server.url, model=LSTM))
        (folder / "remote.pickle").write_bytes(remote.replace(str(server.port).encode(), PORT.encode()))
        cases = [case for case in all_cases() if case.converts_plainly]
        artifacts = {case.name: case.convert(Path(scratch, case.name)) for case in cases}
        write("graphs.json", {name: graph_hashes(artifact) for name, artifact in artifacts.items()})
        objects["evaluation"] = rlexport.evaluate(artifacts[CARTPOLE], "CartPole-v1", episodes=2, max_steps=5)
        with rlexport.watch(copy_trial(Path(scratch, "run"), 2), folder / "models", promote="all"):
            pass
    (folder / "models" / "run" / "pin").write_text("1\n")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    states = {"greedy": objects["episode"].state, "exploring": exploring.state}
    write("states.json", {**states, "explored actions": remaining_actions(exploring)})
    interface = {
        "signatures": signatures(),
        "flags": flags(),
        "routes": [f"{method} {path}" for path, methods in routes.items() for method in methods],
        "error codes": typing.get_args(Code),
        "json outputs": json_outputs(),
    }
    write("interface.json", interface)


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
