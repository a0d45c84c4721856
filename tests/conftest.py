import functools
import os

import pytest

from tests.cases import CARTPOLE, Case

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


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
