"""The libraries that a plain fork harms: what makes it safe for each, or when nothing can."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..._tuples import NamedTuple
from ..attributes import subclasses_of
from ..forking.threads import other_threads
from . import videos
from .loading import is_being_imported


class Library(NamedTuple):
    name: str
    module: str | None
    """The row applies once this is imported; with `None`, always."""
    remedy: Callable[[Any], Iterator[None]] | None = None
    """Takes the module, and yields for the fork. What follows the `yield` runs in both processes."""
    is_active: Callable[[Any], object] | None = None
    """Takes the module, and says whether a runtime has started that cannot survive a fork."""


def _stop_opencv_threads(cv2: Any) -> Iterator[None]:
    """A child that changes the count would wait for the parent's threads to end. New ones start on demand."""
    count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(count)


def _reopen_videos(_: Any) -> Iterator[None]:
    caller, readers = os.getpid(), videos.held_readers()
    yield
    for reader, path in readers if os.getpid() != caller else ():
        videos.reopen(reader, path)


def _keep_onnx_sessions(runtime: Any) -> Iterator[None]:
    """A session runs without its threads, but a child that let go of one would wait for them to end."""
    caller = os.getpid()
    yield
    if os.getpid() != caller:
        _kept.extend(gc.get_referrers(runtime.InferenceSession, *subclasses_of(runtime.InferenceSession)))


_kept: list[object] = []


def _stop_openmp_threads(_: None) -> Iterator[None]:
    """A child would wait for the team of the thread that forked. Each wheel brings a copy with its own team."""
    caller = os.getpid()
    with contextlib.ExitStack() as in_caller:
        for copy in _copies_of_gnu_openmp() if other_threads() else ():
            if hasattr(copy, "omp_pause_resource_all"):
                copy.omp_pause_resource_all(1)  # omp_pause_soft, which keeps the settings
            else:  # before GCC 9 a team cannot be stopped, but a child can do without one
                in_caller.callback(copy.omp_set_num_threads, copy.omp_get_max_threads())
                copy.omp_set_num_threads(1)
        yield
        if os.getpid() != caller:
            in_caller.pop_all()


def _copies_of_gnu_openmp() -> Iterator[ctypes.CDLL]:
    with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as maps:
        for path in {line[line.index(b"/") : -1] for line in maps if b"/libgomp" in line}:
            with contextlib.suppress(OSError):  # mapped as data
                yield ctypes.CDLL(os.fsdecode(path.removesuffix(b" (deleted)")), os.RTLD_NOLOAD)


def _unshare_tqdm_lock(std: Any) -> Iterator[None]:
    """It spans processes, so a worker that was killed while it drew a bar would stop the caller's for good."""
    caller = os.getpid()
    yield
    if os.getpid() != caller:
        default = std.TqdmDefaultWriteLock
        default.mp_lock = None
        for bar in std.tqdm, *subclasses_of(std.tqdm):
            if isinstance(lock := vars(bar).get("_lock"), default):
                lock.locks = [default.th_lock]


def _forward_notebook_streams(iostream: Any) -> Iterator[None]:
    """Whatever holds on to one in a child, as a log sink does, would write under the cell that forked."""
    caller = os.getpid()
    yield
    for name in ("stdout", "stderr") if os.getpid() != caller else ():
        if isinstance(stream := getattr(sys, name), iostream.OutStream):
            stream.write = lambda text, name=name: getattr(sys, name).write(text)
            stream.flush = lambda name=name: getattr(sys, name).flush()


def _forget_event_loop(events: Any) -> Iterator[None]:
    """A job may run a loop of its own. Only from Python 3.12 does asyncio see to part of this."""
    caller = os.getpid()
    yield
    if os.getpid() != caller:
        events._set_running_loop(None)  # noqa: SLF001
        sys.set_asyncgen_hooks(None, None)
        if local := getattr(events._event_loop_policy, "_local", None):  # noqa: SLF001
            vars(local).clear()


def _forget_fork_server(forkserver: Any) -> Iterator[None]:
    """Only its parent can use one, so a job that needs one starts its own."""
    caller = os.getpid()
    yield
    if os.getpid() != caller:
        forkserver._forkserver._forkserver_pid = None  # noqa: SLF001


def _has_thread(pattern: str) -> Callable[[Any], bool]:
    return lambda _: any(re.match(pattern, name) for name in other_threads())


_TABLE = (
    Library("OpenCV", "cv2", _stop_opencv_threads),
    Library("OpenCV's video readers", "cv2", _reopen_videos),
    Library("ONNX Runtime", "onnxruntime", _keep_onnx_sessions),
    Library("GNU OpenMP", None, _stop_openmp_threads),
    Library("tqdm", "tqdm.std", _unshare_tqdm_lock),
    Library("Jupyter", "ipykernel.iostream", _forward_notebook_streams),
    Library("asyncio", "asyncio.events", _forget_event_loop),
    Library("multiprocessing", "multiprocessing.forkserver", _forget_fork_server),
    Library("polars", "polars", is_active=_has_thread(r"polars-\d|async-executor")),
    Library(
        "numba's GNU OpenMP layer",
        "numba.np.ufunc.omppool",
        is_active=lambda layer: layer.openmp_vendor == "GNU",
    ),
    Library("JAX", "jax._src.xla_bridge", is_active=lambda bridge: bridge._backends),  # noqa: SLF001
    Library("TensorFlow", "tensorflow", is_active=_has_thread("tf_")),
    Library("gRPC", "grpc", is_active=_has_thread("grpc|event_engine|default-executo")),
    Library("PyTorch's CUDA runtime", "torch.cuda", is_active=lambda cuda: cuda.is_initialized()),
)


def _loaded() -> Iterator[tuple[Library, Any]]:
    for library in _TABLE:
        module = sys.modules.get(library.module or "")
        if library.module is None or (module and not is_being_imported(library.module)):
            yield library, module


def active_runtime() -> str | None:
    """The name of a library that is in a state which no fork survives."""
    return next((each.name for each, module in _loaded() if each.is_active and each.is_active(module)), None)


@contextlib.contextmanager
def remedies() -> Iterator[None]:
    with contextlib.ExitStack() as applied:
        for library, module in _loaded():
            if library.remedy:
                applied.enter_context(contextlib.contextmanager(library.remedy)(module))
        yield
