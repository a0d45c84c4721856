"""Finding the class or function that a checkpoint names, among the files that --code names."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Iterable, Iterator

from ..errors import Refusal
from .index import Index, Symbol
from .layout import Layout, Source, home_of
from .loader import Loader, locate, run_of
from .old_names import import_moved
from .outside import outside_inputs
from .partial import Unavailable
from .ray_guard import RayGuard, registered_class

DEFAULTS_WERE_USED = "--set code_defaults=true"


def open_code(sources: list[str], *, needs_tensorflow: bool = True) -> Code:
    """Make what --code names importable, and import the files among it. A folder's are imported on demand."""
    code = Code(sources)
    code.open(needs_tensorflow=needs_tensorflow)
    return code


def descends_from(item: Any, *bases: str) -> bool:
    """Return whether a class has a base of one of these names, so that nothing need be imported to ask."""
    return inspect.isclass(item) and any(base.__name__ in bases for base in item.__mro__)


class Ambiguous(Refusal):
    """Several classes may be the one. A caller that can tell puts its choice into `Code.chosen`, under `key`."""

    def __init__(self, message: str, key: tuple[str, str], classes: list[type], failures: list[Unavailable]):
        super().__init__("needs-code", message)
        self.key, self.classes = key, classes
        self.failures = failures  # Of the candidates that did not import.


