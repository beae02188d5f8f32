"""Makes the user's own modules in a worker what they are in the caller."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from types import ModuleType

from .._codec.plain import fingerprint
from .._codec.worker import WorkerCodec
from . import relay
from .plan import Fresh


def install(codec: WorkerCodec, fresh: Fresh | None) -> None:
    if fresh:
        codec.files.update(fresh.files)
    sys.meta_path.insert(0, _Finder(codec, fresh.settings if fresh else {}))
    sys.meta_path.append(_Parents(codec))


class _Finder:
    """Finds a module in the file that the caller took it from, which `sys.path` may not lead to."""

    def __init__(self, codec: WorkerCodec, settings: dict[str, dict[str, bytes]]) -> None:
        self._codec = codec
        self.settings = settings
        self._due: list[tuple[ModuleType, str, bytes]] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        file = self._codec.files.get(name)
        return (
            importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, self))
            if file
            else None
        )

    def restore_settings(self, module: ModuleType) -> None:
        due, self._due = self._due, []
        due += [(module, name, packet) for name, packet in self.settings.pop(module.__name__, {}).items()]
        for owner, name, packet in due:
            try:
                value = self._codec.unpack(packet)
            except Exception:  # it needs a module that is still being imported
                self._due.append((owner, name, packet))
                continue
            # An equal value stays, and with it whatever else refers to that very object.
            if name not in vars(owner) or fingerprint(vars(owner)[name]) != fingerprint(value):
                setattr(owner, name, value)


class _Loader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, finder: _Finder) -> None:
        super().__init__(name, path)
        self._finder = finder

    def exec_module(self, module: ModuleType) -> None:
        with relay.logging_kept() if module.__name__ in self._finder.settings else contextlib.nullcontext():
            super().exec_module(module)
        self._finder.restore_settings(module)


class _Parents:
    """Makes up the packages above such a module where they have no file, as under pytest's importlib mode."""

    def __init__(self, codec: WorkerCodec) -> None:
        self._codec = codec

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if any(known.startswith(f"{name}.") for known in self._codec.files):
            return importlib.machinery.ModuleSpec(name, None, is_package=True)
        return None
