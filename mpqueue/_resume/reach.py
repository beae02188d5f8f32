"""Which of the variables and modules that the user's code reaches bear on its results."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._codec import modules, naming
from .._codec.values import ATOMS
from .._state.attributes import MISSING
from .._state.looking.names import Name, Path, names_in
from .._state.reaching.reach import Reach
from .._state.reaching.variables import Variable, is_librarys, label_of, namespace_at


class Sources(Reach):
    """Hands each value that the names lead to on to `add`, with its label, and each class to `add_class`."""

    def __init__(self, add: Callable[[str, Any], object], add_class: Callable[[type], object]) -> None:
        super().__init__()
        self.values: dict[Variable, Any] = {}
        """Those of the user's variables."""
        self._on_value, self._on_class = add, add_class
        self._compiled: set[str] = set()

    def wants(self, path: Path) -> bool:
        return path[1:] != ("__file__",)

    def members(self, holder: Path) -> Iterable[str]:
        if isinstance(holder[0], type):
            self._on_class(holder[0])
        return super().members(holder)

    def visit(self, variable: Variable, value: Any, *, opened: bool) -> Iterable[Name]:
        if variable == ("sys", "argv"):
            self._on_value("the command line", sys.argv[1:])
        elif is_librarys(variable):
            if _is_setting(variable[0], variable[1], value):
                self._on_value(label_of(variable), value)
        elif value is not MISSING:
            self._on_value(label_of(variable), naming.name_of_module(value) or value)
            self.values[variable] = value
        return ()

    def visit_unloaded(self, module: str) -> Iterable[Name]:
        """A module of the user's that only workers load counts by its source."""
        for name, file in _own_sources(module):
            code = None
            if name not in self._compiled:
                self._compiled.add(name)
                with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
                    code = compile(source.read(), file, "exec", dont_inherit=True)
            if code:
                self._on_value(f"the module {name!r}", code)
                yield from names_in(
                    code, name, name if file.endswith("__init__.py") else name.rpartition(".")[0]
                )


def _is_setting(module: str, name: str, value: Any) -> bool:
    """Whether a library's variable may hold the user's own choice: a plain value, a patch, or the environment."""
    if module == "sys" or name.startswith("_"):
        return False
    if type(value) is types.FunctionType:
        return module in ("os", "posixpath") or modules.is_users(value.__globals__.get("__name__", ""))
    return type(value) in ATOMS or type(value) is type(os.environ)


def _own_sources(module: str) -> Iterator[tuple[str, str]]:
    """The files that importing the module would run, as far as they are the user's. It imports nothing."""
    name, folders = "", None
    for part in module.split("."):
        name = f"{name}.{part}" if name else part
        if name in sys.modules:
            folders = namespace_at((name,)).get("__path__")
        elif spec := _find(name, folders):
            folders = spec.submodule_search_locations
            if spec.origin and modules.is_own_file(name, spec.origin):
                yield name, spec.origin
        else:
            return
        if folders is None:
            return


def _find(name: str, folders: Any) -> importlib.machinery.ModuleSpec | None:
    if folders is None:
        return importlib.util.find_spec(name)
    # With its whole name, a package that has no `__init__.py` would look for its parent in `sys.modules`.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders))
