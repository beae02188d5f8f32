"""Signals, and every way in which a program can end."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests import jobs
from tests.jobs import eventually
from tests.programs import EXHAUSTIVE, on_both_platforms

WAYS_TO_WAIT = {
    "result": "with pool:\n    ready(); futures[0].result()",
    "exit of the block": "with pool:\n    ready()",
    "no block": "ready(); futures[0].result()",
    "map": "with pool:\n    ready(); list(pool.map(abs, range(10**9)))",
    "wait": "import concurrent.futures as cf\nwith pool:\n    ready(); cf.wait(futures)",
    "end of the script": "ready()",
}


@pytest.mark.parametrize("way", list(WAYS_TO_WAIT)[:: 1 if EXHAUSTIVE else 2])
def test_ctrl_c_ends_the_script_with_one_traceback(programs, way):
    program = programs.start(
        "pool = Pool(2)\n"
        "futures = [pool.submit(time.sleep, 1000), *(pool.submit(jobs.spin_in_c) for _ in range(9))]\n"
        "def ready(): jobs.eventually(futures[1].running); print(flush=True)\n" + WAYS_TO_WAIT[way]
    )
    program.stdout.readline()
    eventually(
        lambda: all(time.sleep(0.01) or psutil.Process(program.pid).status() == "sleeping" for _ in range(5))
    )
    os.killpg(program.pid, signal.SIGINT)
    err = program.communicate(timeout=20)[1]
    assert err.count("Traceback") == 1 and "KeyboardInterrupt" in err


def test_the_first_ctrl_c_waits_for_a_critical_section_and_the_second_kills(programs):
    program = programs.start("""
        def job():
            with mpqueue.critical():
                print("inside", flush=True)
                jobs.eventually(mpqueue._worker.context.stopping)
                time.sleep(0.7)
                print("still inside", flush=True)
                jobs.spin_in_c()
        with Pool(1) as pool:
            pool.submit(job).result()
    """)
    for line in "inside\n", "still inside\n":
        assert program.stdout.readline() == line
        os.killpg(program.pid, signal.SIGINT)
    program.communicate(timeout=20)
    assert program.returncode == -signal.SIGINT


def test_sigterm_to_every_process_is_for_the_callers_handler_alone(programs):
    program = programs.start("""
        gate = jobs.Gate("gate")
        def handler(*_):
            print("handled by", os.getpid(), flush=True)
            gate.open()
        signal.signal(signal.SIGTERM, handler)
        with Pool(2) as pool:
            futures = gate.block(pool)
            print(flush=True)
        assert [future.result() for future in futures] == [None, None]
    """)
    program.stdout.readline()
    for process in reversed(
        [psutil.Process(program.pid), *psutil.Process(program.pid).children(recursive=True)]
    ):
        process.terminate()
    assert program.communicate(timeout=20) == (f"handled by {program.pid}\n", "") and program.returncode == 0


@pytest.mark.parametrize(
    "call", ["pool.stop()", "pool.shutdown()", "pool.submit(abs, 1); pool.shutdown(False)"]
)
def test_a_signal_handler_may_use_the_pool_that_it_interrupts(programs, call):
    programs.run(f"""
        def handler(*_): {call}
        signal.signal(signal.SIGALRM, handler)
        for round in range({12 if EXHAUSTIVE else 4}):
            futures = []
            with Pool(1) as pool:
                signal.setitimer(signal.ITIMER_REAL, 0.002 + round / 3000)
                try:
                    while True:
                        futures.append(pool.submit(len, b"x" * (round % 2 * 1000)))
                except RuntimeError as error:
                    assert "after shutdown" in str(error)
            assert all(future.done() for future in futures)
    """)


SIGNAL_AT_THE_START = """
        from mpqueue._engine.processes.launch import Launcher
        launch = Launcher.launch
        Launcher.launch = lambda *args: signal.raise_signal(signum) or launch(*args)
