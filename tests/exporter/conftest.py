import json
import shutil

import pytest

from tests.cases import CASES


@pytest.fixture
def copy_case(tmp_path):
    """Copy a real run to where a test may change it, and return the path of its checkpoint."""

    def copy_case(name):
        shutil.copytree(CASES / name / "run", tmp_path / name / "run", copy_function=shutil.copyfile)
        for folder in [tmp_path / name / "run", *(tmp_path / name).rglob("*/")]:
            folder.chmod(0o755)
        return tmp_path / name / json.loads((CASES / name / "case.json").read_text())["checkpoint"]

    return copy_case
