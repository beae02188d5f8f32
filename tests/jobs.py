"""Jobs for tests. They live apart from the tests so that a fresh worker need not import pytest."""

import ctypes
import faulthandler
import os
import signal
import time

import mpqueue


def eventually(condition, timeout=20):
    """Wait for something that no event announces, and return it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)
    return value


class Gate:
    """A job that keeps its worker until the test lets it go."""

    def __init__(self, folder):
        self.folder = str(folder)
        os.mkdir(self.folder)

    def __call__(self, value=None):
        open(f"{self.folder}/{os.getpid()}", "w").close()
        eventually(lambda: os.path.exists(f"{self.folder}/open"), 100)
        return value

    def await_jobs(self, count=1):
        """The pids of the workers at the gate, once there are that many."""
        return eventually(lambda: len(pids := self._pids()) >= count and pids)

    def block(self, pool, workers=2):
        futures = [pool.submit(self) for _ in range(workers)]
        self.await_jobs(workers)
        return futures

    def open(self):
        open(f"{self.folder}/open", "w").close()

    def _pids(self):
        return [int(name) for name in os.listdir(self.folder) if name.isdigit()]


def echo(value):
    return value


def double(value):
    return value * 2


def fail(error):
    raise error


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def spin_in_c():
    """Holds the GIL for hours, and never looks for signals."""
    return sum(range(1 << 50))


def note(path, text):
    """Append a line in one write, which survives a kill."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, f"{text}\n".encode())
    os.close(fd)
    return text


def note_and_echo(path, text):
    note(path, "ran")
    return text + ""


def notes(path):
    try:
        with open(path) as file:
            return file.read().splitlines()
    except FileNotFoundError:
        return []


TROUBLES = {
    "raise": lambda: 1 / 0,
    "segfault": segfault,
    "exit": lambda: os._exit(3),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleep": lambda: time.sleep(1000),
    "spin": spin_in_c,
}


def trouble_at(path, bad, trouble, item):
    note(path, item)
    if item == bad:
        TROUBLES[trouble]()
    return item


def trouble_until(attempt, trouble):
    job = mpqueue.current_job()
    if job.attempt < attempt:
        TROUBLES[trouble]()
    return job.attempt


def describe_job(*_):
    job = mpqueue.current_job()
    return job.id, job.name, job.queue, job.attempt, job.worker


class Unloadable:
    def __reduce__(self):
        return fail, (ValueError("will not load"),)
