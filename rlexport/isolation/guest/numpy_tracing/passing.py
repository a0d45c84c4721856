"""Reading from a wrapper's source that it leaves actions and observations alone.

A wrapper that logs, or shapes the reward from the simulator, can't be traced, and need not be.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from typing import Any

from ..envs.wrapping import is_gyms
from .graph import is_framework, is_library

WATCHERS = {
    "AutoResetWrapper", "Autoreset", "HumanRendering", "Monitor", "OrderEnforcing", "PassiveEnvChecker",
    "RecordEpisodeStatistics", "RecordVideo", "RenderCollection", "TimeLimit", "Wrapper",
}  # fmt: skip
OBSERVATION, REWARD = 0, 1  # Positions in the result of `step`.
_COPYING = {
    "abs",
    "bool",
    "copy",
    "deepcopy",
    "float",
    "int",
    "item",
    "len",
    "mean",
    "norm",
    "sqrt",
    "sum",
    "tolist",
}
_WRITING = {
    "at", "clear", "copyto", "fill", "fill_diagonal", "itemset", "partition", "place", "pop", "popitem", "put",
    "put_along_axis", "putmask", "resize", "reverse", "setdefault", "setitem", "shuffle", "sort", "update",
}  # fmt: skip
_KEEPING = {"add", "append", "appendleft", "extend"}


def passes_on(wrapper: Any, position: int) -> bool:
    """Return whether a wrapper hands on the action, and one result of `step`, as they are."""
    if {"step", "reset"} & vars(wrapper).keys():
        return False
    harmless = {"Env", *WATCHERS, *(["RewardWrapper"] if position == OBSERVATION else [])}
    for kind in type(wrapper).__mro__:
        names = vars(kind).keys() & ({"step", "reset"} if position == OBSERVATION else {"step"})
        for name in () if is_gyms(kind) and kind.__name__ in harmless else names:
            tree = source_of(vars(kind)[name])
            handed = _handed_on(tree, name, position) if tree and not tree.decorator_list else None
            if handed is None or (
                position == OBSERVATION and _Writes(wrapper).may_write(vars(kind)[name], handed)
            ):
                return False
    return True


def source_of(function: Any) -> Any:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


def _handed_on(function: Any, name: str, position: int) -> set[str] | None:
    """Return the variables that a `step` or `reset` hands on, if it calls the inner one once and returns its result."""
    nodes: list[Any] = list(ast.walk(function))
    calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == name]
    loops = [inner for node in nodes if isinstance(node, (ast.For, ast.While)) for inner in ast.walk(node)]
    if (
        len(calls) != 1
        or calls[0] in loops
        or _path(calls[0].func) not in (f"self.env.{name}", f"super().{name}")
    ):
        return None
    written = [node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]
    handed = {item.arg for item in function.args.args[1:2]} if name == "step" else set()
    if name == "step" and (list(map(_path, calls[0].args)) != list(handed) or handed & set(written)):
        return None
    targets = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and node.value is calls[0]]
    for value in [
        node.value for node in nodes if isinstance(node, ast.Return) and node.value is not calls[0]
    ]:
        target = targets[0] if targets else None
        if isinstance(value, ast.Tuple) and isinstance(target, ast.Tuple):
            value, target = value.elts[position], target.elts[position]
        if not (isinstance(value, ast.Name) and _path(target) == value.id and written.count(value.id) == 1):
            return None
        handed.add(value.id)
    return handed


def _path(node: Any) -> str:
    """Return a variable with its attributes, as `self.last`. An element of it is `self.last.[]`."""
    if isinstance(node, (ast.Attribute, ast.Subscript)):
        return f"{_path(node.value)}.{getattr(node, 'attr', '[]')}"
    return f"{_path(node.func)}()" if isinstance(node, ast.Call) else str(getattr(node, "id", "?"))


class _Writes:
    """Follows some variables through assignments and calls, to see whether their contents may be changed."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._visited: set[Any] = set()

    def may_write(self, function: Any, given: set[str]) -> bool:
        if (function, frozenset(given)) in self._visited:
            return False
        self._visited.add((function, frozenset(given)))
        tree, shared = source_of(function), set(given)
        if tree is None:
            return True
        nodes: list[Any] = list(ast.walk(tree))
        count = 0
        while count < len(shared):
            count = len(shared)
            for node in nodes:
                shared.update(_aliases(node, shared))
        return any(self._writes(node, function, shared) for node in nodes)

    def _writes(self, node: Any, function: Any, shared: set[str]) -> bool:
        if isinstance(node, ast.AugAssign):
            return _is_part(node.target, shared)
        if isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
            return _is_part(node.value, shared)
        return isinstance(node, ast.Call) and self._call_writes(node, function, shared)

    def _call_writes(self, node: Any, function: Any, shared: set[str]) -> bool:
        path = _path(node.func)
        name, callee = path.rpartition(".")[2], self._find(path, function)
        if path in ("self.env.step", "super().step", "self.env.reset", "super().reset"):
            return False
        given = [*node.args, *(item.value for item in node.keywords)]
        is_given = any(_may_share(item, shared) for item in given)
        file = getattr(getattr(callee, "__code__", None), "co_filename", None)
        if file and not (is_library(file) or is_framework(file)):
            names = set(inspect.signature(callee).parameters) if is_given else set()
            names |= {item for item in shared if item.startswith("self.")}
            return bool(names) and self.may_write(inspect.unwrap(callee), names)
        if isinstance(node.func, ast.Attribute) and _is_part(node.func.value, shared):
            return name in _WRITING or any(item.arg == "out" for item in node.keywords)
        if not is_given:
            return False
        outputs = [item.value for item in node.keywords if item.arg == "out"]
        outputs += node.args[getattr(callee, "nin", 3 if name == "clip" else len(node.args)) :]
        if (name in _WRITING and node.args) or any(item.arg == "copy" for item in node.keywords):
            outputs += [] if isinstance(getattr(callee, "__self__", None), dict) else node.args[:1]
        is_known = (
            file or inspect.isbuiltin(callee) or _home(callee) in ("builtins", "numpy") or name in _KEEPING
        )
        return not is_known or any(_is_part(item, shared) for item in outputs)

    def _find(self, path: str, function: Any) -> Any:
        first, *rest = path.split(".")
        found = (
            self._wrapper if first == "self" else function.__globals__.get(first, vars(builtins).get(first))
        )
        for name in rest:
            found = getattr(found, name, None)
        return found


