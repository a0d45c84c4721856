"""The guest code runs where rlexport is not installed."""

import re
from pathlib import Path

from rlexport.isolation import guest


def test_it_imports_itself_only_relatively():
    files = list(Path(guest.__file__).parent.rglob("*.py"))
    assert len(files) > 20
    assert [
        file.name for file in files if re.search(r"(?m)^ *(from|import) rlexport", file.read_text())
    ] == []
