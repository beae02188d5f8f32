"""The user's own modules: the script, and those outside the standard library and site-packages."""

from __future__ import annotations

import functools
import os
import sys

_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

_listed: tuple[int, dict[str, str]] = 0, {}


def is_users(module: str) -> bool:
    return module == "__main__" or file_of(module) is not None


def file_of(module: str) -> str | None:
    """Where a module of the user's own was loaded from; `None` for any other, and for the script."""
    try:  # without waking a lazy module
        path = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if type(path) is str and _is_own(module, path) else None


def own_files() -> dict[str, str]:
    """The file of each own module that has been imported, apart from the script. Do not edit it."""
    global _listed
    if (count := len(sys.modules)) != _listed[0]:
        _listed = count, {module: path for module in list(sys.modules) if (path := file_of(module))}
    return _listed[1]


@functools.lru_cache(maxsize=16384)
def _is_own(module: str, path: str) -> bool:
    if path.startswith(_STANDARD) or module.partition(".")[0] in ("mpqueue", "__main__", "__mp_main__"):
        return False
    return path.endswith(".py") and not any(folder in path for folder in _INSTALLED)
