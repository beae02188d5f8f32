"""What jobs find around them: output, logging, descriptors, random streams, threads, limits."""

import logging
import os
import subprocess

import psutil
import pytest

from mpqueue._engine.cpus import usable_cpus
from tests import jobs
from tests.programs import EXHAUSTIVE, on_both_platforms


@pytest.mark.parametrize("env", [{}, {"PYTHONUNBUFFERED": "1"}])
def test_every_printed_line_appears_once_and_whole_even_before_a_crash(programs, env):
    out = programs.run(
        """
        print("before")
        with Pool(2) as pool:
            list(pool.map(lambda n: print("line", n), range(2000)))
            pool.submit(lambda: print("last words") or jobs.segfault()).exception()
            assert pool.submit(lambda: sys.stdin.read()).result() == ""
        """,
        env=env,
    )
    assert sorted(out.splitlines()) == sorted(["before", "last words", *(f"line {n}" for n in range(2000))])


def test_output_follows_a_redirected_stream(make_pool, capsys):
    pool = make_pool()
    pool.submit(print, "é" * 5000).result()
    assert capsys.readouterr().out == "é" * 5000 + "\n"


def log_things(_=None):
    logging.getLogger("photos").debug("too low")
    logging.getLogger("photos").info("%s of %d", "one", 2, extra={"where": os.path})
    try:
        divmod(1, 0)
    except ZeroDivisionError:
        logging.exception("x" * 3000)


@on_both_platforms
def test_log_records_reach_the_callers_handlers_before_the_result(make_pool, caplog):
    caplog.set_level(logging.INFO, "photos")
    pool = make_pool()
    for run in (lambda: pool.submit(log_things).result()), (lambda: list(pool.map(log_things, [1]))):
        caplog.clear()
        run()
        assert caplog.messages == ["one of 2", "x" * 3000] and "ZeroDivisionError" in caplog.text


def test_a_handler_that_a_module_adds_on_import_gets_each_record_once(programs):
    (programs.folder / "work.py").write_text(
        "import logging\nlog = logging.getLogger('work')\nlog.addHandler(logging.FileHandler('log'))\n"
        "log.setLevel('ERROR')\nlog.propagate = False\ndef job(): log.info('hello')\n"
    )
    programs.run("""
        import work
        work.log.setLevel("INFO")
        with Pool(1) as pool:
            pool.submit(work.job)
    """)
    assert jobs.notes(programs.folder / "log") == ["hello"]


