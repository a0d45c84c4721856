"""One suite for every implementation of Policy: each engine, and `connect` over each protocol."""

import functools
from contextlib import ExitStack

import pytest

import rlexport
from tests.contract.kinds import KINDS
from tests.servers import serving

ENGINES = [
    "onnxruntime",
    pytest.param("c", marks=pytest.mark.slow),
    pytest.param("torch", marks=pytest.mark.slow),
    pytest.param("cuda", marks=[pytest.mark.slow, pytest.mark.gpu]),
    pytest.param("tensorflow", marks=pytest.mark.slow),
]


@pytest.fixture(scope="session")
def server(converted):
    with serving(*(converted(name).path for name in KINDS)) as running:
        yield running


@pytest.fixture(scope="session", params=[*ENGINES, "http", "websocket"])
def opened(request, converted):
    """Gives a case's policy, as one implementation has it."""
    local = {"engine": request.param}
    if request.param == "cuda":
        local = {"engine": "torch", "device": request.getfixturevalue("gpu")}
    with ExitStack() as stack:

        @functools.cache
        def opened(name, policy=None, multi_agent=False):
            if request.param not in ("http", "websocket"):
                return rlexport.load(converted(name), policy=policy, multi_agent=multi_agent, **local)
            server = request.getfixturevalue("server")
            url = server.url if request.param == "http" else server.ws_url
            return stack.enter_context(
                rlexport.connect(url, model=name, policy=policy, multi_agent=multi_agent)
            )

        yield opened


@pytest.fixture(scope="session")
def reference(converted):
    """Gives a case's policy on ONNX Runtime, for what implementations must have in common."""
    return functools.cache(lambda name: rlexport.load(converted(name)))
