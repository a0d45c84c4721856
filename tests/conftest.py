import functools
import gc
import os

import pytest

import rlexport
from rlexport.errors import import_extra
from rlexport.runtime.engines.gpus import find_gpu
from tests.cases import CARTPOLE, Case

os.environ.update(
    OMP_WAIT_POLICY="PASSIVE",  # Torch's idle threads would spin on the cores that other tests need.
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or Ray looks for a route to the internet.
    RAY_raylet_start_wait_time_s="120",  # A busy machine needs more than the usual 30.
)
gc.set_threshold(20_000)  # With the frameworks imported, each full collection takes long.


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the tests that it runs, since a GPU machine may lack what the others need."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        sources = collection_path, collection_path.with_name("conftest.py")
        return not any("mark.gpu" in path.read_text("utf-8") for path in sources if path.exists()) or None
    return None


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives the Artifact of a case, by name. It is shared: copy it before you change it."""

    @functools.cache
    def converted(name):
        return Case(name).convert(tmp_path_factory.mktemp("artifact") / name)

    return converted


@pytest.fixture(scope="session")
def cartpole(converted):
    return converted(CARTPOLE)


@pytest.fixture(scope="session")
def gpu():
    """The first GPU's name, where torch can use it."""
    try:
        found = find_gpu("cuda")
        import_extra("torch", "torch", "This test")
        from rlexport.runtime.engines.on_torch.cuda import claim

        claim(found, None)
    except rlexport.Error as error:
        pytest.skip(error.message)
    return found.device
