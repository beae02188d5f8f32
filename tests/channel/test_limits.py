"""Under each `ulimit`, a pool works, or gives one clear error and leaves nothing behind."""

import os

import pytest

from tests.programs import forked_only, on_both_platforms

LIMIT = """
        import contextlib, gc, resource, psutil

        def limit(name, value):
            which = getattr(resource, f"RLIMIT_{name}")
            resource.setrlimit(which, (value, resource.getrlimit(which)[1]))

        def belongings():
            segments = [name for name in os.listdir("/dev/shm") if name.startswith(f"mpq-{os.getpid()}-")]
            return os.listdir("/dev/fd"), threading.enumerate(), psutil.Process().children(), segments

        def fail(size):
            raise ValueError("x" * size)

        def use(pool):
            for size in 1000, 300_000, 5 << 20:
                assert pool.submit(bytes, size).result(30) == bytes(size)
                assert pool.submit(len, bytes(size)).result(30) == size
                assert pool.submit(fail, size // 4).exception(30).args == ("x" * (size // 4),)
"""


@pytest.mark.parametrize("size", [100 << 30, 64 << 20])
def test_payloads_travel_under_a_limit_on_the_size_of_files(programs, size):
    source = f"""
        limit("FSIZE", {size})
        import numpy
        with Pool(2) as pool:
            use(pool)
            assert pool.submit(numpy.sum, pool.share(numpy.ones(100_000))).result(30) == 100_000
    """
    programs.run(LIMIT + source)


def test_payloads_travel_when_that_limit_is_set_after_the_pool_was_made(programs):
    source = """
        with Pool(1, initializer=limit, initargs=("FSIZE", 0)) as pool:
            pool.start()
            limit("FSIZE", 0)
            use(pool)
    """
    programs.run(LIMIT + source)


def test_a_payload_past_that_limit_fails_alone_and_names_it(programs):
    source = """
        limit("FSIZE", 64 << 20)
        with Pool(2) as pool:
            print(pool.submit(bytes, 40 << 20).exception(30))
            print(pool.submit(len, bytes(40 << 20)).exception(30))
            use(pool)
    """
    assert ["ulimit -f" in line for line in programs.run(LIMIT + source).splitlines()] == [True, True]


def test_results_wait_for_the_room_that_unread_ones_hold(programs):
    source = """
        limit("FSIZE", 8 << 20)
        with Pool(2) as pool:
            futures = [pool.submit(bytes, 600_000) for _ in range(100)]
            assert not any(future.exception(30) for future in futures)
    """
    programs.run(LIMIT + source)


def test_an_exception_with_no_room_stays_an_exception(programs):
    source = """
        def fail_with_a_long_traceback():
            raise KeyError("key") from ValueError("x" * (10 << 20))

        def fail_at_length():
            raise ValueError("é" * (10 << 20))

        limit("FSIZE", 8 << 20)
        with Pool(1) as pool:
            small, large = (pool.submit(job).exception(30) for job in (fail_with_a_long_traceback, fail_at_length))
        assert repr(small) == "KeyError('key')" and "no room" in str(small.__cause__)
        assert type(large) is mpqueue.RemoteError and str(large).startswith("ValueError: éé")
    """
    programs.run(LIMIT + source)


def test_a_limit_that_leaves_no_room_for_the_ring_is_one_error(programs):
    source = """
        limit("FSIZE", 0)
        before = belongings()
        try:
            Pool(2)
        except OSError as error:
            print(error)
        assert belongings() == before
    """
    assert "ulimit -f" in programs.run(LIMIT + source)


@on_both_platforms
def test_any_limit_on_open_files_is_enough_or_is_named(programs):
    source = """
        import logging
        logging.disable()  # with few descriptors, the pool says that it goes on with fewer workers
        Pool(1).shutdown()
        usual = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        os.dup2(os.pipe()[0], 100)
        before = belongings()
        for most in range(len(before[0]), 100):
            limit("NOFILE", most)
            try:
                with Pool(1) as pool:
                    use(pool)
                break
            except (OSError, mpqueue.WorkerCrashed) as error:
                assert "Too many open files" in str(error), error
            finally:
                limit("NOFILE", usual)
            assert belongings() == before
        print(most)
    """
    assert int(programs.run(LIMIT + source)) < 40


def test_a_pool_goes_on_while_the_program_is_out_of_descriptors(programs):
    source = """
        limit("NOFILE", 100)
        with contextlib.ExitStack() as files, Pool(1, max_memory=1 << 30) as pool:
            use(pool)
            with contextlib.suppress(OSError):
                while True:
                    files.callback(os.close, os.dup(0))
            assert type(pool.options(time_limit=0.1).submit(time.sleep, 60).exception(30)) is mpqueue.JobTimeout
            assert type(pool.submit(os._exit, 1).exception(30)) is mpqueue.WorkerCrashed
            use(pool)
    """
    programs.run(LIMIT + source)


@pytest.mark.skipif(os.getuid() != 0, reason="it takes a user who has no other processes")
@forked_only  # that user may not run this Python
def test_any_limit_on_processes_is_enough_or_is_named(programs):
    source = """
        with Pool(1) as pool:  # another user may not be able to import what this needs
            use(pool)
        os.chdir("/")
        os.setuid(3_000_000 + os.getpid())
        before = belongings()
        for most in range(1, 20):
            limit("NPROC", most)
            try:
                with Pool(1) as pool:
                    print(pool.submit(abs, -most).result(30))
                break
            except (BlockingIOError, RuntimeError, mpqueue.WorkerCrashed) as error:
                assert "ulimit -u" in f"{error} {getattr(error, '__notes__', '')}", error
            assert belongings() == before
    """
    assert int(programs.run(LIMIT + source)) > 1


def test_past_payloads_take_no_addresses_under_a_limit_on_them(programs):
    source = """
        import numpy

        def addresses():
            return psutil.Process().memory_info().vms

        mpqueue._engine.scheduler._PARK_AFTER = 1000  # An idle pool would give them back in any case.
        limit("AS", 64 << 30)
        with Pool(1) as pool:
            use(pool)
            pool.submit(numpy.any, 0).result(30)  # a fresh worker imports it
            before = addresses(), pool.submit(addresses).result(30)
            assert len(pool.submit(bytes.upper, bytes(70 << 20)).result(30)) == 70 << 20
            assert not pool.submit(numpy.any, pool.share(shape=70 << 20, dtype="B")).result(30)
            gc.collect()
            # The scheduler may still be at the end of the step in which it had them.
            jobs.eventually(lambda: addresses() - before[0] < 60 << 20)
            assert pool.submit(addresses).result(30) - before[1] < 60 << 20
    """
    # One arena of `malloc`, which a thread may make at any time, would take 64 MB too.
    programs.run(LIMIT + source, env={"MALLOC_ARENA_MAX": "1"})
