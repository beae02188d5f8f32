"""What must hold on a host that punches no holes, has no leases, and cannot tell which pages are shared."""

import os
import time

import joblib
import numpy as np

import mpqueue
import mpqueue.integrations.joblib
from mpqueue._channel.files import has_leases
from mpqueue._engine import scheduler

MB = 1 << 20


def stored(engine):
    """The megabytes in the pool's files. gVisor reports a sparse file's length, but its total is right."""
    if mpqueue._channel.segment.LINUX:
        with open("/proc/meminfo") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith("Cached:")) // 1024
    return sum(os.fstat(fd).st_blocks for fd in engine.caller_state.arena.files) * 512 // MB


def hold(array, megabytes, seconds):
    own = np.ones(megabytes * MB, "u1")
    total = int(array.sum())
    time.sleep(seconds)
    return total + int(own[0])


assert not has_leases()
inherited = np.ones(150 * MB, "u1")
with mpqueue.Pool(1, max_memory=100 * MB) as pool:
    shared = pool.share(inherited)
    assert pool.submit(hold, shared, 10, 0.3).result() == 150 * MB + 1
    assert "max_memory" in str(pool.submit(hold, shared, 150, 60).exception())
del shared, inherited, pool

with mpqueue.Pool(2) as pool:
    shared = pool.share([1, 2])
    pool.submit(abs, 1).result()
    before = stored(pool._engine)
    frames = [np.full(20 * MB, number, "u1") for number in range(6)]
    for _ in range(2):
        usual, scheduler._PARK_AFTER = scheduler._PARK_AFTER, 1000  # or a stall would make the pool idle
        assert [frame[-1] for frame in pool.map(np.copy, frames)] == list(range(6))
        assert pool.submit(lambda: shared.sum()).result() == 3
        assert stored(pool._engine) > before + 40
        scheduler._PARK_AFTER = usual
        deadline = time.monotonic() + 20
        while stored(pool._engine) > before + 20:
            assert time.monotonic() < deadline, "an idle pool keeps its memory"
            time.sleep(0.05)

with joblib.parallel_config(backend="mpqueue", n_jobs=2):
    for _ in range(3):
        kinds = joblib.Parallel()(joblib.delayed(lambda a: (type(a), a[-1]))(frame) for frame in frames)
        assert kinds == [(np.memmap, number) for number in range(6)]
assert mpqueue.integrations.joblib._latest[2].engine.caller_state.arrays.heap.is_empty()
print("all held")
