"""A child's entry point: `python launch.py MODULE FOLDER`. Python 3.7, and rlexport need not be installed.

This folder becomes a package under a private name, so the scripts import each other relatively and
none of them hides a module of the user's.
"""

import os
import sys


def main() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    import importlib
    import traceback
    import types
    from pathlib import Path

    module, folder = sys.argv[1], Path(sys.argv[2])
    del sys.argv[1:]  # Training scripts often parse their arguments on import.
    package = sys.modules["_rlexport"] = types.ModuleType("_rlexport")
    package.__path__ = [here]
    exchange = importlib.import_module("_rlexport.exchange")
    try:
        result = importlib.import_module("_rlexport." + module).main(exchange.read(folder / "request"))
        exchange.write(folder / "result", {"result": result})
    except exchange.Refusal as refusal:
        exchange.write(folder / "result", {"code": refusal.code, "message": str(refusal)})
    except BaseException as error:
        lines = traceback.format_exception(type(error), error, error.__traceback__)
        own = ('File "' + here, 'File "<frozen importlib')
        text = "".join(line for line in lines if not line.lstrip().startswith(own))
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        exchange.write(folder / "result", {"traceback": text, "missing": missing})


if __name__ == "__main__":
    main()
