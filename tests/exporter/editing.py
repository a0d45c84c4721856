"""Variants of a real Policy checkpoint, for what no small fixture shows."""

import json
import pickle

from rlexport.exporter.frontends.rllib.checkpoint.files import load_pickle
from rlexport.exporter.safe_load.stubs import Stub
from tests.cases import Case

SOURCE = Case("2.9.3-ppo-torch-actor-handle")


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return None if isinstance(value, Stub) else bytes(value) if isinstance(value, memoryview) else value


def policy_state(case=SOURCE, policy_id="default_policy"):
    return plain(load_pickle((case.checkpoint / "policies" / policy_id / "policy_state.pkl").read_bytes()))


def write_policy(folder, state, ray_version="2.9.3"):
    folder.mkdir(parents=True)
    (folder / "policy_state.pkl").write_bytes(pickle.dumps(state))
    marker = {"type": "Policy", "checkpoint_version": "1.1", "ray_version": ray_version}
    (folder / "rllib_checkpoint.json").write_text(json.dumps(marker))
    return folder


def edited(folder, change=None, ray_version="2.9.3", **config):
    """A Policy checkpoint with these config values, after `change` has had its state."""
    state = policy_state()
    state["policy_spec"]["config"]["model"].update(config.pop("model", {}))
    state["policy_spec"]["config"].update(config)
    if change:
        change(state)
    return write_policy(folder / "checkpoint", state, ray_version)