class Code:
    """The user's code. Nothing of it runs before `open`. `recorded` are the names of all the classes wanted."""

    def __init__(self, sources: list[str], recorded: Iterable[str] = ()) -> None:
        self._recorded = list(recorded)
        importlib.invalidate_caches()
        sys.path.append(os.getcwd())
        self.sources = [_source(text) for text in sources]
        self.layout = Layout(self.sources)
        self.index = Index(self.layout)
        self.modules: list[ModuleType] = []  # Of the files that --code names.
        self.named: list[Any] = []  # What each `:Name` is.
        self.chosen: dict[tuple[str, str], type] = {}  # By base and recorded name.
        self.doubts: list[str] = []  # Assumptions of the caller's, about its choice.
        self._used: dict[tuple[str, str], type] = {}
        self._loader = Loader(self.layout)
        self._registered: dict[tuple[str, str], Any] = {}
        sys.path[:0] = map(str, self.layout.roots)

    def open(self, *, needs_tensorflow: bool = True) -> None:
        environment = {} if needs_tensorflow else {"RLLIB_TEST_NO_TF_IMPORT": "1"}
        RayGuard(environment, lambda: self._loader.depth > 0, self._for_registry).install()
        sys.meta_path.insert(0, self._loader)
        sys.dont_write_bytecode = True  # The user's folders stay as they are.
        for path in self.index.mentioning(
            "rllib", self.index.named
        ):  # A pickle may name a script's neighbour.
            if str(home_of(path)) not in sys.path:
                sys.path.append(str(home_of(path)))
        self.modules = [self._loader.load(source.file) for source in self.sources if source.file]
        self.named = [self._named(source, source.name) for source in self.sources if source.name]

    @property
    def assumptions(self) -> list[tuple[str, str]]:
        """What was skipped, mapped or guessed so far, with the option for each. No path of this machine is in it."""
        notes = []
        if self._loader.failures:
            reasons = dict.fromkeys(f"{item.place}: {item.reason}" for item in self._loader.failures)
            stopped = sorted(
                self.layout.shown(path) for path, run in self._loader.runs.items() if run.failure
            )
            notes.append(
                f"The code does not import as it is ({'; '.join(reasons)}). From there on, only the statements "
                f"of {', '.join(stopped)} that the policy uses were run. The others are assumed not to change it."
            )
        if self._loader.renamed:
            pairs = ", ".join(f"{new} for {old}" for old, new in sorted(self._loader.renamed.items()))
            notes.append(
                f"The code uses names that this environment lacks. It got {pairs}, which are assumed to compute "
                "the same."
            )
        return [(note, "--python PATH") for note in notes + self.doubts] + list(self._guesses())

    def _guesses(self) -> Iterator[tuple[str, str]]:
        shown = self.layout.shown
        for importer, (taken, other) in self._loader.twins.items():
            yield (
                f"{shown(importer)} may import {shown(taken)} or {shown(other)}. The first is assumed, as when "
                "training ran in that folder.",
                "--code " + shlex.quote(shown(importer)),
            )
        runs = ((run_of(sys.modules.get(item.__module__, sys)), item) for item in self._used.values())
        symbols = [Symbol(run.path, item.__name__) for run, item in runs if run]
        inputs = outside_inputs(self.index, symbols)
        if inputs:
            yield (
                f"The code reads {' and '.join(inputs)}, so it got its defaults. If training had other values, "
                "make those the defaults.",
                DEFAULTS_WERE_USED,
            )

    def find_class(
        self, base: str, recorded: str | None, *, is_only: bool | None = None, by_name: bool = True
    ) -> type:
        """Return the user's subclass of `base` that the checkpoint calls `recorded`.

        Args:
            base: A base class's bare name, such as "ModelV2".
            recorded: A registered or a dotted name.
            is_only: Whether no other class of that base is wanted. If one is, neither `:Name` nor being the only
                candidate shows that a class is this one. By default, a dotted name must be matched.
            by_name: Whether `:Name` may be meant for it at all.
        """
        key = base, recorded or ""
        self._loader.recorded_modules.add(key[1].rpartition(".")[0])
        self._used[key] = self._find_class(base, recorded, is_only, by_name)
        return self._used[key]

    def _find_class(self, base: str, recorded: str | None, is_only: bool | None, by_name: bool) -> type:
        key = base, recorded or ""
        if key in self.chosen:
            return self.chosen[key]
        named = [item for item in self.named if by_name and descends_from(item, base)]
        named = list(dict.fromkeys(named))
        last = key[1].rpartition(".")[2]
        may_be_any = "." not in key[1] if is_only is None else is_only
        if len(named) == 1 and may_be_any:
            return named[0]  # type: ignore[no-any-return]
        same = self._without_namesakes([item for item in named if item.__name__ == last], key[1])
        classes, failures = (same, []) if same else self._called(base, key[1])
        classes = self._without_namesakes(classes, key[1])
        if not (classes or failures) and may_be_any and "." not in key[1]:
            classes, failures = (named, []) if named else self.subclasses(base)
        classes = [item for item in classes if item in named] or classes
        if len(classes) == 1 and (not failures or classes[0] in named):
            return classes[0]  # type: ignore[no-any-return]
        if classes:
            raise Ambiguous(
                self.choice(classes, f"and nothing says which is {_wanted(recorded)}"), key, classes, failures
            )
        if failures:
            raise failures[0]
        others = [] if is_only is None else self.subclasses(base)[0]
        if others:
            one_policy = "" if is_only else "\nAdd --policy, for one policy at a time."
            message = self.choice(others, f"and nothing says which is {_wanted(recorded)}")
            raise Refusal("needs-code", message + one_policy)
        self.raise_import_failure()
        raise Refusal(
            "needs-code",
            f"{self.text} has no {base} subclass that is {_wanted(recorded)}. Give the project's folder, or "
            "the file that defines it, with --code.",
        )

    def _without_namesakes(self, classes: list[Any], recorded: str) -> list[Any]:
        """Where another policy's class has the same name, keep those whose file agrees more with this module."""

        def agreement(item: Any, name: str) -> int:
            run = run_of(sys.modules[item.__module__])
            return _agreement(Symbol(run.path if run else None, ""), name.rpartition(".")[0])

        last = recorded.rpartition(".")[2]
        rivals = [name for name in self._recorded if name != recorded and name.endswith(f".{last}")]
        return [
            item
            for item in classes
            if "." not in recorded
            or all(agreement(item, recorded) > agreement(item, name) for name in rivals)
        ]

    def find(self, recorded: str) -> Any:
        """Return the one class or function that has this dotted name in the user's code, or None."""
        found, failures = self._by_dotted_name(recorded, may_have_moved=False)
        found = [item for item in found if callable(item)]
        found = [item for item in found if item in self.named] or found
        if failures and not found:
            raise failures[0]
        return found[0] if len(found) == 1 else None

    def subclasses(self, base: str) -> tuple[list[Any], list[Unavailable]]:
        """Return the subclasses of `base` in what --code names, and the failures of those that don't import.

        A file that defines none may have imported one.
        """
        symbols = self.index.subclasses(self.index.named, lambda item: self._is_subclass(item, base))
        classes, failures = self._load_all(symbols, base)
        bound = [item for module in self.modules for item in list(vars(module).values())]
        bound = [item for item in bound if descends_from(item, base) and item.__name__ != base]
        own = {module.__name__ for module in self.modules}
        classes = list(dict.fromkeys([*classes, *(item for item in bound if item.__module__ in own)]))
        if classes or failures:
            return classes, failures
        files = [source.file for source in self.sources if source.file]
        imported = [
            item
            for path in files
            for name in self.index.file(path).imports
            for item in self.index.resolve(path, name)
        ]
        theirs = self.index.subclasses(
            [item.file for item in imported if item.file], lambda item: self._is_subclass(item, base)
        )
        classes, failures = self._load_all([item for item in imported if item in theirs], base)
        foreign = [item for item in bound if not item.__module__.startswith("ray.")]
        return list(dict.fromkeys([*classes, *foreign])), failures

    def has_subclass(self, bases: Iterable[str], paths: list[Path]) -> bool:
        """Return whether these files define a subclass of one of the bases. None of them is imported."""
        return bool(
            self.index.subclasses(paths, lambda item: any(self._is_subclass(item, base) for base in bases))
        )

    def definitions(self, paths: list[Path]) -> list[Any]:
        """Return the classes and functions that these files define, as far as they import."""
        symbols = [Symbol(path, name) for path in paths for name in self.index.file(path).definitions]
        return [item for item in self._load_all(symbols)[0] if callable(item)]

    @property
    def text(self) -> str:
        return ", ".join(dict.fromkeys(source.text for source in self.sources))

    def choice(self, classes: list[Any], why: str) -> str:
        """Return a message with the options that choose each of these classes."""
        lines, rivals = [], {None, *(item.__name__ for item in classes)}
        others = [item.text if item.name in rivals else f"{item.text}:{item.name}" for item in self.sources]
        for item in classes:
            run = run_of(sys.modules[item.__module__])
            place = self.layout.argument(run.path) if run else item.__module__
            given = dict.fromkeys(text for text in others if text != place)
            lines.append(
                " ".join(f"--code {shlex.quote(text)}" for text in [*given, f"{place}:{item.__name__}"])
            )
        names = ", ".join(item.__name__ for item in classes)
        return f"{self.text} has {names}, {why}. Choose with one of:" + "".join(
            f"\n  {line}" for line in lines
        )

    def raise_import_failure(self) -> None:
        """Raise what stopped a named file, if anything did. It may be why something is not found."""
        for run in filter(None, map(run_of, self.modules)):
            if run.failure:
                raise run.failure

    def raise_caught_failure(self) -> None:
        """Raise the failure of a name that running code used. Whoever caught it went another way than in training."""
        if self._loader.uses:
            raise self._loader.uses[0]

    def forget_caught_failures(self) -> None:
        self._loader.uses.clear()

    def _called(self, base: str, recorded: str) -> tuple[list[Any], list[Unavailable]]:
        """Return the classes that are registered under a name, or else that have it."""
        if not recorded:
            return [], []
        classes, failures = self._registered_as(base, recorded)
        if classes or failures:
            return classes, failures
        found, failures = self._by_dotted_name(recorded, may_have_moved=True)
        return [item for item in found if descends_from(item, base)], failures

    def _registered_as(self, base: str, name: str) -> tuple[list[Any], list[Unavailable]]:
        """Return the classes that are registered under a name. The files that the user named have the first word."""
        files = [source.file for source in self.sources if source.file]
        # Only the first answer counts: importing candidates makes their files' registrations too.
        ran = self._registered.setdefault((base, name), registered_class(base, name) if files else None)
        if descends_from(ran, base):
            return [ran], []
        symbols = self.index.registered(base, name, files) or self.index.registered(
            base, name, self.index.named
        )
        is_named = bool(symbols)
        symbols = symbols or self.index.registered(base, name, self.index.siblings)
        if not symbols:
            return [], []
        inside = [item for item in symbols if item and item.file in files]
        if inside and None not in symbols and not self.index.registered(base, name, files):
            return self._load_all(inside, base)
        classes, failures = self._load_all([item for item in symbols if item], base)
        is_told = all(
            item and (not item.file or item.name in self.index.file(item.file).definitions)
            for item in symbols
        )
        if is_told and (is_named or all(item and item.file in self.index.named for item in symbols)):
            return classes, failures
        others, other_failures = self.subclasses(base)
        return list(dict.fromkeys([*classes, *others])), [*failures, *other_failures]

    def _by_dotted_name(self, recorded: str, may_have_moved: bool) -> tuple[list[Any], list[Unavailable]]:
        """Return what has this name: in a named file, else in the files whose paths agree most with its module.

        With `may_have_moved`, a file in a named folder counts even if its path does not agree at all.
        """
        module, _, name = recorded.rpartition(".")
        if not name.isidentifier():
            return [], []
        runs = [run for run in map(run_of, self.modules) if run and name in run.names()]
        symbols = [Symbol(run.path, name) for run in runs]
        if not symbols:
            symbols = self.index.defining(name, self.index.named)
            is_anywhere = module == "__main__" or (may_have_moved and not module.startswith("ray."))
            if not any(_agreement(item, module) for item in symbols):
                siblings = self.index.defining(name, self.index.siblings)
                agreeing = [item for item in siblings if _agreement(item, module)]
                symbols = (
                    agreeing or (symbols if is_anywhere else []) or (siblings if module == "__main__" else [])
                )
        if not symbols:  # It may be a library's, which the code imports.
            paths = self.index.mentioning(name, self.index.named)
            imported = (item for path in paths for item in self.index.resolve(path, name) if not item.file)
            symbols = [item for item in imported if item.name.split(".")[0] == module.split(".")[0]]
        best = max((_agreement(item, module) for item in symbols), default=0)
        return self._load_all([item for item in symbols if _agreement(item, module) == best])

    def _for_registry(self, base: str, name: str) -> type:
        is_registered = any(self._registered_as(base, name))
        return self.find_class(base, name, is_only=not is_registered)

    def _named(self, source: Source, name: str) -> Any:
        if source.file:
            module = self._loader.load(source.file)
            found = [self._load(Symbol(source.file, name))] if hasattr(module, name) else []
            paths = [source.file]
        else:
            paths = [path for path in self.index.named if source.path in path.parents]
            exported = self.index.resolve(source.path / "__init__.py", name)
            found = [self._load(item) for item in exported or self.index.defining(name, paths)]
        found = list(dict.fromkeys(item for item in found if callable(item)))
        if len(found) > 1:
            raise Refusal("needs-code", self.choice(found, "in several files"))
        if not found:
            self.raise_import_failure()
            defined = [item for path in paths for item in self.index.file(path).definitions]
            raise Refusal(
                "not-found",
                f"{source.text} has no class or function {name}. It defines: {', '.join(defined[:40]) or 'none'}.",
            )
        return found[0]

    def _is_subclass(self, symbol: Symbol, base: str) -> bool:
        """Return whether a base that the source names is `base`, or one of RLlib's subclasses of it."""
        name = symbol.name.rpartition(".")[2]
        if symbol.file:
            return name == base
        if symbol.name.startswith("ray.rllib."):
            with contextlib.suppress(Exception):
                module = symbol.name.rpartition(".")[0]
                return descends_from(getattr(import_moved(module, [name], lambda *_: None), name), base)
        return name.endswith(base)

    def _load_all(
        self, symbols: list[Symbol], base: str | None = None
    ) -> tuple[list[Any], list[Unavailable]]:
        found, failures = [], []
        for symbol in dict.fromkeys(symbols):
            try:
                item = self._load(symbol)
            except Unavailable as failure:
                failures.append(failure)
            else:
                if callable(item) and item not in found and (not base or descends_from(item, base)):
                    found.append(item)
        return found, failures

    def _load(self, symbol: Symbol) -> Any:
        """Return a symbol's value, or None where importing its file does not bind it."""
        if not symbol.file:
            place, _, name = symbol.name.rpartition(".")
            try:
                return getattr(self._loader.import_library(place, [name]), name, None) if place else None
            except Exception as error:
                raise Unavailable(error, f"the import of {place}") from None
        module, parts = self._loader.load(symbol.file), symbol.name.split(".")
        item: Any = module
        for part in parts:
            item = getattr(item, part, None)
        for defined in getattr(item, "__mro__", [item]):
            run = run_of(sys.modules.get(getattr(defined, "__module__", ""), module))
            if run:
                run.prepare(getattr(defined, "__name__", ""))
        return item


