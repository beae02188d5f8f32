"""The user's own modules: the script, those outside the standard library and site-packages, and the package that
makes the pool, wherever that is installed.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from types import FrameType

_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")

_listed: tuple[int, dict[str, str]] = 0, {}
_adopted: set[str] = set()


def is_users(module: str) -> bool:
    return module == "__main__" or file_of(module) is not None


def file_of(module: str) -> str | None:
    """Where a module of the user's own was loaded from; `None` for any other, and for the script."""
    try:  # without waking a lazy module
        path = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return None
    return path if type(path) is str and is_own_file(module, path) else None


def own_files() -> dict[str, str]:
    """The file of each own module that has been imported, apart from the script. Do not edit it."""
    global _listed
    if (count := len(sys.modules)) != _listed[0]:
        _listed = count, {module: path for module in list(sys.modules) if (path := file_of(module))}
    return _listed[1]


def adopt_caller() -> None:
    """Take the code that has called mpqueue for the user's, unless it is a library that an integration serves."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame and (module := str(frame.f_globals.get("__name__"))).partition(".")[0] == "mpqueue":
        if module.startswith("mpqueue.integrations") and module != "mpqueue.integrations.multiprocessing":
            return
        frame = frame.f_back
    if frame:
        adopt({getattr(frame.f_globals.get("__spec__"), "name", module): frame.f_code.co_filename})


def adopt(files: Mapping[str, str]) -> None:
    """Count the installed packages of these modules as the user's from now on."""
    global _listed
    if new := {module.partition(".")[0] for module, path in files.items() if _is_installed(path)} - _adopted:
        _adopted.update(new)
        is_own_file.cache_clear()
        _listed = 0, {}


def _is_installed(path: str) -> bool:
    return any(folder in path for folder in _INSTALLED)


@functools.lru_cache(maxsize=16384)
def is_own_file(module: str, path: str) -> bool:
    """Whether a module that has this file is the user's. It need not have been imported."""
    package = module.partition(".")[0]
    if package in ("mpqueue", "__main__", "__mp_main__") or not path.endswith(".py"):
        return False
    return package in _adopted if _is_installed(path) else not path.startswith(_STANDARD)
