"""What a class takes from outside its files and the checkpoint: the command line, variables and absent files."""

from __future__ import annotations

import ast
import os
import re
from typing import Iterator

from .index import Index, Symbol
from .statements import dotted, read_names, text_of

_OF_THE_MACHINE = re.compile(r"CUDA|GPU|DEVICE|RANK|THREADS|LOG|DEBUG|VERBOSE")


def outside_inputs(index: Index, symbols: list[Symbol]) -> list[str]:
    """Return the inputs that these definitions depend on, and that training may have had other values for."""
    found: list[str] = []
    reached = list(symbols)
    for path, name in reached:
        assert path
        file, name = index.file(path), name.partition(".")[0]
        for node in filter(None, [file.definitions.get(name), *file.values.get(name, [])]):
            found += _inputs(node)
            read = read_names(node)
            names = [text for text in map(dotted, ast.walk(node)) if text and text.partition(".")[0] in read]
            own = [Symbol(path, item) for item in sorted(read) if item in file.values]
            for other in own + [item for text in names for item in index.resolve(path, text)]:
                if other.file and other not in reached:
                    reached.append(other)
    return list(dict.fromkeys(found))


def _inputs(node: ast.AST) -> Iterator[str]:
    for call in ast.walk(node):
        if not isinstance(call, ast.Call):
            continue
        function = call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)
        if function in ("parse_args", "parse_known_args") and not (call.args or call.keywords):
            yield "the command line"
        elif function == "getenv" or (dotted(call.func) or "").endswith("environ.get"):
            variable = text_of(call.args[0]) if call.args else None
            if variable and variable not in os.environ and not _OF_THE_MACHINE.search(variable):
                yield f"the environment variable {variable!r}"
        elif function in ("exists", "isfile") and call.args:
            file = text_of(call.args[0])
            if file and not os.path.isabs(file) and not os.path.exists(file):
                yield f"the file {file!r}, which is not in the working folder"