"""


@on_both_platforms
def test_a_signal_handler_may_submit_while_the_pool_starts(programs):
    programs.run(f"""{SIGNAL_AT_THE_START}
        def add(n):
            return n + offset
        def handler(*_):
            global offset
            offset = 10
            futures.append(pool.submit(add, 1))
            offset = 20
        offset, futures = 0, []
        signal.signal(signum := signal.SIGUSR1, handler)
        with Pool(1) as pool:
            pool.start()
            assert (futures[0].result(), pool.submit(add, 2).result()) == (11, 22)
    """)


def test_jobs_see_what_a_signal_handler_changes_just_after_the_fork(programs):
    programs.run(f"""{SIGNAL_AT_THE_START}
        def read():
            return stopping
        def handler(*_):
            global stopping
            stopping = True
        stopping = False
        signal.signal(signum := signal.SIGTERM, handler)
        with Pool(1) as pool:
            pool.submit(read).result()
            assert pool.submit(read).result()
    """)


def test_an_event_loop_hears_once_of_a_signal_that_comes_while_the_pool_starts(programs):
    programs.run(f"""{SIGNAL_AT_THE_START}
        import asyncio
        async def main():
            asyncio.get_running_loop().add_signal_handler(signum, heard.append, "it")
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, (last := asyncio.Event()).set)
            async with Pool(1) as pool:
                pool.start()
            signal.raise_signal(signal.SIGUSR2)
            await last.wait()
        heard, signum = [], signal.SIGTERM
        asyncio.run(main())
        assert heard == ["it"]
    """)


def test_programs_that_jobs_start_get_default_signal_handling(programs):
    programs.run("""
        import multiprocessing
        signal.signal(signal.SIGUSR1, lambda *_: print("the caller's handler"))
        def job():
            masks = subprocess.check_output(["grep", "^SigBlk", "/proc/self/status"], text=True)
            codes = [subprocess.call(["sh", "-c", f"kill -{name} $$"]) for name in ("TERM", "INT", "USR1")]
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,))
            child.start(), child.terminate(), child.join()
            return int(masks.split()[1], 16), codes, child.exitcode
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        with Pool(1) as pool:
            assert pool.submit(job).result() == (0, [-15, -2, -signal.SIGUSR1], -15)
            assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    """)


@pytest.mark.parametrize("child_holds_everything", [False, True])
@on_both_platforms
def test_nothing_outlives_a_caller_that_is_killed(programs, child_holds_everything):
    program = programs.start(f"""
        def job():
            program = subprocess.Popen(["sleep", "1000"], start_new_session=True)
            print(flush=True)
            jobs.spin_in_c()
        pool = Pool(2)
        if {child_holds_everything} and not (child := mpqueue._channel.segment.libc.fork()):
            mpqueue._channel.segment.libc.pause()
        jobs.note("spared", child if {child_holds_everything} else 0)
        pool.submit(job).result()
    """)
    program.stdout.readline()
    program.kill()
    spared = int(jobs.notes(programs.folder / "spared")[0])
    eventually(lambda: all(process.pid == spared for process in programs.survivors()))
    if spared:
        os.kill(spared, signal.SIGKILL)
    assert not [name for name in os.listdir("/dev/shm") if name.startswith(f"mpq-{program.pid}-")]


@pytest.mark.parametrize("ending", ["", "sys.exit(3)", "1 / 0"])
def test_the_end_of_the_script_drains_before_anything_is_cleaned_up(programs, ending):
    program = programs.start(f"""
        import atexit
        pool = Pool(2)
        atexit.register(lambda: print(len(jobs.notes("ran"))))
        for n in range(20):
            pool.submit(lambda n: time.sleep(0.01) or jobs.note("ran", n), n)
        {ending}
    """)
    assert program.communicate(timeout=30)[0] == "20\n"


def test_a_thread_may_go_on_submitting_after_the_main_thread_has_ended(programs):
    out = programs.run("""
        pool = Pool(1)
        def later():
            threading.main_thread().join()
            pool.submit(lambda: time.sleep(0.1) or print("ran"))
        threading.Thread(target=later).start()
    """)
    assert out == "ran\n"


def test_pools_work_in_threads_jobs_callbacks_and_children(programs):
    out = programs.run("""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        def total(n):
            with Pool(2) as inner:
                return sum(inner.map(lambda x: x * FACTOR, range(n)))
        def unclosed():
            global kept
            kept = Pool(1)
            kept.submit(lambda: time.sleep(0.1) or print("child"))
        FACTOR, got = 2, []
        thread = threading.Thread(target=lambda: got.append(Pool(1)))
        thread.start(), thread.join()
        with got.pop() as pool:
            assert list(pool.map(total, [4, 5])) == [12, 20]
            pool.submit(time.sleep, 0.05).add_done_callback(lambda _: got.append(total(3)))
            pool.drain()
            child = multiprocessing.get_context("fork").Process(target=unclosed, daemon=True)
            child.start(), child.join()
        assert got == [6] and child.exitcode == 0
    """)
    assert out == "child\n"


@on_both_platforms
def test_a_forked_child_cannot_use_the_pool_and_does_not_harm_it(programs):
    programs.run("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with Pool(1) as pool:
            gate = jobs.Gate("gate")
            [future] = gate.block(pool, 1)
            if not (child := os.fork()):
                for call in future.result, lambda: pool.submit(abs, 1), lambda: pool.submit(len, bytes(9999)):
                    try:
                        call()
                    except RuntimeError:
                        continue
                    os._exit(1)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            gate.open()
            assert future.result() is None
    """)


