"""A worker's entry point: `python launch.py [SYS_PATH...]`. rlexport need not be installed for that Python.

This folder becomes a package under a private name, so that none of its modules hides one of the user's.
"""

import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = sys.argv[1:] or [entry for entry in sys.path if os.path.realpath(entry) != here]
    del sys.argv[1:]  # Training scripts often parse their arguments on import.
    import importlib
    import types

    package = sys.modules["_rlexport"] = types.ModuleType("_rlexport")
    package.__path__ = [here]
    importlib.import_module("_rlexport.channel").serve()


if __name__ == "__main__":
    main()
