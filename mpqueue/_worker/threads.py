"""Sizes the thread pools of BLAS, OpenMP and OpenCV, so that the workers together do not oversubscribe."""

from __future__ import annotations

import os
import sys
from typing import Any

from .._channel.segment import LINUX

# The variable that each library reads when it loads. Those of BLAS fall back on OpenMP's.
_OPENMP = "OMP_NUM_THREADS"
_VARIABLES = {
    "openmp": _OPENMP,
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
    "opencv": "OPENCV_FOR_THREADS_NUM",
}
_FILE_NAMES = (b"blas", b"omp", b"mkl", b"blis")


class Limiter:
    """Made in the template, where it finds the libraries once; applied in each worker.

    Setting a count starts threads, and the template must have none.
    """

    def __init__(self, count: int, explicit: bool) -> None:
        self._count, self._explicit = count, explicit
        self._ours = {library for library in _VARIABLES if explicit or not _set_by_user(library)}
        os.environ.update({_VARIABLES[library]: str(count) for library in self._ours})
        self._loaded = [each for each in _loaded_libraries() if each.internal_api in self._ours]

    def apply(self) -> None:
        for library in self._loaded:
            if self._explicit or library.num_threads > self._count:
                library.set_num_threads(self._count)
        opencv = sys.modules.get("cv2")
        if opencv and "opencv" in self._ours and (self._explicit or opencv.getNumThreads() > self._count):
            opencv.setNumThreads(self._count)


def _set_by_user(library: str) -> bool:
    return _VARIABLES[library] in os.environ or (library != "opencv" and _OPENMP in os.environ)


def _loaded_libraries() -> list[Any]:
    if LINUX:  # importing threadpoolctl takes longer than the rest of a pool's start
        with open("/proc/self/maps", "rb", buffering=0) as maps:
            mapped = maps.read()
        if not any(name in mapped for name in _FILE_NAMES):
            return []
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)
