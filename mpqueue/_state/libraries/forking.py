"""The libraries that a plain fork harms: what makes it safe for each, or when nothing can."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ..._mutex import Mutex
from ..._tuples import NamedTuple
from ..attributes import subclasses_of
from ..forking.threads import other_threads
from . import thread_pools, videos
from .loading import Steps, attempt, loaded


class Library(NamedTuple):
    name: str
    module: str
    """The row applies once this is imported. Each of its functions takes the module."""
    around: Callable[[Any], Steps] | None = None
    in_child: Callable[[Any], object] | None = None
    is_active: Callable[[Any], bool] | None = None
    """Says whether a runtime has started that cannot survive a fork."""


def _stop_opencv_threads(cv2: ModuleType) -> Steps:
    """A child that changes the count would wait for the parent's threads to end. New ones start on demand."""
    count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    yield
    cv2.setNumThreads(count)


def _keep_onnx_sessions(runtime: ModuleType) -> None:
    """A session runs without its threads, but a child that let go of one would wait for them to end."""
    _kept.extend(gc.get_referrers(runtime.InferenceSession, *subclasses_of(runtime.InferenceSession)))


_kept: list[object] = []


def _stop_openmp_threads(_: object) -> Steps:
    """A child would wait for the team of the thread that forked. Each wheel brings a copy with its own team."""
    with contextlib.ExitStack() as in_caller:
        for copy in _copies_of(b"libgomp") if other_threads() else ():
            if hasattr(copy, "omp_pause_resource_all"):
                copy.omp_pause_resource_all(1)  # omp_pause_soft, which keeps the settings
            else:  # before GCC 9 a team cannot be stopped, but a child can do without one
                in_caller.callback(copy.omp_set_num_threads, copy.omp_get_max_threads())
                copy.omp_set_num_threads(1)
        if (yield):
            in_caller.pop_all()


def _copies_of(library: bytes) -> Iterator[ctypes.CDLL]:
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        for path in {line[line.index(b"/") : -1] for line in maps if b"/" + library in line}:
            with contextlib.suppress(OSError):  # mapped as data
                yield ctypes.CDLL(os.fsdecode(path.removesuffix(b" (deleted)")), os.RTLD_NOLOAD)


def _renew_gdal_pools(_: object) -> None:
    for copy in _copies_of(b"libgdal"):
        attempt(thread_pools.renew_gdal_pool, copy)


def _stop_parallel_tokenizers(_: object) -> None:
    """Before version 1, they see to this themselves only if the variable is unset. `os.environ` stays the caller's."""
    if "TOKENIZERS_PARALLELISM" in os.environ:
        os.putenv("TOKENIZERS_PARALLELISM", "false")


def _unshare_tqdm_lock(std: ModuleType) -> None:
    """It spans processes, so a worker that was killed while it drew a bar would stop the caller's for good."""
    default = std.TqdmDefaultWriteLock
    default.mp_lock = None
    for bar in std.tqdm, *subclasses_of(std.tqdm):
        if isinstance(lock := vars(bar).get("_lock"), default):
            lock.locks = [default.th_lock]


def _forward_notebook_streams(iostream: ModuleType) -> None:
    """Whatever holds on to one in a child, as a log sink does, would write under the cell that forked."""
    for name in "stdout", "stderr":
        if isinstance(stream := getattr(sys, name), iostream.OutStream):
            stream.write = lambda text, name=name: getattr(sys, name).write(text)
            stream.flush = lambda name=name: getattr(sys, name).flush()


def _forget_event_loop(events: ModuleType) -> None:
    """A job may run a loop of its own. From Python 3.12, asyncio sees to all but the first step."""
    sys.set_asyncgen_hooks(None, None)
    events._set_running_loop(None)  # noqa: SLF001
    vars(events._event_loop_policy._local).clear()  # noqa: SLF001


def _forget_fork_server(forkserver: ModuleType) -> None:
    """Only its parent can use one, so a job that needs one starts its own."""
    forkserver._forkserver._forkserver_pid = None  # noqa: SLF001


def _has_thread(pattern: str) -> Callable[[Any], bool]:
    return lambda _: any(re.match(pattern, name) for name in other_threads())


_TABLE = (
    Library("OpenCV", "cv2", _stop_opencv_threads),
    Library("OpenCV's video readers", "cv2", videos.reopen_readers),
    Library("GNU OpenMP", "sys", _stop_openmp_threads),
    Library("executors", "concurrent.futures.thread", thread_pools.renew_executors),
    Library("pools of threads", "multiprocessing.pool", thread_pools.renew_thread_pools),
    Library("rasterio", "rasterio", in_child=_renew_gdal_pools),
    Library("GDAL", "osgeo", in_child=_renew_gdal_pools),
    Library("tokenizers", "tokenizers", in_child=_stop_parallel_tokenizers),
    Library("ONNX Runtime", "onnxruntime", in_child=_keep_onnx_sessions),
    Library("tqdm", "tqdm.std", in_child=_unshare_tqdm_lock),
    Library("Jupyter", "ipykernel.iostream", in_child=_forward_notebook_streams),
    Library("asyncio", "asyncio.events", in_child=_forget_event_loop),
    Library("multiprocessing", "multiprocessing.forkserver", in_child=_forget_fork_server),
    Library("polars", "polars", is_active=_has_thread(r"polars-\d|async-executor")),
    Library(
        "numba's GNU OpenMP layer",
        "numba.np.ufunc.omppool",
        is_active=lambda layer: layer.openmp_vendor == "GNU",
    ),
    Library("JAX", "jax._src.xla_bridge", is_active=lambda bridge: bool(bridge._backends)),  # noqa: SLF001
    Library("TensorFlow", "tensorflow.python", is_active=_has_thread("tf_")),
    Library("gRPC", "grpc", is_active=_has_thread("grpc|event_engine|default-executo")),
    Library("PyTorch's CUDA runtime", "torch.cuda", is_active=lambda cuda: bool(cuda.is_initialized())),
)


def _loaded() -> list[tuple[Library, Any]]:
    return [(library, module) for library in _TABLE if (module := loaded(library.module))]


def active_runtime() -> str | None:
    """The name of a library that is in a state which no fork survives, or of which there is no telling."""
    for library, module in _loaded():
        if library.is_active and attempt(library.is_active, module) is not False:
            return library.name
    return None


@contextlib.contextmanager
def remedies() -> Iterator[None]:
    """Around a fork. One that does not fit its library's version is left out, and the others still apply."""
    caller = os.getpid()

    def finish(steps: Steps) -> None:
        with contextlib.suppress(StopIteration):
            attempt(steps.send, os.getpid() != caller)

    libraries = _loaded()
    with _one_at_a_time, _no_collection():
        with contextlib.ExitStack() as begun:
            for library, module in libraries:
                if library.around:
                    attempt(next, steps := library.around(module))
                    begun.callback(finish, steps)
            yield
        if os.getpid() != caller:
            for library, module in libraries:
                if library.in_child:
                    attempt(library.in_child, module)
            gc.freeze()


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """A child that collected before it had frozen the caller's garbage would finalise that."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


_one_at_a_time = Mutex()
"""A pool that started beside another would take that one's passing settings for the user's, and put those back."""
os.register_at_fork(after_in_child=lambda: globals().update(_one_at_a_time=Mutex()))