def test_a_caller_that_ignores_sigchld_still_learns_of_crashes(programs):
    programs.run("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with Pool(1) as pool:
            assert pool.submit(os._exit, 3).exception().exitcode == 3
    """)


@pytest.mark.parametrize("how", ["-c", "-i", "-m"])
@on_both_platforms
def test_code_needs_no_file_and_no_main_guard(programs, how):
    source = "def f(x): return x + N\n\nN = 1\npool = Pool(1)\nprint('got', pool.submit(f, 1).result())\n"
    text = programs.platform.prelude + source
    command = {"-c": ["-c", text], "-i": ["-i"], "-m": ["-m", "program"]}[how]
    program = programs.start(source, command=command, stdin=subprocess.PIPE)
    out, err = program.communicate(text, timeout=30)
    assert out == "got 2\n" and "Traceback" not in err


def test_an_idle_pool_sleeps_and_gives_its_memory_back(pool):
    def switches():
        me = psutil.Process()
        threads = [psutil.Process(thread.id) for thread in me.threads() if thread.id != me.pid]
        return sum(sum(each.num_ctx_switches()) for each in threads + me.children(recursive=True))

    def sleeps():
        before = switches()
        time.sleep(0.5)
        # The template looks once a second. Whatever is busy looks twenty times.
        return switches() - before < 4

    pool.submit(jobs.echo, bytes(20 << 20)).result()
    eventually(lambda: os.fstat(pool._engine.caller_state.arena.files[0]).st_blocks < 200)
    eventually(sleeps)  # The scheduler and the template each come to rest by a clock of their own.
    assert pool.options(time_limit=0.05).submit(time.sleep, 1000).exception(20)


def test_ctrl_c_while_as_completed_takes_its_lock_cannot_stall_the_pool(programs):
    programs.run("""
        import concurrent.futures as cf, contextlib, pathlib
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with Pool(2) as pool:
            (quick := pool.submit(int)).result()
            slow = pool.submit(jobs.eventually, pathlib.Path("go").exists)
            completed = cf.as_completed([quick, slow])
            assert next(completed) is quick
            [waiter] = slow._waiters

            def take():
                with waiter.lock:
                    pass

            for _ in range(50):
                with contextlib.suppress(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 1e-4)
                    while True:
                        take()
            pathlib.Path("go").touch()
            assert list(completed) == [slow]
    """)


@pytest.mark.parametrize(
    "step",
    [
        "pool.submit(abs, -1).result()",
        "cf.wait([pool.submit(abs, -1) for _ in range(3)])",
        "list(cf.as_completed([pool.submit(abs, -1) for _ in range(3)]))",
        "list(pool.map(abs, iter(range(50))))",
        "kept.append(Pool(1))",
    ],
)
def test_a_storm_of_caught_interrupts_leaves_a_working_pool_and_nothing_else(programs, step):
    starts = "Pool" in step
    programs.run(f"""
        import concurrent.futures as cf, gc, random, warnings
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        sys.unraisablehook = lambda _: None  # Python ignores an interrupt inside a finaliser
        warnings.filterwarnings("ignore", "unclosed file")  # one between `open` and `with` leaves it to the collector
        chance, armed, kept = random.Random(1), False, []
        with Pool(2) as pool:
            pool.submit(abs, 1).result()
            for _ in range({(5 if starts else 200) * (4 if EXHAUSTIVE else 1)}):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, {0.004 if starts else 0.0004}))
                    while armed:
                        {step}
                except KeyboardInterrupt:
                    pass
            pool.drain(60)
            assert pool.submit(abs, -1).result(20) == 1 and pool.stats().running == 0
        kept.clear()
        jobs.eventually(lambda: gc.collect() * 0 or threading.active_count() == 1)
    """)
