"""Torch's formats, against what torch writes."""

import pickle

import numpy as np
import pytest

from rlexport.errors import Error
from rlexport.exporter.frontends.rllib.checkpoint.files import load, load_pickle

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def tensors(torch):
    matrix = torch.arange(12.0).reshape(3, 4)
    return {
        "whole": matrix,
        "transposed": matrix.T,
        "sliced": matrix[1:, ::2],
        "parameter": torch.nn.Parameter(matrix * 2),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(0, 3),
        "flags": matrix > 5,
        "half": matrix.half(),
        "bfloat16": matrix.bfloat16(),
    }


def assert_same(read, tensors):
    assert list(read) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(read[name].astype(float), tensor.detach().double().numpy(), strict=True)


@pytest.mark.parametrize("zipped", [True, False])
def test_files_of_torch_save(torch, tensors, tmp_path, zipped):
    file = tmp_path / "module_state.pt"
    torch.save(tensors, file, _use_new_zipfile_serialization=zipped)
    assert_same(load(file), tensors)
    file.write_bytes(file.read_bytes()[:-30])
    with pytest.raises(Error, match="truncated"):
        load(file)


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_tensors_in_a_plain_pickle(torch, tensors, monkeypatch, device):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: device)
    data = pickle.dumps(tensors)
    assert device.encode() in data
    assert_same(load_pickle(data), tensors)


def test_a_tensor_cannot_reach_past_its_storage(torch):
    data = pickle.dumps(torch.zeros(77), 3)
    with pytest.raises(ValueError, match="past the end"):
        load_pickle(data.replace(b"K\x00KM\x85", b"K\x01KM\x85"))
