"""Real checkpoints with RLlib's own answers, and the means to compare with them."""

import gzip
import json
import subprocess
import sys
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import rlexport

CASES = Path(__file__).parent / "fixtures" / "cases"
CARTPOLE = "2.61.0-ppo-torch-cartpole"
WITHOUT_FRAMEWORKS = """
import runpy, sys
sys.modules.update(torch=None, tensorflow=None)
runpy.run_module("rlexport", run_name="__main__")
"""


@dataclass
class Case:
    name: str

    @property
    def folder(self):
        return CASES / self.name

    @cached_property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text())

    @property
    def checkpoint(self):
        return (self.folder / self.facts["checkpoint"]).resolve()

    @property
    def is_traced(self):
        return "code" in self.facts or self.facts["algorithm"] == "keras"

    @property
    def converts_plainly(self):
        return not self.is_traced and "refusal" not in self.facts

    def episodes(self, policy_id="default_policy"):
        """RLlib's steps, with each observation typed as an environment gives it."""
        recorded = json.loads(gzip.decompress((self.folder / "expected.json.gz").read_bytes()))[policy_id]
        space = self.facts["spaces"][policy_id]["observation"]
        return [[{**step, "obs": typed(space, step["obs"])} for step in steps] for steps in recorded]

    @property
    def hints(self):
        """What a user would have to supply."""
        hints = {"settings": self.facts.get("settings")}
        if not self.facts.get("spaces_in_checkpoint", True):
            hints["spaces"] = self.facts["spaces"]
        if "code" in self.facts:
            hints["code"] = self.folder / self.facts["code"]
        return hints

    def convert(self, output, **options):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rlexport assumes|The settings")
            return rlexport.convert(self.checkpoint, output, **{**self.hints, **options})

    def assert_matches(self, policy, policy_id="default_policy"):
        for steps in self.episodes(policy_id):
            episode = policy.episode()
            for step in steps:
                decision = episode.decide(step["obs"], reward=step["reward"])
                assert_same(decision.action, step["action"])
                for field in {"dist_inputs", "value"} & step.keys():
                    assert_same(getattr(decision, field), step[field])


def all_cases():
    return [Case(path.parent.name) for path in sorted(CASES.glob("*/case.json"))]


def typed(space, value):
    if space["type"] == "Dict":
        return {key: typed(item, value[key]) for key, item in space["spaces"].items()}
    if space["type"] == "Tuple":
        return tuple(typed(*pair) for pair in zip(space["spaces"], value, strict=True))
    return int(value) if space["type"] == "Discrete" else np.asarray(value, space.get("dtype", "int64"))


def assert_same(found, expected):
    """The same nesting and shapes, and numbers within 1e-4."""
    if isinstance(found, dict):
        assert found.keys() == expected.keys()
        found, expected = tuple(found.values()), [expected[key] for key in found]
    if isinstance(found, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert np.shape(found) == np.shape(expected)
        np.testing.assert_allclose(
            np.asarray(found, float), np.asarray(expected, float), rtol=1e-4, atol=1e-4
        )


def run_cli(*arguments, **options):
    """Run the real command in a new process.

    `verify --against` runs as on the base install, beside a training environment: probing on the frameworks'
    engines too would double its time.
    """
    start = ["-c", WITHOUT_FRAMEWORKS] if "--against" in arguments else ["-m", "rlexport"]
    command = [sys.executable, *start, *map(str, arguments)]
    return subprocess.run(command, **{"capture_output": True, "text": True, "timeout": 300, **options})
