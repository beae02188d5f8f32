"""Reaches libraries without importing them, and without relying on their being as we know them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from ..attributes import attributes_of

T = TypeVar("T")
Steps = Generator[None, bool, None]
"""What a library needs around a fork. It yields once, for the fork, and is then told whether it is in the child."""

_callbacks: dict[str, list[Callable[[Any], None]]] = {}


def loaded(name: str) -> Any:
    """The module if its import has finished, or else `None`."""
    module = sys.modules.get(name)
    # The exact type leaves out mocks, and lazy modules, which any look at an attribute would import.
    if type(module) is ModuleType and not getattr(module.__spec__, "_initializing", False):
        return module
    return None


def is_being_imported(module: str) -> bool:
    return getattr(attributes_of(sys.modules.get(module)).get("__spec__"), "_initializing", False)


def attempt(step: Callable[..., T], *args: Any) -> T | None:
    """Take a step that rests on a library's internals. It gives `None` if this version has others.

    That includes a module of the user's which has taken the library's name.
    """
    try:
        return step(*args)
    except (AttributeError, ImportError, LookupError, TypeError):
        return None


def when_loaded(name: str, callback: Callable[[Any], None]) -> None:
    """Call back with the module: at once, or as the last step of its import, before the importer can use it."""
    if module := loaded(name):
        callback(module)
        return
    _callbacks.setdefault(name, []).append(callback)
    if _NotifyingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _NotifyingFinder)


class _NotifyingFinder:
    """Lets the other finders find a module, and wraps its loader if a callback waits for it."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        # Finders ahead of this one have had their turn, and may be the ones that ask.
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _NotifyingLoader(name, spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _NotifyingLoader:
    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        # Libraries find their data files through their loader, so the module gets the real one.
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in _callbacks.pop(self._name, ()):
            callback(module)
