"""Sizes the thread pools of numerical libraries, so that the workers together do not oversubscribe."""

from __future__ import annotations

import os
import sys
from typing import Any

from .._channel.segment import LINUX
from .._state.libraries.loading import attempt, loaded, when_loaded

# The variable that each library reads when it loads, or when it starts its threads.
_OPENMP = "OMP_NUM_THREADS"
_VARIABLES = {
    "openmp": _OPENMP,
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
    "numexpr": "NUMEXPR_NUM_THREADS",
    "opencv": "OPENCV_FOR_THREADS_NUM",
    "polars": "POLARS_MAX_THREADS",
    "onnxruntime": "ORT_INTRA_OP_NUM_THREADS",
    "onnxruntime's graphs": "ORT_INTER_OP_NUM_THREADS",
}
_IGNORE_OPENMP = ("opencv", "polars", "onnxruntime", "onnxruntime's graphs")
"""The others fall back on OpenMP's variable."""
_FILE_NAMES = (b"blas", b"lapack", b"libomp", b"libgomp", b"libiomp", b"libmkl", b"libblis")


class Limiter:
    """Made in the template, where it finds the libraries once; applied in each worker.

    Setting a count can start threads, and the template must have none.
    """

    def __init__(self, count: int, explicit: bool) -> None:
        self._count, self._explicit = count, explicit
        self._ours = {library for library in _VARIABLES if explicit or not _set_by_user(library)}
        os.environ.update({_VARIABLES[library]: str(count) for library in self._ours})
        self._loaded = []
        for library in _loaded_libraries():
            if library.internal_api not in self._ours:
                continue
            # OpenBLAS would start a spinning thread for each core in each worker. Here, the first fork ends them.
            if library.internal_api == "openblas" and library.threading_layer == "pthreads":
                self._limit(library)
            else:
                self._loaded.append(library)

    def _limit(self, library: Any) -> None:
        if self._explicit or library.num_threads > self._count:
            library.set_num_threads(self._count)

    def apply(self) -> None:
        for library in self._loaded:
            self._limit(library)
        if "opencv" in self._ours:
            attempt(self._limit_opencv, sys.modules.get("cv2"))
        # Newer versions of polars read the variable at their import, and again when they are told to.
        if "polars" in self._ours and (polars := loaded("polars.config")):
            getattr(polars.Config, "reload_env_vars", tuple)()
        when_loaded("numba.np.ufunc.parallel", self._limit_numba)

    def _limit_opencv(self, opencv: Any) -> None:
        if self._explicit or opencv.getNumThreads() > self._count:
            opencv.setNumThreads(self._count)

    def _limit_numba(self, parallel: Any) -> None:
        """Call `set_num_threads` once numba has started its threads, since that call would start them.

        Its variable will not do. A job could then not ask for more threads, and numba raises if the value changes.
        """
        if (launch := getattr(parallel, "_launch_threads", None)) is None:
            return

        def launch_and_limit() -> None:
            parallel._launch_threads = launch  # noqa: SLF001
            count, config = parallel.get_num_threads(), parallel.config
            by_user = "NUMBA_NUM_THREADS" in os.environ or count != config.NUMBA_DEFAULT_NUM_THREADS
            if self._explicit or not by_user:
                parallel.set_num_threads(min(self._count, config.NUMBA_NUM_THREADS))

        parallel._launch_threads = launch_and_limit  # noqa: SLF001
        if getattr(parallel, "_is_initialized", False):  # before the fork
            launch_and_limit()


def _set_by_user(library: str) -> bool:
    return _VARIABLES[library] in os.environ or (library not in _IGNORE_OPENMP and _OPENMP in os.environ)


def _loaded_libraries() -> list[Any]:
    if LINUX:  # importing threadpoolctl takes longer than the rest of a pool's start
        with open("/proc/self/maps", "rb", buffering=0) as maps:
            mapped = maps.read()
        if not any(name in mapped for name in _FILE_NAMES):
            return []
    from threadpoolctl import ThreadpoolController

    class Controller(ThreadpoolController):  # type: ignore[misc]
        def _make_controller_from_path(self, filepath: str) -> None:
            """To resolve the paths of all the other libraries would take most of the time."""
            if any(name in os.fsencode(filepath) for name in _FILE_NAMES):
                super()._make_controller_from_path(filepath)

    return list(Controller().lib_controllers)
