"""A job that is stuck or has crashed shows where."""

import contextlib
import ctypes
import gc
import json
import os
import pickle
import sysconfig
import threading
import time
import traceback

import pytest

import mpqueue
from mpqueue._engine.processes.stack_file import StackFile
from tests import jobs
from tests.jobs import eventually
from tests.pool.clocks import LIMIT, spend
from tests.programs import forked_only, on_both_platforms

# However long a worker stalls, the pool waits for its stack.
STACK_WAIT = "mpqueue._engine.processes.watchdog._STACK_WAIT"
PATIENT = f"""
        from tests.pool.clocks import LIMIT, spend
        {STACK_WAIT} = 60"""


def frames_in(stack):
    return [line.rpartition(", in ")[2] for line in stack.splitlines() if line.startswith("  File")]


@on_both_platforms
def test_a_crash_or_a_timeout_shows_the_jobs_frames_and_no_others(programs):
    source = """
        import ctypes, resource, traceback
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        def étape(how):
            eval(how)  # the very line
        def job(how):
            étape(how)
        with Pool(2, max_memory=100 << 20) as pool:
            for how, cause in [
                ("ctypes.string_at(0)", "SIGSEGV"),
                ("os.abort()", "SIGABRT"),
                ("(b'x' * (150 << 20), time.sleep(100))", "max_memory"),
                ("spend(), time.sleep(100)", "time limit"),
                ("spend(), sum(range(1 << 50))", "time limit"),
            ]:
                error = pool.options(time_limit=LIMIT).submit(job, how).exception()
                lines = error.stack.splitlines()
                assert cause in str(error) and error.stack in "".join(traceback.format_exception(error)), error
                assert lines[0] == "Stack (most recent call last):" and lines[1].endswith("in job"), error
                assert lines[3].endswith("in étape") and lines[4] == "    eval(how)  # the very line", error
                assert os.path.dirname(mpqueue.__file__) not in error.stack
    """
    programs.run(PATIENT + source)


def test_a_timeout_shows_where_the_job_was_before_its_cleanup(pool, monkeypatch):
    def job():
        try:
            spend(), time.sleep(100)
        finally:
            jobs.spin_in_c()

    monkeypatch.setattr(STACK_WAIT, 60)
    error = pool.options(time_limit=LIMIT).submit(job).exception()
    assert frames_in(error.stack) == ["job"] and "time.sleep(100)" in error.stack
    assert pickle.loads(pickle.dumps(error)).stack == error.stack


def test_a_crash_shows_no_stack_that_is_not_its_own(make_pool, gate):
    def job():
        gate()
        if not (child := os.fork()):
            ctypes.string_at(0)
        os.waitpid(child, 0)
        os._exit(3)

    pool = make_pool(1)
    future = pool.submit(job)
    gate.await_jobs()
    eventually(lambda: "job" in frames_in(pool.stack(0)))
    gate.open()
    assert (future.exception().exitcode, future.exception().stack) == (3, "")


@forked_only
def test_a_librarys_own_handler_for_faults_stays_first(programs):
    programs.run("""
        import ctypes
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGSEGV, libc._exit)
        with Pool(1) as pool:
            error = pool.submit(ctypes.string_at, 0).exception()
        assert (error.exitcode, error.stack) == (signal.SIGSEGV, "")
    """)


def test_the_dump_of_a_crash_on_free_threaded_python_is_read(tmp_path):
    (dump := tmp_path / "dump").write_text(
        "Fatal Python error: Segmentation fault\n\n<Cannot show all threads while the GIL is disabled>\n"
        'Stack (most recent call first):\n  File "photos.py", line 3 in decode\n'
    )
    with contextlib.closing(StackFile(os.open(dump, os.O_RDONLY))) as file:
        assert frames_in(file.text(of_crash=True)) == ["decode"]


def test_a_dump_that_a_kill_has_cut_off_does_not_hide_the_one_before(tmp_path):
    (dump := tmp_path / "dump").write_text(
        'Stack (most recent call first):\n  File "photos.py", line 3 in decode\n'
        f'  File "{mpqueue._worker.template.__file__}", line 1 in run\n'
        'Stack (most recent call first):\n  File "pho'
    )
    with contextlib.closing(StackFile(os.open(dump, os.O_RDONLY))) as file:
        assert frames_in(file.text()) == ["decode"]


def test_a_crash_deep_in_a_thread_and_one_in_the_initializer_show_their_stacks(make_pool):
    def descend(depth):
        return descend(depth - 1) if depth else ctypes.string_at(0)

    def job():
        thread = threading.Thread(target=descend, args=(200,))
        thread.start()
        thread.join()

    stack = make_pool(1).submit(job).exception().stack
    assert frames_in(stack)[0] == ("descend" if sysconfig.get_config_var("Py_GIL_DISABLED") else "job")
    assert frames_in(stack)[-1] == "string_at" and "repeated" in stack
    assert "descend" in frames_in(
        make_pool(1, initializer=descend, initargs=(0,)).submit(int).exception().stack
    )


