"""Checkpoints as people really have them. tests/fixtures/untidy/README.md says what each is."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import rlexport
from tests.cases import assert_same

UNTIDY = Path(__file__).parent / "fixtures" / "untidy"


def saved_in_turn(folder, *checkpoints):
    """What RLlib leaves in a folder that each of these was saved to: it replaces files, and deletes none."""
    for checkpoint in checkpoints:
        shutil.copytree(checkpoint, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    return folder


def convert(checkpoint, output, **options):
    """The artifact, and all that was warned of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        artifact = rlexport.convert(checkpoint, output, overwrite=True, **options)
    return artifact, "\n".join(str(item.message) for item in caught)


def refusal(checkpoint, output, **options):
    with pytest.raises(rlexport.Error) as caught:
        convert(checkpoint, output, **options)
    return caught.value


def assert_acts_as_recorded(policy, name, agent=""):
    steps = [
        step for step in json.loads((UNTIDY / name / "expected.json").read_text()) if step["agent"] == agent
    ]
    assert steps
    for step in steps:
        assert_same(policy.act(step["obs"]), step["action"])
