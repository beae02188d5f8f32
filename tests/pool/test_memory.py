"""`max_memory`, and containers in which the kernel would kill every process."""

import functools
import mmap
import os
import subprocess
import sys
import time

import pytest

import mpqueue
from mpqueue._worker.oom_guard import OomGuard
from tests.programs import forked_only, is_gone

MB = 1 << 20
LOOKS = 0.3  # seconds in which the pool looks at a job's memory several times


def test_max_memory_counts_no_shared_array_and_no_mapped_file(make_pool, tmp_path):
    def touch(array):
        array[:] = 1
        with open(tmp_path / "file", "w+b") as file:
            file.truncate(100 * MB)
            written = mmap.mmap(file.fileno(), 0)
            written[::4096] = b"x" * (len(written) // 4096)
            time.sleep(LOOKS)
            written.close()
            read = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            assert set(read[::4096]) == set(b"x")
            time.sleep(LOOKS)

    pool = make_pool(1, max_memory=70 * MB)
    pool.submit(touch, pool.share(shape=100 * MB, dtype="uint8")).result()
    assert pool.stats().restarts == 0


def test_max_memory_counts_a_job_and_its_programs_together(make_pool):
    def job(own, programs):
        kept = b"x" * own  # noqa: F841
        hog = f"import time; kept = b'x' * {programs}; time.sleep({LOOKS if not own else 1000})"
        subprocess.run(["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", hog], start_new_session=True)

    pool = make_pool(1, max_memory=150 * MB)
    assert pool.submit(job, 0, 80 * MB).result() is None
    assert "max_memory" in str(pool.submit(job, 80 * MB, 80 * MB).exception(20))


def test_a_job_that_starts_a_program_is_not_counted_twice(make_pool, tmp_path):
    def job():
        kept = b"x" * (100 * MB)  # noqa: F841
        os.mkfifo(fifo := tmp_path / "fifo")
        with subprocess.Popen(["sh", "-c", f'sleep {LOOKS}; : > "$0"', fifo]):
            # The child is in the worker's memory for as long as it waits to open the pipe.
            wait = os.POSIX_SPAWN_OPEN, 0, fifo, os.O_RDONLY, 0
            os.waitpid(os.posix_spawnp("true", ["true"], {}, file_actions=[wait]), 0)

    assert make_pool(1, max_memory=170 * MB).submit(job).result() is None


def test_a_program_that_a_job_left_running_does_not_cost_the_next_job(programs):
    programs.run("""
        HOG = "import signal, sys; signal.alarm(1); kept = b'x' * (60 << 20); print(flush=True); signal.pause()"
        def leave():
            global program
            program = subprocess.Popen([sys.executable, "-c", HOG], stdout=subprocess.PIPE)
            program.stdout.readline()
        with Pool(1, max_memory=50 << 20) as pool:
            pool.submit(leave).exception()
            pool.submit(time.sleep, 0.2).result()
    """)


class Container:
    """Files that stand for a machine with the cgroups `pod` and, inside that, `app`."""

    def __init__(self, root):
        self.root = root
        self.groups = {"pod": root / "sys/fs/cgroup/pod", "app": root / "sys/fs/cgroup/pod/app"}
        self.write(root / "proc/self/cgroup", "0::/pod/app\n")
        self.machine(available=50_000)
        for name in self.groups:
            self.set(name, max="max", oom_group=0, current=100 * MB, stat="active_file 0\ninactive_file 0")

    def machine(self, available, swap=0):
        sizes = {"MemTotal": 64_000, "MemAvailable": available, "SwapFree": swap}
        self.write(
            self.root / "proc/meminfo", "".join(f"{key}: {mb << 10} kB\n" for key, mb in sizes.items())
        )

    def set(self, group, **files):
        for name, text in files.items():
            self.write(self.groups[group] / f"memory.{name.replace('_', '.')}", f"{text}\n")

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / "new").write_text(text)
        (self.root / "new").replace(path)


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