def test_an_initializer_may_set_logging_up_when_the_caller_has_not(programs):
    programs.run("""
        import logging
        with Pool(1, initializer=lambda: logging.basicConfig(filename="log", level="INFO")) as pool:
            pool.submit(logging.info, "hello")
    """)
    assert jobs.notes(programs.folder / "log") == ["INFO:root:hello"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_objects_can_be_initargs(programs, method):
    programs.run(f"""
        import multiprocessing
        context = multiprocessing.get_context("{method}")
        queue, lock, value, (ours, theirs) = context.Queue(), context.Lock(), context.Value("i"), context.Pipe()
        def setup(*objects):
            global OBJECTS
            OBJECTS = objects
        def job(n):
            queue, lock, value, link = OBJECTS
            with lock:
                value.value += n
                link.send(n)
            queue.put(n)
        with Pool(2, initializer=setup, initargs=(queue, lock, value, theirs)) as pool:
            list(pool.map(job, range(10)))
        assert sorted(queue.get() for _ in range(10)) == sorted(ours.recv() for _ in range(10)) == list(range(10))
        assert value.value == 45
    """)


@on_both_platforms
def test_a_global_queue_file_or_socket_works_or_fails_but_loses_nothing(programs):
    programs.run("""
        import multiprocessing, socket
        context = multiprocessing.get_context("fork")
        QUEUE, SIMPLE, FILE = context.Queue(), context.SimpleQueue(), open("f", "w")
        OURS, THEIRS = socket.socketpair()
        FILE.write("caller ")
        with Pool(1) as pool:
            outcomes = [
                (pool.submit(lambda: QUEUE.put("x")), QUEUE.get),
                (pool.submit(lambda: SIMPLE.put("x")), SIMPLE.get),
                (pool.submit(lambda: THEIRS.sendall(b"x")), lambda: OURS.recv(1).decode()),
                (pool.submit(lambda: FILE.write("x")), lambda: jobs.notes("f")[0].removeprefix("caller ")),
            ]
        for future, read in outcomes:
            assert future.exception() or read() == "x"
        if mpqueue._engine.processes.launch.CAN_FORK:
            assert [bool(f.exception()) for f, _ in outcomes] == [0, 0, 1, 0]
        OURS.close(), THEIRS.close(), FILE.close()
        if sharer := sys.modules.get("multiprocessing.resource_sharer"):
            sharer.stop()
    """)


def test_the_callers_pipes_and_sockets_close_when_it_closes_them(programs):
    programs.run("""
        import socket
        address = f"\\0mpqueue-test-{os.getpid()}"  # Like a port, it is free once closed; but nobody else takes it.
        server = socket.create_server(address, family=socket.AF_UNIX)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat, Pool(2) as pool, Pool(1) as other:
            pool.submit(abs, 1).result(), other.submit(abs, 1).result()
            cat.stdin.close(), server.close()
            assert cat.wait(20) == 0
            socket.create_server(address, family=socket.AF_UNIX).close()
    """)


def test_random_streams_differ_between_workers_unless_the_initializer_seeds_them(programs):
    programs.run("""
        import numpy as np
        from random import random, seed
        seed(1), np.random.seed(1)
        def draw(_): return random(), np.random.rand()
        with Pool(2, max_tasks_per_child=1) as pool:
            assert [len(set(column)) for column in zip(*pool.map(draw, range(6)))] == [6, 6]
        with Pool(2, max_tasks_per_child=1, initializer=lambda: (seed(1), np.random.seed(1))) as pool:
            assert set(pool.map(draw, range(3))) == {draw(0)}
    """)


@pytest.mark.parametrize(
    ("settings", "env", "expected"),
    [("", {}, 1), ("threads_per_worker=2", {"OMP_NUM_THREADS": "1"}, 2), ("", {"OMP_NUM_THREADS": "2"}, 2)],
)
def test_workers_do_not_oversubscribe_unless_told_to(programs, settings, env, expected):
    out = programs.run(
        f"""
        import numpy as np, threadpoolctl
        np.ones((300, 300)) @ np.ones((300, 300))
        def job():
            np.ones((300, 300)) @ np.ones((300, 300))
            return max(library["num_threads"] for library in threadpoolctl.threadpool_info())
        with Pool({settings}) as pool:
            print(pool.submit(job).result())
        """,
        env=env,
    )
    assert int(out) == min(expected, usable_cpus())


def test_opencv_may_have_been_used_before(programs):
    programs.run("""
        import cv2, numpy as np
        def blur(_): return cv2.GaussianBlur(np.ones((1500, 1500), "f4"), (31, 31), 0).shape, cv2.getNumThreads()
        for _ in range(2):
            with Pool() as pool:
                assert set(pool.map(blur, range(4))) == {((1500, 1500), 1)}
            blur(0)
    """)


def test_the_default_worker_count_follows_affinity(programs):
    programs.run("""
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with Pool() as pool:
            assert len(pool.workers()) == 1
    """)


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_the_default_worker_count_follows_a_containers_quota(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cpus(str(tmp_path)) == expected


@pytest.mark.parametrize("size", ["64m", *["4k"] * EXHAUSTIVE])
def test_a_small_or_full_dev_shm_only_slows_things_down(programs, size):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*own_mounts, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    programs.run(
        """
        import numpy as np
        big = np.arange(100 << 20, dtype=np.uint8)
        with Pool(2) as pool:
            assert all(np.array_equal(each, big) for each in pool.map(jobs.echo, [big] * 3))
            shared = pool.share(shape=100 << 20, dtype="u1")
            pool.submit(np.copyto, shared, 7).result()
            assert shared.min() == 7
        """,
        through=[*own_mounts, "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "sh"],
    )


def test_waiting_arguments_spill_to_disk(programs):
    programs.run("""
        import psutil
        mpqueue._channel.arena.IN_USE = 16 << 20
        with Pool(1) as pool:
            gate = jobs.Gate("gate")
            gate.block(pool, 1)
            before = psutil.Process().memory_info().rss
            futures = [pool.submit(lambda data: data[-1], bytes([n]) * (1 << 20)) for n in range(200)]
            in_memory = os.fstat(pool._engine.caller_state.arena.files[0]).st_blocks * 512
            assert in_memory + psutil.Process().memory_info().rss - before < 40 << 20
            gate.open()
            assert [future.result() for future in futures] == list(range(200))
    """)


def test_workers_are_recognisable_in_ps(make_pool):
    pool = make_pool(1, name="photos")
    pool.submit(abs, 1).result()
    worker = psutil.Process(pool.workers()[0].pid)
    assert worker.name() == "mpqueue-w0" and " ".join(worker.cmdline()).startswith("mpqueue worker 0")


def test_importing_loads_no_heavy_library(programs):
    programs.run(
        "assert not {'click', 'rich', 'yaml', 'redis', 'numpy', 'asyncio', 'psutil'} & set(sys.modules)"
    )


def test_a_job_may_use_the_callers_shared_memory_by_name(programs):
    programs.run("""
        from multiprocessing.shared_memory import SharedMemory
        with Pool(1) as pool:
            memory = SharedMemory(create=True, size=1)
            pool.submit(lambda name: SharedMemory(name).close(), memory.name).result()
        time.sleep(0.3)  # a tracker of the worker's own would have unlinked it by now
        memory.close(), memory.unlink()
    """)


def test_logging_that_is_set_up_in_a_worker_handles_each_record_once(programs):
    programs.run("""
        import logging
        with Pool(1, initializer=lambda: logging.getLogger("app").addHandler(logging.FileHandler("app"))) as pool:
            pool.submit(lambda: logging.getLogger("app").warning("first"))
            pool.submit(lambda: logging.basicConfig(filename="root") or logging.warning("second"))
    """)
    assert [jobs.notes(programs.folder / name) for name in ("app", "root")] == [
        ["first"],
        ["WARNING:root:second"],
    ]


def test_a_maps_function_may_hold_a_connection(programs):
    programs.run("""
        import functools, multiprocessing
        ours, theirs = multiprocessing.Pipe()
        with Pool(2) as pool:
            list(pool.map(functools.partial(lambda link, n: link.send(n), theirs), range(20)))
        assert sorted(ours.recv() for _ in range(20)) == list(range(20))
        multiprocessing.resource_sharer.stop()
    """)
