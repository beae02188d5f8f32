"""With this folder on PYTHONPATH, mpqueue takes the paths that it takes on macOS, in every process."""

import sys
from importlib.machinery import PathFinder


def _refuse(process):
    raise sys.modules["psutil"].AccessDenied(process.pid)


_PATCHES = {
    "mpqueue._channel.segment": lambda module: setattr(module, "LINUX", False),
    "psutil": lambda module: setattr(module.Process, "memory_full_info", _refuse),
}


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in _PATCHES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), _PATCHES[name](module))
        return spec


sys.meta_path.insert(0, _Finder)
