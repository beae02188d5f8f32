"""A joblib backend. Importing this module registers it for `joblib.parallel_config(backend="mpqueue")`."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from mpqueue._engine.engine import Engine
from mpqueue._engine.lifecycle import State
from mpqueue._policy import checks
from mpqueue._pool.pool import open_engine, settings_of
from mpqueue._state.scope import Scope
from mpqueue.integrations import _missing
from mpqueue.integrations._batches import Calls, SharedCopies

try:
    import joblib
    from joblib.parallel import AutoBatchingMixin, ParallelBackendBase
except ModuleNotFoundError as error:
    raise _missing("joblib") from error

# `Parallel` gives these to every backend, together with the keywords that it does not know.
_JOBLIBS_OWN = {"context", "max_nbytes", "mmap_mode", "prefer", "require", "temp_folder", "verbose"}


class MpqueueBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's batches on a `Pool`, which gets the keywords that joblib does not know."""

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True
    # A batch costs far less than on loky, so they can be short, which evens out the end of a call.
    MIN_IDEAL_BATCH_DURATION = 0.02
    MAX_IDEAL_BATCH_DURATION = 0.5

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        # Every `Parallel` under one `parallel_config` has this same backend, and several may be under way.
        # joblib does not say which one a hook is called for, so the hooks ask each about its state.
        self._open: dict[joblib.Parallel, tuple[_KeptEngine, SharedCopies]] = {}
        self._scopes: dict[joblib.Parallel, Scope] = {}
        self._unfinished: dict[Any, joblib.Parallel] = {}

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("expected n_jobs above zero, or below it to count back from all cores; got 0")
        n_jobs = n_jobs or self.default_n_jobs
        return n_jobs if n_jobs > 0 else max(int(joblib.cpu_count()) + 1 + n_jobs, 1)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **keywords: Any) -> int:
        self.parallel = parallel
        workers = self.effective_n_jobs(n_jobs)
        mode = checks.choice("mmap_mode", keywords.get("mmap_mode") or "c", ("r", "r+", "w+", "c"))
        given = {name: value for name, value in keywords.items() if name not in _JOBLIBS_OWN}
        settings = {"threads_per_worker": self.inner_max_num_threads, **self.backend_kwargs, **given}
        if "inner_max_num_threads" in settings:
            settings["threads_per_worker"] = settings.pop("inner_max_num_threads")
        if workers > 1:
            pool = _reused_pool(workers, settings)
            # With any other mode a call may write to its arrays, so each batch needs its own.
            max_nbytes = keywords.get("max_nbytes") if mode == "r" else None
            copies = SharedCopies(pool.engine.caller_state, max_nbytes, keywords.get("temp_folder"))
            self._open[parallel] = pool, copies
        elif given:
            settings_of(workers, **settings)  # a wrong keyword is an error with any number of workers
            text = f"with n_jobs=1 joblib runs the calls itself, so mpqueue cannot apply {', '.join(given)}"
            warnings.warn(text, RuntimeWarning, stacklevel=4)
        return workers

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        try:
            pool, copies = self._open[callback.parallel]
            # As in a map, all batches see the state of the call's start, from whichever thread they are sent.
            if callback.parallel not in self._scopes:
                self._scopes[callback.parallel] = pool.engine.freeze(_run)
            scope = self._scopes[callback.parallel]
            future: Future[Any] = pool.engine.submit(
                _run, (Calls(func, copies),), {}, pool.engine.options, scope=scope
            )
        except Exception as error:  # joblib submits from callbacks too, where an error would be lost
            future = Future()
            future.set_exception(error)
        self._unfinished[future] = callback.parallel
        future.add_done_callback(self._unfinished.pop)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        for future, parallel in reversed(self._unfinished.copy().items()):
            if parallel._aborting and not future.done():  # noqa: SLF001
                future.kill()

    def stop_call(self) -> None:
        for parallel, (pool, copies) in self._open.copy().items():
            if not parallel._running:  # the caller may change its state before the next call  # noqa: SLF001
                copies.clear()
                if scope := self._scopes.pop(parallel, None):
                    pool.engine.thaw(scope)

    def terminate(self) -> None:
        self.reset_batch_stats()
        for parallel in self._open.copy():
            if not (parallel._running or parallel._managed_backend):  # noqa: SLF001
                self._open.pop(parallel, None)


class _KeptEngine:
    """Closes its engine when it is dropped."""

    def __init__(self, workers: int, settings: dict[str, Any]) -> None:
        self.engine: Engine = open_engine(workers, **settings)
        weakref.finalize(self, self.engine.advance, State.DRAINING).atexit = False


_latest: tuple[object, object, _KeptEngine] | None = None


def _reused_pool(workers: int, settings: dict[str, Any]) -> _KeptEngine:
    """The next call finds its workers started and its libraries imported."""
    global _latest
    key = os.getpid(), workers, {name: _fingerprint(value) for name, value in settings.items()}
    latest = _latest
    if latest is None or latest[0] != key:
        latest = _latest = key, settings, _KeptEngine(workers, settings)
    return latest[2]


def _fingerprint(setting: object) -> object:
    """Objects are compared by identity, as they may be arrays. `_latest` keeps them, and so their identities."""
    if type(setting) is tuple:
        return [_fingerprint(each) for each in setting]
    return type(setting), setting if isinstance(setting, int | float | str) else id(setting)


def _run(calls: Callable[[], Any]) -> Any:
    """Lives in this module so that a worker registers the backend, which a nested call may name."""
    return calls()


joblib.register_parallel_backend("mpqueue", MpqueueBackend)
