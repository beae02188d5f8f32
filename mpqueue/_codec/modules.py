"""The user's own modules: those outside the standard library and site-packages."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from types import FrameType

_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def is_users(module: str) -> bool:
    return module == "__main__" or file_of(module) is not None


def file_of(module: str) -> str | None:
    """Where a module of the user's own was loaded from; `None` for any other."""
    try:  # without waking a lazy module
        path = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return None
    if not isinstance(path, str) or module.partition(".")[0] in ("mpqueue", "__main__", "__mp_main__"):
        return None
    if path.startswith(_STANDARD) or any(folder in path for folder in _INSTALLED) or not path.endswith(".py"):
        return None
    return path


def files_of(modules: Iterable[str]) -> dict[str, str]:
    return {module: path for module in modules if (path := file_of(module))}


def being_imported() -> dict[str, frozenset[str]]:
    """The modules whose top level is running in this thread, with the names that they have so far."""
    found = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "<module>" and name != "__main__" and name in sys.modules:
            found[name] = frozenset(frame.f_globals)
        frame = frame.f_back
    return found