@on_both_platforms
@pytest.mark.parametrize("chunksize", [None, 3])
def test_workers_and_stack_name_the_item_that_spins_in_c(make_pool, chunksize, tmp_path):
    pool, path = make_pool(1), str(tmp_path / "notes")
    began = time.monotonic()
    pool.map(
        lambda item: jobs.trouble_at(path, "b\x1b", "spin", item), ["a", "b\x1b", "c"], chunksize=chunksize
    )
    stack = eventually(lambda: "spin_in_c" in (stack := pool.stack(0)) and stack)
    assert frames_in(stack) == ["<lambda>", "trouble_at", "spin_in_c"] and "item 'b\\x1b'" in stack
    [worker] = pool.workers()
    assert worker.name.endswith("<lambda>") and worker.item == "b\x1b"
    assert 0 < worker.elapsed < pool.workers()[0].elapsed < time.monotonic() - began
    pool.kill_workers()


def test_a_look_at_the_stack_leaves_the_job_alone(make_pool, gate):
    def job():
        thread = threading.Thread(target=gate)
        thread.start()
        thread.join()
        return "done"

    pool = make_pool(1)
    assert pool.submit(int).result() == 0 and pool.stack(0) == ""
    assert [(each.name, each.item, each.elapsed) for each in pool.workers()] == [(None, None, None)]
    future = pool.submit(job)
    gate.await_jobs()
    for _ in range(50):
        eventually(lambda: {"job", "join", "eventually"} <= set(frames_in(pool.stack(0))))
    gate.open()
    assert future.result() == "done"
    pool.shutdown()
    assert pool.stack(0) == ""


@pytest.mark.parametrize(("index", "kind"), [(2, ValueError), (-1, ValueError), ("0", TypeError)])
def test_stack_refuses_what_is_no_index_of_a_worker(pool, index, kind):
    with pytest.raises(kind, match="index must be"):
        pool.stack(index)


def test_a_service_shows_the_stack_of_each_worker():
    def first():
        time.sleep(100)

    def second():
        time.sleep(100)

    with mpqueue.Service(lambda worker: second() if worker.index else first(), 2) as service:
        eventually(
            lambda: [frames_in(service.stack(index))[-1:] for index in (0, 1)] == [["first"], ["second"]]
        )


@pytest.mark.parametrize(("redact", "shown"), [(False, ["'a.jpg'", "'b.jpg'"]), (True, [None, None])])
def test_the_trace_names_the_item_unless_it_is_redacted(tmp_path, redact, shown):
    with mpqueue.Pool(1, trace=tmp_path / "trace", redact=redact) as pool:
        list(pool.map(len, ["a.jpg", "b.jpg"]))
    spans = [
        each["args"] for each in json.loads((tmp_path / "trace").read_text())["traceEvents"] if "dur" in each
    ]
    assert [(span["id"][-2:], span.get("item")) for span in spans] == [(".0", shown[0]), (".1", shown[1])]


def divide(number):
    lock = threading.Lock()  # noqa: F841 (a local that no pickle could carry)
    return 1 / number


@pytest.mark.parametrize("chunksize", [None, 2])
def test_an_inline_jobs_error_keeps_its_frames(chunksize):
    with mpqueue.Pool(inline=True) as pool:
        errors = [
            pool.submit(divide, 0).exception(),
            pool.options(retries=1, backoff=0).submit(divide, 0).exception(),
        ]
        errors += [each.error for each in pool.map(divide, [0, 0, 0], errors="return", chunksize=chunksize)]
        with pytest.raises(ZeroDivisionError) as raised:
            list(pool.map(divide, [1, 0], chunksize=chunksize))
    for error in *errors, raised.value:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        assert frame.f_locals["number"] == 0 and not frame.f_locals["lock"].locked()


def test_its_frames_do_not_keep_an_inline_error_from_being_logged(caplog):
    with mpqueue.Pool(inline=True) as pool:
        pool.submit(divide, 0)
        gc.collect()
        assert caplog.text.count("nobody looked") == 1


@on_both_platforms
def test_tracebacks_and_stacks_show_source_that_only_the_caller_has(programs):
    source = """
        import linecache
        with Pool(1) as pool:
            pool.start()
            cell = "def job(n):\\n    time.sleep(spend(LIMIT * n) or 100 / n)\\n"
            linecache.cache["<cell 2>"] = len(cell), None, cell.splitlines(True), "<cell 2>"  # as IPython does
            exec(compile(cell, "<cell 2>", "exec"))
            frame = 'File "<cell 2>", line 2, in job\\n    time.sleep(spend(LIMIT * n) or 100 / n)'
            assert frame in str(pool.submit(job, 0).exception().__cause__)
            assert frame in pool.options(time_limit=LIMIT).submit(job, 1).exception().stack
    """
    programs.run(PATIENT + source)
