import collections
import contextlib
import os
import random
import signal
import socket
import threading
import time
from functools import partial

import pytest

import mpqueue
from tests import jobs
from tests.jobs import eventually
from tests.programs import EXHAUSTIVE


@pytest.fixture
def make_service(platform):
    return partial(mpqueue.Service, mp_context=platform.context)


def take(folder):
    for name in os.listdir(f"{folder}/new"):
        try:
            os.rename(f"{folder}/new/{name}", f"{folder}/taken/{name}")
        except FileNotFoundError:
            continue
        return name
    return None


def poll_inside(folder, worker):
    while not worker.stopping:
        with mpqueue.critical("handling"):
            if name := take(folder):
                jobs.note(f"{folder}/log", f"begin {name}")
                time.sleep(0.01)
                jobs.note(f"{folder}/log", f"end {name}")
                os.remove(f"{folder}/taken/{name}")


def poll_outside(folder, worker):
    while True:
        name = f"{os.getpid()}-{time.monotonic_ns()}"
        time.sleep(0.002)
        with mpqueue.critical("handling"):
            jobs.note(f"{folder}/log", f"begin {name}")
            time.sleep(0.01)
            jobs.note(f"{folder}/log", f"end {name}")


@pytest.mark.parametrize("consume", [poll_inside, poll_outside])
def test_a_stop_at_any_moment_leaves_no_message_half_handled(make_service, platform, tmp_path, consume):
    for folder in "new", "taken":
        (tmp_path / folder).mkdir()
    service, chance = make_service(partial(consume, tmp_path), max_workers=2), random.Random(1)
    for turn in range(25 if EXHAUSTIVE and platform.fork else 4):
        for n in range(100):
            (tmp_path / "new" / f"{turn}-{n}").touch()
        before = len(jobs.notes(tmp_path / "log"))
        with service:
            eventually(lambda: len(jobs.notes(tmp_path / "log")) > before)  # noqa: B023
            time.sleep(chance.uniform(0, 0.03))
        counts = collections.Counter(line.split()[1] for line in jobs.notes(tmp_path / "log"))
        assert set(counts.values()) == {2} and not os.listdir(tmp_path / "taken")


def test_states_status_and_a_stop_inside_a_blocking_call(make_service, gate, tmp_path, monkeypatch):
    # A worker that the machine holds up would be killed before its `finally` block.
    monkeypatch.setattr("mpqueue._engine.processes.watchdog._PATIENCE_ON_STOP", 20)

    def consume(worker):
        if worker.index == 0:
            with mpqueue.critical("resizing"):
                gate()
                worker.sleep(1000)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            try:
                worker.set_status("polling")
                ours.recv(1)
            finally:
                jobs.note(tmp_path / "log", "interrupted")

    def seen():
        return [(worker.index, worker.state, worker.status) for worker in service.workers()]

    service = make_service(consume, max_workers=2, grace=1000)
    assert seen() == [(0, "stopped", ""), (1, "stopped", "")]
    with service:
        eventually(lambda: seen() == [(0, "running", "resizing"), (1, "idle", "polling")])
        with pytest.raises(RuntimeError, match="already"):
            service.start()
        assert not service.wait(0.01)
        gate.open()
        threading.Timer(0.05, service.stop).start()
        assert service.wait()
    assert {state for _, state, _ in seen()} == {"stopped"} and jobs.notes(tmp_path / "log") == [
        "interrupted"
    ]


@pytest.mark.parametrize("trouble", ["raise", "segfault", None])
def test_delays_and_restarts(make_service, tmp_path, caplog, trouble):
    def consume(worker):
        jobs.note(tmp_path / str(worker.index), time.monotonic())
        if trouble:
            jobs.TROUBLES[trouble]()

    began = time.monotonic()
    pauses = {"interval": 1000, "restart_delay": 0.1} if trouble else {"interval": 0.1, "restart_delay": 1000}
    with make_service(consume, 2, initial_delay=0.1, stagger=0.2, **pauses):
        eventually(lambda: all(len(jobs.notes(tmp_path / index)) > 1 for index in "01"))
    for index in 0, 1:
        first, second, *_ = map(float, jobs.notes(tmp_path / str(index)))
        assert first >= began + 0.1 + 0.2 * index and second >= first + 0.1
    assert ("restarts in 0.1 s" in caplog.text) == bool(trouble)


