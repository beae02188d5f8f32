"""The template is a fork wherever it can be, and what the fork inherits is made safe."""

import textwrap

import pytest

from tests.programs import EXHAUSTIVE, Platform

HELPERS = """
import multiprocessing
os.path.MARK = True
mpqueue._state.forking.threads.PATIENCE = 60  # A thread that waits for a core looks like one in a native call.
def is_fork(**settings):
    with Pool(1, **settings) as pool:
        return pool.submit(lambda: hasattr(os.path, "MARK")).result()
def in_thread(target, *args, name=None):
    threading.Thread(target=target, args=args, name=name, daemon=True).start()
def in_worker(fn, *args, **settings):
    with Pool(1, **settings) as pool:
        return pool.options(time_limit=30).submit(fn, *args).result()
"""


@pytest.fixture
def platform():
    return Platform(robust=True, fork=True)


@pytest.fixture
def run(programs):
    return lambda source, **options: programs.run(HELPERS + textwrap.dedent(source), **options)


def test_other_threads_do_not_rule_out_a_fork(run):
    run("""
        import _thread, io, tqdm
        in_thread(time.sleep, 1000)
        _thread.start_new_thread(time.sleep, (1000,))
        list(tqdm.tqdm(range(3), file=io.StringIO()))
        assert is_fork() and not is_fork(mp_context=multiprocessing.get_context("spawn"))
    """)


def test_opencv_and_openmp_keep_their_threads_on_both_sides_of_a_fork(run):
    run("""
        import cv2, numpy as np
        from sklearn.cluster import KMeans
        def work():
            cv2.GaussianBlur(np.ones((900, 900), "f4"), (15, 15), 0)
            KMeans(2, n_init=1).fit(np.random.rand(2000, 2))
            return cv2.getNumThreads(), hasattr(os.path, "MARK")
        cv2.setNumThreads(3)
        assert [work(), in_worker(work, threads_per_worker=2), work()] == [(3, True), (2, True), (3, True)]
    """)


def test_polars_rules_out_a_fork_once_it_has_run_and_the_log_and_errors_say_so(run):
    _, log = run(
        """
        import logging, polars
        logging.basicConfig(level="INFO")
        def query(): return len(polars.DataFrame({"a": range(50_000)}).sort("a").group_by("a").len())
        assert is_fork()
        with Pool(1) as pool:
            assert not hasattr(pool.submit(int, "x").exception(), "__notes__")
        assert query() == in_worker(query)
        with Pool(1) as pool:
            [note] = pool.submit(int, "x").exception().__notes__
        assert "fresh interpreter" in note and "polars" in note
        """,
        noisy=True,
    )
    assert [line.startswith("INFO") and "polars" in line for line in log.splitlines()] == [True, True]


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        ("HELD = threading.Timer(99, print); HELD.daemon = True; HELD.start()", "a live thread"),
        ("class HELD: work = [Future()]", "a future that is not done"),
        ("USED = ThreadPoolExecutor(); DONE = USED.submit(int); DONE.result()", None),
        ("HELD = asyncio.new_event_loop(); keep_running(HELD)", "a running event loop"),
        ("HELD = types.SimpleNamespace(rows=queue.Queue())", "a queue"),
        ("IDLE = ThreadPoolExecutor(), threading.Thread(), threading.main_thread(), mpqueue.Pool", None),
        ("RECORDS = queue.Queue(); logging.root.addHandler(logging.handlers.QueueHandler(RECORDS))\n"
         "LISTENER = logging.handlers.QueueListener(RECORDS); LISTENER.start()", None),
        ("import urllib3; CONNECTIONS = urllib3.HTTPConnectionPool('localhost')", None),
    ],
)  # fmt: skip
def test_a_module_that_needs_a_thread_of_the_caller_is_imported_again(programs, run, module, reason):
    (programs.folder / "own.py").write_text(
        "import asyncio, logging.handlers, mpqueue, queue, threading, types\n"
        "from concurrent.futures import Future, ThreadPoolExecutor\n"
        "def keep_running(loop):\n"
        "    threading.Thread(target=loop.run_forever, daemon=True).start()\n"
        "    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()\n" + module
    )
    out = run("""
        import own
        in_thread(time.sleep, 1000)
        with Pool(1) as pool:
            print(getattr(pool.submit(int, "x").exception(), "__notes__", "forked"))
    """)
    assert f"own.HELD holds {reason}" in out if reason else out == "forked\n"