def _home(callee: Any) -> str:
    module = getattr(callee, "__module__", None) or type(callee).__module__
    return "" if callee is None else str(module).partition(".")[0]


def _is_part(node: Any, shared: set[str]) -> bool:
    """Return whether an expression may be one of the variables, or a view of one."""
    if isinstance(node, (ast.Attribute, ast.Subscript)) and _is_part(node.value, shared):
        return True
    return _may_share(node, shared) if isinstance(node, (ast.Call, ast.Tuple)) else _path(node) in shared


def _may_share(node: Any, shared: set[str]) -> bool:
    """Return whether an expression may hold one of the variables, or a view of one."""
    if isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.JoinedStr)):
        return False
    if isinstance(node, ast.Call) and _path(node.func).rpartition(".")[2] in _COPYING:
        return False
    if isinstance(node, ast.Call) and _path(node.func).endswith(".step"):
        return False
    return _path(node) in shared or any(_may_share(child, shared) for child in ast.iter_child_nodes(node))


def _aliases(node: Any, shared: set[str]) -> list[str]:
    """Return the variables to which a statement may give a view of one of the shared ones."""
    if isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _KEEPING:
        is_kept = any(_may_share(item, shared) for item in node.args)
        return [f"{_path(node.func).rpartition('.')[0]}.[]"] if is_kept else []
    value = getattr(node, "iter", None) or getattr(node, "value", None)
    targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
    if isinstance(node, ast.AugAssign) or not (targets[0] and value and _may_share(value, shared)):
        return []
    parts = [part for target in targets for part in ast.walk(target)]
    return [_path(part) for part in parts if isinstance(getattr(part, "ctx", None), ast.Store)]
