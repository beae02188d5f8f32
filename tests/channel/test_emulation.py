"""QEMU's user emulation, which is how Docker runs an image of another architecture."""

import os
import shutil

import pytest

from mpqueue._channel import lock

QEMU = shutil.which(f"qemu-{os.uname().machine}")


def test_robust_mutexes_are_found_to_work_on_a_real_kernel():
    assert lock.robust_mutexes_work()


@pytest.mark.skipif(not QEMU, reason="qemu-user is not installed")
def test_a_pool_under_emulation_outlives_a_worker_that_dies_inside_the_lock(programs):
    source = """
        def die_inside_the_lock():
            with mpqueue._worker.context.state.ring.lock.held():
                os.kill(os.getpid(), signal.SIGKILL)

        with Pool(1) as pool:
            print(pool.submit(pow, 2, 3).result(30))
            print(type(pool.submit(die_inside_the_lock).exception(30)).__name__)
            print(len(pool.submit(bytes, 1 << 20).result(30)))
    """
    assert programs.run(source, through=[QEMU]).split() == ["8", "WorkerCrashed", str(1 << 20)]