def test_locks_that_any_thread_held_at_the_fork_are_free_in_workers(run):
    run("""
        def make():
            return [threading.Lock(), threading.RLock(), threading.Condition(), threading.BoundedSemaphore()]
        MINE, THEIRS, EVENT, held = make(), make(), threading.Event(), threading.Event()
        def hold():
            [lock.acquire() for lock in (*THEIRS, EVENT._cond)]
            held.set()
            time.sleep(1000)
        def job():
            taken = []
            thread = threading.Thread(target=lambda: taken.extend(lock.acquire(False) for lock in MINE + THEIRS))
            thread.start(), thread.join(), EVENT.set()
            return taken
        [lock.acquire() for lock in MINE]
        in_thread(hold), held.wait()
        assert in_worker(job) == [True] * 8 and MINE[0].locked()
    """)


def test_a_job_can_import_a_library_that_another_thread_was_importing(programs, run):
    (folder := programs.folder / "site-packages").mkdir()
    (folder / "slow.py").write_text(
        "import __main__, os\nif os.getpid() == __main__.CALLER: __main__.begun.set(), __main__.done.wait()\nVALUE = 1"
    )
    run("""
        sys.path.append(os.path.abspath("site-packages"))
        CALLER, begun, done = os.getpid(), threading.Event(), threading.Event()
        mpqueue._worker.locks._IMPORT_PATIENCE = 0.01
        in_thread(__import__, "slow"), begun.wait()
        assert in_worker(lambda: __import__("slow").VALUE) == 1
    """)


def test_a_fork_beside_a_thread_that_prints_logs_and_draws_loses_and_repeats_nothing(programs, run):
    pools = 15 if EXHAUSTIVE else 4
    out = run(
        f"POOLS = {pools}\n"
        + textwrap.dedent("""
        import io, itertools, logging, tqdm
        OUT, FILE, stop = sys.stdout, open("file", "w"), threading.Event()
        logging.basicConfig(filename="log", format="%(message)s")
        def say(line):
            OUT.write(f"{line}\\n"), FILE.write(f"{line}\\n"), logging.warning(line)
            OUT.flush(), tqdm.tqdm.write("", file=io.StringIO())
        def chatter():
            for n in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
                say(f"thread-{n}")
        sys.setswitchinterval(1e-5)
        (thread := threading.Thread(target=chatter)).start()
        try:
            for n in range(POOLS):
                in_worker(say, f"job-{n}")
        finally:
            stop.set(), thread.join(), FILE.close()
    """)
    )
    for text in out, *((programs.folder / name).read_text() for name in ("file", "log")):
        lines = text.split()
        assert len(lines) == len(set(lines)) and {f"job-{n}" for n in range(pools)} <= set(lines)


def test_a_worker_that_dies_while_it_draws_a_bar_does_not_stop_the_callers(run):
    run("""
        import tqdm
        lock = tqdm.tqdm.get_lock()
        with Pool(1) as pool:
            assert pool.submit(lambda: (tqdm.tqdm.get_lock().acquire(), os._exit(1))).exception()
        assert lock.mp_lock.acquire(False)
    """)


def test_a_job_may_run_an_event_loop_though_the_caller_forked_inside_one(run):
    run("""
        import asyncio
        async def inner(): return await asyncio.to_thread(len, asyncio.all_tasks())
        def job(): return asyncio._get_running_loop(), asyncio.run(inner())
        async def main():
            assert in_worker(job) == await asyncio.to_thread(in_worker, job) == (None, 1)
        asyncio.run(main())
    """)


STUCK = """
    mpqueue._engine.processes.deadlock.PATIENCE = 0.3
    mpqueue._engine.processes.watchdog._STACK_WAIT = mpqueue._engine.processes.stack_file._GIVE_UP_AFTER = 60
    READY = threading.Event()
    def await_helper(): READY.wait()
"""