@forked_only
def test_the_largest_job_ends_before_the_container_does(make_pool, container, gate, monkeypatch):
    def grow():
        kept = b"x" * (60 * MB)  # noqa: F841
        gate.await_jobs()
        for used in range(993 * MB, 1000 * MB, 1024):
            container.set("app", current=used)
            time.sleep(0.002)

    monkeypatch.setattr(
        "mpqueue._worker.template.OomGuard", functools.partial(OomGuard, root=str(container.root))
    )
    container.set("app", oom_group=1, max=1000 * MB)
    pool = make_pool()
    small, large = pool.submit(gate, "done"), pool.submit(grow)
    error = large.exception(20)
    assert isinstance(error, mpqueue.WorkerCrashed) and "memory.oom.group" in str(error)
    container.set("app", current=100 * MB)
    gate.open()
    assert small.result(20) == "done" and pool.submit(abs, -1).result(20) == 1


@pytest.fixture(name="victims")
def guard_of_two_processes(container, monkeypatch):
    """Gives a function that has a guard look before and after a change, and returns the workers that it killed."""
    monkeypatch.setattr("mpqueue._worker.oom_guard._EXIT_WAIT", 60)
    source = "import sys; kept = b'x' * (int(sys.argv[1]) << 20); print(flush=True); sys.stdin.read()"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with (
        subprocess.Popen([sys.executable, "-S", "-c", source, "20"], **options) as small,
        subprocess.Popen([sys.executable, "-S", "-c", source, "60"], **options) as large,
    ):
        assert small.stdout.readline() and large.stdout.readline()

        def victims(change):
            killed = []
            guard = OomGuard(lambda index, size: killed.append(index), str(container.root))
            guard.check({0: small.pid, 1: large.pid}, 0)
            change()
            guard.check({0: small.pid, 1: large.pid}, 0.01)
            assert [is_gone(small.pid), is_gone(large.pid)] == [0 in killed, 1 in killed]
            return killed

        yield victims


@pytest.mark.parametrize(
    ("grouped", "limited", "killed"),
    [("app", "app", [1]), ("pod", "pod", [1]), ("app", "pod", [1]), ("pod", "app", []), (None, "app", [])],
)
def test_only_a_limit_at_which_the_kernel_kills_the_group_counts(
    container, victims, grouped, limited, killed
):
    container.set(grouped or "app", oom_group=int(bool(grouped)))
    container.set(limited, max=1000 * MB, current=900 * MB)
    assert victims(lambda: container.set(limited, current=960 * MB)) == killed


def test_the_machines_memory_is_a_limit_too(container, victims):
    container.set("pod", oom_group=1)
    container.machine(available=100)
    assert victims(lambda: container.machine(available=40)) == [1]


@pytest.mark.parametrize(
    ("before", "after", "killed"),
    [
        ({}, {"current": 1000 * MB, "stat": f"active_file {50 * MB}\ninactive_file {50 * MB}"}, []),
        ({}, {"current": 1000 * MB, "stat": f"file {100 * MB}\nshmem {100 * MB}"}, [1]),
        ({"current": 970 * MB}, {"current": 975 * MB}, []),
        ({"current": 100 * MB}, {"current": 990 * MB}, []),
    ],
    ids=["cached files", "shared memory", "steady near the limit", "more than the workers have"],
)
def test_no_job_ends_for_what_is_no_danger_or_not_its_doing(container, victims, before, after, killed):
    container.set("app", **{"oom_group": 1, "max": 1000 * MB, "current": 900 * MB} | before)
    assert victims(lambda: container.set("app", **after)) == killed


@pytest.mark.parametrize(("allowed", "killed"), [("max", []), (0, [1])])
def test_swap_counts_as_room_if_the_container_may_use_it(container, victims, allowed, killed):
    container.machine(available=50_000, swap=1000)
    container.set("app", oom_group=1, max=1000 * MB, current=900 * MB, swap_max=allowed, swap_current=0)
    assert victims(lambda: container.set("app", current=1000 * MB)) == killed
