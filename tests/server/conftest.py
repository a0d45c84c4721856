import pytest

from tests.cases import CARTPOLE, Case
from tests.server.zoo import LSTM, ZOO
from tests.servers import publish, retrained, serving


@pytest.fixture(scope="session")
def zoo(converted, tmp_path_factory):
    """A server with one model of each kind."""
    folder = tmp_path_factory.mktemp("zoo")
    for name, case in ZOO.items():
        publish(converted(case), folder / name)
    with serving(folder, "--device", "cpu", "--max-body", 2**20, "--max-batch", 64) as server:
        server.folder = folder
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="session")
def lstms(tmp_path_factory):
    """Four artifacts of one stateful policy, with different weights."""
    return [retrained(Case(LSTM), seed, tmp_path_factory.mktemp("lstm") / "lstm") for seed in range(4)]


@pytest.fixture(scope="session")
def other_cartpole(tmp_path_factory):
    return retrained(Case(CARTPOLE), 0, tmp_path_factory.mktemp("other") / "cartpole")
