"""What must hold on AWS Lambda: no /dev/fd, no /dev/shm, and nowhere to write but the temporary folder."""

import contextlib
import multiprocessing
import os

import numpy as np

import mpqueue
from mpqueue.integrations.multiprocessing import Pool

assert not os.path.exists("/dev/fd") and not os.path.exists("/dev/shm") and not os.access(".", os.W_OK)
with contextlib.suppress(OSError):
    multiprocessing.Lock()
    raise AssertionError("the standard pools cannot run there")

os.chdir(os.environ["TMPDIR"])
SCALE = 2


def scaled(number):
    with open("calls", "a") as calls:
        calls.write(".")
    return number * SCALE


def fill(array, value):
    array[:] = value


for context in None, multiprocessing.get_context("spawn"):
    with mpqueue.Pool(2, context) as pool:
        assert pool.submit(np.negative, np.ones(1 << 20)).result().sum() == -(1 << 20)
        pool.submit(fill, shared := pool.share(np.zeros(1 << 20)), 3).result()
        assert shared.min() == 3
        assert isinstance(pool.submit(os._exit, 1).exception(), mpqueue.WorkerCrashed)
        assert list(pool.map(scaled, range(5), checkpoint="scaled.ckpt")) == [0, 2, 4, 6, 8]
        mapped = np.memmap("mapped", "u1", "w+", shape=10)
        pool.submit(fill, mapped, 5).result()
        assert mapped.min() == 5
assert os.path.getsize("calls") == 5

with Pool(2) as pool:
    assert pool.map(scaled, range(3)) == [0, 2, 4] and pool.apply_async(scaled, (4,)).get() == 8
    assert sorted(pool.imap_unordered(scaled, iter([1, 2]))) == [2, 4]
assert sorted(os.listdir()) == ["calls", "mapped", "scaled.ckpt"]
print("all held")
