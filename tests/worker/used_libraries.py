"""The caller uses a library's threads, and then jobs do. The argument names one of the functions here."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import mpqueue._engine.processes.deadlock
import mpqueue._state.forking.threads
from mpqueue import Pool

mpqueue._engine.processes.deadlock.PATIENCE = 2
# A thread that waits for a core looks like one in a native call.
mpqueue._state.forking.threads.PATIENCE = 60


def check(job):
    """Forked workers give what the plain call gives, whether or not the pool follows, and the caller goes on."""
    global JOB
    JOB, expected = job, job()
    for follow in True, False:
        with Pool(2, follow=follow, max_tasks_per_child=2) as pool:
            assert [each.result() for each in [pool.submit(run_job) for _ in range(5)]] == [expected] * 5
            assert not hasattr(pool.submit(int, "x").exception(), "__notes__"), "the pool is fresh"
    assert job() == expected


def run_job():
    return JOB()


def executor():
    local = threading.local()
    with ThreadPoolExecutor(2, initializer=setattr, initargs=(local, "mark", 7)) as threads:
        check(lambda: list(threads.map(lambda n: n + local.mark, range(9))))


def executor_whose_thread_forks():
    with ThreadPoolExecutor(2) as threads:
        threads.submit(check, lambda: threads.submit(abs, -1).result()).result()


def busy_executor():
    """The work that waits in the caller is not done again in workers."""
    global THREADS
    release, THREADS = threading.Event(), ThreadPoolExecutor(1)
    THREADS.submit(release.wait), THREADS.submit(os.mkdir, "waiting")
    try:
        with Pool(1) as pool:
            assert pool.submit(lambda: THREADS.submit(os.listdir).result(10)).result() == []
    finally:
        release.set()


def thread_pool():
    with ThreadPool(2) as threads:
        check(lambda: (threads.map(abs, range(-5, 0)), list(threads.imap(str, "ab")), threads.apply(int)))


def dask():
    import dask.array

    check(lambda: int(dask.array.arange(100, chunks=10).sum().compute()))


def xarray():
    import xarray

    chunked = xarray.DataArray(range(100), dims="x").chunk(x=10)
    check(lambda: float(chunked.mean()))


def tokenizers():
    import tokenizers

    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1
    check(lambda: [list(each.ids) for each in tokenizer.encode_batch(["a b c " * 200] * 500)])


def rasterio():
    import numpy as np
    import rasterio

    def write(path):
        layout = {"width": 1024, "height": 1024, "count": 1, "transform": rasterio.Affine.scale(2)}
        with rasterio.open(
            path, "w", dtype="uint8", tiled=True, compress="lzw", num_threads=2, **layout
        ) as file:
            file.write(np.ones((1, 1024, 1024), "u1"))
        return os.path.getsize(path)

    global HELD
    write("held.tif")
    with rasterio.open("held.tif", num_threads=2) as HELD:
        HELD.read(window=((0, 512), (0, 512)))
        with Pool(1) as pool:
            assert pool.submit(lambda: int(HELD.read().sum())).result() == 1024 * 1024
        check(lambda: write(f"{os.getpid()}.tif"))


globals()[sys.argv[1]]()
print("all held")