def _source(text: str) -> Source:
    """Read `PATH[:Name]` or `MODULE[:Name]`."""
    place, colon, name = text.rpartition(":")
    if not (colon and name.isidentifier()):
        place, name = text, ""
    path: Path | None = Path(place).expanduser()
    if not (place and path and (os.path.isdir(path) or (place.endswith(".py") and os.path.isfile(path)))):
        parts = place.split(".")
        path = locate(parts) if all(map(str.isidentifier, parts)) and not place.endswith(".py") else None
        if path and path.name == "__init__.py":
            path = path.parent
    if not path or not (path.is_dir() or path.resolve().suffix == ".py" or place.endswith(".py")):
        raise Refusal(
            "not-found", f"--code {place!r} is neither a folder, a .py file nor a module that imports."
        )
    return Source(place, path.resolve(), name or None)


def _agreement(symbol: Symbol, module: str) -> int:
    """Return how many of a module name's last parts are those of the symbol's path."""
    parts = symbol.file.with_suffix("").parts if symbol.file else ()
    own = [part for part in reversed(parts) if part != "__init__"]
    agrees = [ours == theirs for ours, theirs in zip(own, reversed(module.split(".")))]
    return [*agrees, False].index(False)


def _wanted(recorded: str | None) -> str:
    return f"the checkpoint's {recorded!r}" if recorded else "the policy's"