def test_a_job_that_waits_for_a_thread_left_behind_fails_with_its_stack(run):
    run(
        STUCK
        + """
    in_thread(time.sleep, 1000, name="helper")
    with Pool(1) as pool:
        message = str(pool.submit(await_helper).exception())
        assert all(part in message for part in ("in await_helper", "'helper'", "mp_context")), message
        first, stuck, last = pool.map(lambda n: n or await_helper(), [1, 0, 2], errors="return")
        assert (first, last) == (1, 2) and "is stuck" in str(stuck.error)
    with Pool(1, initializer=await_helper) as pool:
        assert "in await_helper" in str(pool.submit(int).exception())
    """
    )


def test_a_wait_that_can_end_is_left_alone(run):
    run(
        STUCK
        + """
    def woken():
        threading.Timer(1, READY.set).start()
        READY.wait()
    SHARED = multiprocessing.get_context("fork").Semaphore(0)
    with Pool(1) as alone:
        no_thread_was_left = alone.submit(await_helper)
        in_thread(time.sleep, 1000)
        service = mpqueue.Service(lambda *_: (os.mkdir(f"start-{os.getpid()}"), await_helper()), 1)
        service.start()
        jobs.eventually(lambda: any(name.startswith("start-") for name in os.listdir()))
        with Pool(3) as pool:
            waits = [pool.submit(lambda: SHARED.acquire()), pool.submit(woken), pool.submit(lambda: READY.wait(1))]
            waits[1].result(), SHARED.release()
        assert [each.exception() for each in waits] == [None] * 3 and no_thread_was_left.kill()
        assert sum(name.startswith("start-") for name in os.listdir()) == 1
        service.stop()
    """
    )


def test_each_worker_reads_an_open_file_from_where_the_caller_was(run):
    run("""
        with open("numbers", "wb") as file:
            file.write(bytes(range(200)))
        FD = os.open("numbers", os.O_RDONLY)
        os.read(FD, 5), os.unlink("numbers")
        with Pool(2, max_tasks_per_child=1) as pool:
            futures = [pool.submit(os.read, FD, 2) for _ in range(4)]
            assert os.read(FD, 1) == b"\\5"
        assert {future.result() for future in futures} == {b"\\5\\6"} and os.read(FD, 1) == b"\\6"
    """)


def test_jobs_read_archives_that_the_caller_opened(run):
    run("""
        import pathlib, tarfile, zipfile, zlib
        with zipfile.ZipFile("a.zip", "w") as zipped, tarfile.open("a.tar.gz", "w:gz") as tarred:
            for name in map(str, range(40)):
                pathlib.Path(name).write_bytes(os.urandom(30_000))
                zipped.write(name), tarred.add(name)
        def read(name): return zlib.crc32(ZIP.read(name)), zlib.crc32(TAR.extractfile(name).read())
        with zipfile.ZipFile("a.zip") as ZIP, tarfile.open("a.tar.gz") as TAR, Pool(3) as pool:
            assert list(pool.map(read, ZIP.namelist(), chunksize=1)) == list(map(read, ZIP.namelist()))
    """)


def test_jobs_read_videos_that_the_caller_opened_and_began_to_decode(run):
    run("""
        import cv2, numpy as np, shutil, zlib
        from mpqueue._state.libraries.threaded import needs_callers_thread
        def film(path, codec):
            writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*codec), 25, (128, 96))
            for _ in range(40):
                writer.write(np.random.randint(0, 255, (96, 128, 3), "u1"))
            writer.release()
            return cv2.VideoCapture(path, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 2])
        VIDEOS = [film("a.avi", "MJPG"), film("b.mp4", "mp4v")]
        def next_frames(): return [zlib.crc32(video.read()[1]) for video in VIDEOS]
        def frames(n): return [video.set(cv2.CAP_PROP_POS_FRAMES, n) for video in VIDEOS], next_frames()
        frames(20)
        assert in_worker(next_frames) == next_frames()
        with Pool(3) as pool:
            assert list(pool.map(frames, range(40), chunksize=1)) == list(map(frames, range(40)))
        twin = cv2.VideoCapture(shutil.copy("b.mp4", "c.mp4"))
        assert "a video" in needs_callers_thread(VIDEOS[1])
    """)


