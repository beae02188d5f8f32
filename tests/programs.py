"""Runs small programs in interpreters of their own."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

ROOT = Path(__file__).parent.parent
EXHAUSTIVE = os.environ.get("MPQUEUE_EXHAUSTIVE") == "1"
PLATFORMS = ["mutex-fork", "filelock-fresh"]

on_both_platforms = pytest.mark.parametrize("platform", PLATFORMS, indirect=True)
"""For the tests in which the lock or the template matters most. The others take both only in the exhaustive run."""

forked_only = pytest.mark.parametrize("platform", ["mutex-fork"], indirect=True)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Platform(NamedTuple):
    robust: bool
    fork: bool

    @property
    def context(self):
        return multiprocessing.get_context("fork" if self.fork else "spawn")

    @property
    def prelude(self):
        """One line that makes a program take this platform's paths, and imports what most programs need."""
        return (
            "import os, signal, subprocess, sys, threading, time, mpqueue; from mpqueue import Pool; "
            f"mpqueue._channel.lock.ROBUST, mpqueue._engine.processes.launch.CAN_FORK = {self.robust}, {self.fork}; "
            # Whether the warning about the cost of following comes depends on the machine's load.
            "__import__('warnings').filterwarnings('ignore', '.*state has taken'); from tests import jobs\n"
        )


class Programs:
    def __init__(self, platform, folder):
        self.platform, self.folder = platform, folder
        self._mark = uuid.uuid4().hex
        self._started = contextlib.ExitStack()

    def start(self, source, *, through=(), command=("program.py",), env=None, stdin=subprocess.DEVNULL):
        (self.folder / "program.py").write_text(self.platform.prelude + textwrap.dedent(source))
        environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
        process = subprocess.Popen(
            [*through, sys.executable, "-W", "error", *command],
            cwd=self.folder,
            env=environment | {"PYTHONPATH": str(ROOT), "PROGRAM_MARK": self._mark} | (env or {}),
            stdin=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        return self._started.enter_context(process)

    def run(self, source, *, noisy=False, **options):
        """The program must succeed; in silence on stderr, unless it is `noisy`."""
        process = self.start(source, **options)
        out, err = process.communicate(timeout=500)
        assert process.returncode == 0 and (noisy or not err), err
        return (out, err) if noisy else out

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PROGRAM_MARK") == self._mark:
                    found.append(process)
        return found

    def check_and_clean_up(self):
        deadline = time.monotonic() + 20
        while (left := self.survivors()) and time.monotonic() < deadline:
            time.sleep(0.02)
        for process in left:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._started.close()
        assert not left
