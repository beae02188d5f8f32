"""The user's own modules: the script, those that are neither in the standard library nor installed, and the package
that makes the pool, wherever that is installed.
"""

from __future__ import annotations

import contextlib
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
    installed = {module.partition(".")[0] for module, path in files.items() if _is_installed(module, path)}
    if new := installed - _adopted:
        _adopted.update(new)
        is_own_file.cache_clear()
        _listed = 0, {}


def _is_installed(module: str, path: str) -> bool:
    """`pip install --target` puts libraries in any folder, but lists their files. An editable install lists none."""
    if any(folder in path for folder in _INSTALLED):
        return True
    if path.startswith(_STANDARD) or module == "__main__":
        return False
    depth = module.count(".") + 1 + path.endswith(f"{os.sep}__init__.py")
    root, *parts = path.rsplit(os.sep, depth)
    try:
        return "/".join(parts) in _recorded_in(root, os.stat(root).st_mtime_ns)
    except OSError:
        return False


@functools.lru_cache(maxsize=64)
def _recorded_in(folder: str, changed: int) -> set[str]:
    """The modules' files that installers have put in the folder, as of when it was last changed."""
    found: set[str] = set()
    for name in os.listdir(folder):
        if name.endswith(".dist-info"):
            with contextlib.suppress(OSError), open(os.path.join(folder, name, "RECORD"), "rb") as record:
                found.update(os.fsdecode(line.partition(b",")[0]) for line in record if b".py," in line)
    return found


@functools.lru_cache(maxsize=16384)
def is_own_file(module: str, path: str) -> bool:
    """Whether a module that has this file is the user's. It need not have been imported."""
    package = module.partition(".")[0]
    if package in ("mpqueue", "__main__", "__mp_main__") or not path.endswith(".py"):
        return False
    return package in _adopted if _is_installed(module, path) else not path.startswith(_STANDARD)
