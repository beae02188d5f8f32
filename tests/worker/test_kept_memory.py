"""Workers keep the memory that jobs free, and give it back.

Each test goes by what is resident, in a program of its own: a fork of pytest would inherit holes in its heap.
"""

import ctypes.util
import os
import textwrap
from platform import libc_ver

import pytest

from mpqueue._worker.heap import _room
from tests.programs import forked_only, on_both_platforms

pytestmark = pytest.mark.skipif(
    libc_ver()[0] != "glibc" or _room() < 3 << 30, reason="it takes glibc, and plenty of memory"
)


@pytest.fixture
def run(programs):
    imports = "import multiprocessing, resource; from tests.worker.kept_memory import *\n"
    return lambda source, **options: programs.run(imports + textwrap.dedent(source), **options)


@on_both_platforms
def test_a_worker_keeps_what_a_job_has_freed_until_the_pool_idles(run):
    run("""
        with Pool(1) as pool:
            for _ in range(2):
                await_shrinking(*pool.submit(fill).result())
        assert not keeps()
    """)


@forked_only  # only a fork has the fake
@pytest.mark.parametrize(("free", "is_kept"), [(8000, True), (1100, False)])
def test_all_that_a_large_photo_takes_is_kept_if_that_is_a_small_part_of_what_is_free(run, free, is_kept):
    run(f"""
        def keeps_all():
            before = resident()
            assert [b"x" * BLOCK for _ in range(7)]
            return resident() - before > 6 * BLOCK

        fake_free_memory({free})
        with Pool(1) as pool:
            assert pool.submit(keeps_all).result() == {is_kept}
    """)


@on_both_platforms
def test_it_is_kept_whichever_thread_starts_the_pool(run):
    run("""
        from concurrent.futures import ThreadPoolExecutor

        def use_pool(_):
            all_have_arenas.wait()
            with one_at_a_time, Pool(1, max_tasks_per_child=1) as pool:
                return [pool.submit(keeps).result() for _ in range(2)]

        all_have_arenas, one_at_a_time = threading.Barrier(3), threading.Lock()
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(use_pool, range(3))) == [[True, True]] * 3
    """)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@forked_only  # that user may not be able to import from this Python
def test_a_worker_that_has_become_another_user_gives_it_back_too(run):
    run("""
        with Pool(1, initializer=os.setuid, initargs=[65534]) as pool:
            await_shrinking(*pool.submit(fill).result())
            assert pool.submit(keeps).result() and not pool.stats().restarts
    """)


def test_a_sparse_array_of_zeros_stays_sparse(run):
    run("""
        import numpy as np

        def sparse():
            before = resident()
            zeros = np.zeros(900 * MB, "uint8")
            zeros[0] = 1
            return resident() - before

        with Pool(1) as pool:
            assert pool.submit(keeps).result()
            assert max(pool.submit(sparse).result() for _ in range(3)) < 20 * MB
    """)


def test_it_goes_back_before_the_result_of_a_job_that_declared_memory(run):
    run("""
        with Pool(1) as pool:
            declared = pool.options(memory=BLOCK)
            for call in lambda: declared.submit(fill).result(), lambda: next(declared.map(fill, [0])):
                pid, size = call()
                assert resident(pid) < size
            jobs.eventually(lambda: not pool._engine._ring.words[mpqueue._channel.layout.DECLARED])
            (gate := jobs.Gate("gate")).block(pool, 1)  # so that the worker is not idle between the two
            first, second = pool.submit(fill), pool.submit(resident)
            gate.open()
            assert second.result() > first.result()[1]
    """)


def test_a_busy_worker_gives_it_back_while_free_memory_is_short(run):
    run("""
        def have_free(megabytes):
            fake_free_memory(megabytes)
            time.sleep(0.11)  # until the next look is due

        def leave_hole():
            block = b"x" * BLOCK
            held.append(b"x" * BLOCK)
            return resident() - BLOCK / 2

        held, short = [], (have_free, 400)
        fake_free_memory(4000)
        with Pool(1) as pool:
            calls = (leave_hole,), short, (resident,), (keeps,), short, (resident,), (keeps, 3 * BLOCK)
            futures = [pool.submit(*call) for call in (*calls, (have_free, 4000), (keeps,))]
            size, _, after, _, _, again, when_short, _, later = (future.result() for future in futures)
        assert after < size and again < size and not when_short and later, (size, after, again, when_short)
    """)


@forked_only  # only a fork has the fake
def test_the_free_memory_has_to_do_for_all_workers(run):
    run("""
        fake_free_memory(2500)
        with Pool(2) as two, Pool(3) as three:
            assert two.submit(keeps).result() and not three.submit(keeps).result()
    """)


CONTAINER = """
fake_system("/proc/self/cgroup", "0::/")
fake_system("/sys/fs/cgroup/memory.max", str(900 * MB))
fake_system("/sys/fs/cgroup/memory.current", "0")
"""
LIMIT = "1 << 40, resource.RLIM_INFINITY"


@pytest.mark.parametrize(
    ("before", "settings"),
    [
        ("", "keep_memory=False"),
        ("", "max_memory=1 << 40"),
        (CONTAINER, ""),
        (f"resource.setrlimit(resource.RLIMIT_AS, ({LIMIT}))", ""),
        (f"resource.setrlimit(resource.RLIMIT_DATA, ({LIMIT}))", ""),
        ("", f"initializer=lambda: resource.setrlimit(resource.RLIMIT_AS, ({LIMIT}))"),
        ("fake_system('/proc/sys/vm/overcommit_memory', '2')", ""),
        ("from mpqueue._worker import heap; heap.libc = object()", ""),
        ("os.environ['MALLOC_ARENA_MAX'] = '2'", ""),
        ("os.environ['GLIBC_TUNABLES'] = 'glibc.malloc.trim_threshold=0'", ""),
    ],
    ids=[
        "off",
        "max_memory",
        "container",
        "-v",
        "-d",
        "initializer",
        "overcommit",
        "libc",
        "variable",
        "tunable",
    ],
)
def test_nothing_is_kept_where_that_could_harm(run, platform, before, settings):
    if not platform.fork and ("fake_system" in before or "heap.libc" in before):
        pytest.skip("only a fork has the fake")
    run(f"{before}\nwith Pool(1, {settings}) as pool: assert not pool.submit(keeps).result()")


def test_another_allocator_is_left_alone(run):
    if not (library := ctypes.util.find_library("jemalloc") or ctypes.util.find_library("c_malloc_debug")):
        pytest.skip("no other allocator is installed")
    source = "from mpqueue._worker.heap import _is_plain_glibc; assert not _is_plain_glibc()"
    run(source, env={"LD_PRELOAD": library})


def test_processes_that_could_never_give_it_back_keep_nothing(run):
    run("""
        def in_a_child():
            with multiprocessing.get_context("fork").Pool(1) as inner:
                return inner.apply(keeps)

        with Pool(1) as pool:
            assert not pool.submit(in_a_child).result() and pool.submit(keeps).result()

        answer = Path("answer")
        with mpqueue.Service(lambda worker: (answer.write_text(str(keeps())), time.sleep(60)), 1):
            jobs.eventually(lambda: answer.exists() and answer.read_text())
        assert answer.read_text() == "False"
    """)
