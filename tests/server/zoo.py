"""The models of the `zoo` server, and helpers that the server's tests share."""

import json

from prometheus_client.parser import text_string_to_metric_families

from rlexport.formats.codecs import encode_json
from tests.cases import CARTPOLE, Case

LSTM = "2.61.0-ppo-torch-lstm-prev-action-reward"
ZOO = {
    "cartpole": CARTPOLE,
    "lstm": LSTM,
    "dict": "2.61.0-ppo-torch-dict-obs",
    "nested": "2.9.3-ppo-torch-nested-actions",
    "agents": "2.61.0-ppo-torch-multi-agent",
    "dqn": "2.40.0-dqn-torch-distributional",
    "atari": "2.61.0-ppo-torch-old-stack-atari",
    "assumed": "1.4.1-ppo-torch-bare",
}
POLE = [0.01, 0.02, -0.03, 0.04]


def plain(value):
    return json.loads(encode_json(value))


def lstm_steps():
    return plain(Case(LSTM).episodes()[0])


def assert_error(response, status, code, *words):
    assert (response.status_code, response.json()["code"]) == (status, code), response.text
    assert response.json().keys() == {"error", "code"}
    for word in words:
        assert word in response.json()["error"]


def metric(text, name, **labels):
    """The sum of the samples that have these labels."""
    return sum(
        item.value
        for family in text_string_to_metric_families(text)
        for item in family.samples
        if item.name == f"rlexport_{name}" and labels.items() <= item.labels.items()
    )