def test_what_finished_jobs_wrote_to_a_held_file_is_there_once_even_after_a_crash(programs, run):
    (programs.folder / "own.py").write_text(
        "import csv\nclass Report:\n    file = open('rows', 'w')\n    rows = csv.writer(file)\n"
    )
    run("""
        from own import Report
        Report.rows.writerow(["head"])
        with Pool(2) as pool:
            list(pool.map(lambda n: Report.rows.writerow([n]), range(5)))
            pool.submit(jobs.segfault).exception()
        Report.file.close()
    """)
    assert sorted((programs.folder / "rows").read_text().split()) == [*"01234", "head"]


def test_a_write_to_a_pipe_that_stays_with_the_caller_is_reported(run):
    _, log = run(
        """
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as CAT:
            in_worker(lambda: CAT.stdin.write(b"x"))
        """,
        noisy=True,
    )
    assert "is lost" in log


def test_workers_inherit_no_connection_to_a_store(run):
    run("""
        def held(): return [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
        with mpqueue.JobQueue("jobs.db") as store:
            store.push("t")
            assert "jobs.db" in str(held()) and "jobs.db" not in str(in_worker(held))
            assert store.stats().todo == 1
    """)


def test_queues_proxies_and_shared_buffers_work_wherever_they_are_held(programs, run):
    run("""
        import loguru, types
        context = multiprocessing.get_context("fork")
        loguru.logger.remove(), loguru.logger.add("log", format="{message}", enqueue=True, context=context)
        with context.Manager() as manager:
            HELD = types.SimpleNamespace(queue=context.SimpleQueue(), seen=manager.list([9]))
            HELD.raw = context.RawArray("i", 4)
            def job(n):
                HELD.queue.put(n), HELD.seen.append(n), loguru.logger.info(n)
                HELD.raw[n] = n
            len(HELD.seen)
            with Pool(2) as pool:
                list(pool.map(job, range(4)))
            assert sorted(HELD.queue.get() for _ in range(4)) == sorted(HELD.seen[1:]) == HELD.raw[:] == [0, 1, 2, 3]
        loguru.logger.remove()
    """)
    assert sorted((programs.folder / "log").read_text().split()) == [*"0123"]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_keep_the_scripts_signal_handlers_and_start_method(run, method):
    run(f"""
        SEEN = []
        def note(signum, frame): SEEN.append(signum)
        def job():
            for signum in signal.SIGALRM, signal.SIGUSR1, signal.SIGTERM:
                signal.raise_signal(signum)
            return SEEN, multiprocessing.get_start_method()
        for signum in signal.SIGALRM, signal.SIGUSR1, signal.SIGTERM:
            signal.signal(signum, note)
        multiprocessing.set_start_method("forkserver")
        found = in_worker(job, mp_context=multiprocessing.get_context("{method}"))
        assert found == ([signal.SIGALRM, signal.SIGUSR1], "forkserver") and not SEEN
    """)


def test_a_handler_that_cannot_reach_a_fresh_worker_fails_only_the_job_that_needs_it(run):
    run("""
        LINES = (line for line in "ab")
        signal.signal(signal.SIGUSR1, lambda *_, lines=LINES: next(lines))
        signal.signal(signal.SIGUSR2, lambda *_: next(LINES))
        with Pool(1, multiprocessing.get_context("spawn")) as pool:
            assert not pool.submit(lambda: hasattr(os.path, "MARK")).result()
            assert "could not be sent" in str(pool.submit(signal.raise_signal, signal.SIGUSR1).exception())
            assert "LINES" in str(pool.submit(signal.raise_signal, signal.SIGUSR2).exception())
    """)


def test_a_job_may_start_processes_though_the_caller_has_a_fork_server(programs):
    programs.run("""
        import multiprocessing
        def start():
            (child := multiprocessing.Process(target=int)).start()
            child.join()
            return child.exitcode
        if __name__ == "__main__":
            multiprocessing.set_start_method("forkserver")
            start()
            with Pool(1) as pool:
                assert pool.submit(start).result() == 0
    """)
