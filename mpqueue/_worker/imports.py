"""Lets a worker import the user's own modules that it has not inherited, from where the caller found them."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from . import relay


def install(files: Mapping[str, str], on_import: Callable[[str], object]) -> None:
    """`files` may grow afterwards. `on_import` gets the name of each of those modules, as its import ends."""
    sys.meta_path.insert(0, _OwnModuleFinder(files, on_import))
    sys.meta_path.append(_Parents(files))


class _OwnModuleFinder:
    """Finds a module in the file that the caller took it from, which `sys.path` may not lead to."""

    def __init__(self, files: Mapping[str, str], on_import: Callable[[str], object]) -> None:
        self._files, self._on_import = files, on_import

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not (file := self._files.get(name)):
            return None
        (loader := _OwnModuleLoader(name, file)).on_import = self._on_import
        return importlib.util.spec_from_file_location(name, file, loader=loader)


class _OwnModuleLoader(importlib.machinery.SourceFileLoader):
    on_import: Callable[[str], object]

    def exec_module(self, module: ModuleType) -> None:
        with relay.logging_kept():
            super().exec_module(module)
        self.on_import(self.name)


class _Parents:
    """Makes up the packages above such a module where they have no file, as under pytest's importlib mode."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if any(known.startswith(f"{name}.") for known in self._files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
