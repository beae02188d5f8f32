"""Finds and compiles the user's modules that are not loaded, without importing them."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..._codec import modules
from .variables import namespace_at


def own_sources(module: str, known: set[str]) -> Iterator[tuple[str, str, CodeType]]:
    """The name, package and code of each that importing the module would run, unless it is `known`. It then is."""
    for name, file in _own_files(module):
        if name not in known:
            known.add(name)
            package = name if file.endswith("__init__.py") else name.rpartition(".")[0]
            with contextlib.suppress(OSError, SyntaxError, ValueError), open(file, "rb") as source:
                yield name, package, _compile(source.read(), file)


@functools.lru_cache(maxsize=256)
def _compile(source: bytes, file: str) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


def _own_files(module: str) -> Iterator[tuple[str, str]]:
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
        try:
            return importlib.util.find_spec(name)
        except ImportError:  # A finder forbids the import, which is for the job to find out.
            return None
    # With its whole name, a package that has no `__init__.py` would look for its parent in `sys.modules`.
    return importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], list(folders))