def test_a_service_that_cannot_run_says_why(make_service):
    service = make_service(print, 1, initializer=jobs.TROUBLES["raise"])
    with service, pytest.raises(mpqueue.WorkerCrashed, match="ZeroDivisionError"):
        service.wait()


@pytest.mark.parametrize(
    ("waiting", "signum", "code"),
    [
        ("service.wait()", signal.SIGTERM, 0),
        ("service.wait()", signal.SIGINT, 0),
        ("while True: time.sleep(0.05)", signal.SIGTERM, -signal.SIGTERM),
        ("while True: time.sleep(0.05)", signal.SIGINT, -signal.SIGINT),
    ],
)
def test_a_signal_lets_the_section_finish(programs, waiting, signum, code):
    program = programs.start(f"""
        def consume(worker):
            with mpqueue.critical():
                jobs.eventually(lambda: os.path.exists("waiting"))
                print("begin")
                jobs.eventually(lambda: worker.stopping)
                time.sleep(0.1)
                print("end")
        def announce():
            if {code == 0}:
                jobs.eventually(lambda: signal.getsignal(signal.SIGINT) is signal.getsignal(signal.SIGTERM))
            jobs.note("waiting", "")
        with mpqueue.Service(consume, 1) as service:
            threading.Thread(target=announce).start()
            {waiting}
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    """)
    assert program.stdout.readline() == "begin\n"
    os.killpg(program.pid, signum)
    assert program.communicate(timeout=20)[0] == "end\n" and program.returncode == code


def test_the_end_of_the_script_stops_a_service(programs):
    programs.run("mpqueue.Service(lambda worker: worker.sleep(1000), 1).start()")


@pytest.mark.parametrize(
    "settings", [{"fn": 3}, {"stagger": -1}, {"max_workers": 0}, {"middleware": 3}, {"slot": 1}]
)
def test_a_wrong_setting_is_refused_when_it_is_given(settings):
    with pytest.raises((TypeError, ValueError), match="got"):
        mpqueue.Service(**{"fn": print, **settings})


def test_sigterm_waits_for_the_sections_of_every_service(programs):
    program = programs.start("""
        def consume(pause, worker):
            with mpqueue.critical():
                print("begin")
                jobs.eventually(lambda: worker.stopping)
                time.sleep(pause)
                print("end")
        for pause in 0, 1:
            mpqueue.Service(lambda worker, pause=pause: consume(pause, worker), 1).start()
        jobs.note("started", "")
        while True:
            time.sleep(0.05)
    """)
    assert [program.stdout.readline() for _ in range(2)] == ["begin\n"] * 2
    eventually((programs.folder / "started").exists)
    program.terminate()
    assert program.communicate(timeout=20)[0] == "end\n" * 2


def test_sections_that_overlap_in_threads_finish_and_no_new_one_opens(make_service, tmp_path):
    def handle():
        while True:
            with mpqueue.critical():
                jobs.note(tmp_path / "log", "begin")
                time.sleep(0.1)
                jobs.note(tmp_path / "log", "end")

    def consume(worker):
        threading.Thread(target=handle, daemon=True).start()
        time.sleep(0.05)
        handle()

    with make_service(consume, 1, grace=1000):
        eventually(lambda: len(jobs.notes(tmp_path / "log")) > 4)
    lines = jobs.notes(tmp_path / "log")
    assert lines.count("begin") == lines.count("end")


@pytest.mark.parametrize("error", [mpqueue.JobKilled, ValueError])
def test_a_worker_comes_back_however_its_function_ends_and_goes_by_its_name(tmp_path, error):
    def consume(worker):
        jobs.note(tmp_path / "calls", mpqueue.current_job().name)
        raise error("gone")

    def swallow(job, call_next):
        with contextlib.suppress(ValueError):
            call_next()

    events = []
    with mpqueue.Service(consume, 1, restart_delay=0.01, middleware=swallow, on_event=events.append):
        eventually(lambda: len(jobs.notes(tmp_path / "calls")) > 2)
    names = {*jobs.notes(tmp_path / "calls"), *(event.name for event in events if event.job_id)}
    assert names == {consume.__qualname__}
