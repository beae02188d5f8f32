"""Ctrl-Z stops the jobs with the script, and their clocks with them."""

import os
import signal
import sys
import textwrap
import time

import psutil
import pytest

from tests.jobs import eventually
from tests.programs import is_gone, on_both_platforms

# Like a shell, it runs the script in a process group of its own. The system ignores Ctrl-Z in any other.
SHELL = "import os, subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], preexec_fn=os.setpgrp))"

LONG = 8  # seconds of pause, and of the limit that it must not use up. They are enough for all else, even with stalls.

JOB = """
def job(script):
    sleepers = [subprocess.Popen(["sleep", "1000"], start_new_session=own) for own in (False, True)]
    orphan = subprocess.check_output("sleep 1000 >/dev/null & echo $!", shell=True)
    print(script, os.getpid(), int(orphan), *[each.pid for each in sleepers])
    jobs.eventually(lambda: os.path.exists("finish"), 1000)
    os.kill(int(orphan), signal.SIGKILL)
    for each in sleepers:
        each.kill()
        each.wait()
"""


class Script:
    """A program that has started `job`."""

    def __init__(self, programs, source):
        self.folder = programs.folder
        self.shell = programs.start(JOB + textwrap.dedent(source), through=(sys.executable, "-c", SHELL))
        self.pid, *self.family = map(int, self.shell.stdout.readline().split())

    def ctrl_z(self):
        os.killpg(self.pid, signal.SIGTSTP)
        eventually(lambda: all(self.stopped()))

    def fg(self):
        os.killpg(self.pid, signal.SIGCONT)
        eventually(lambda: not any(self.stopped()))

    def stopped(self):
        return [psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in self.family]

    def finish(self):
        (self.folder / "finish").touch()
        assert self.shell.communicate(timeout=20) == ("", "") and self.shell.returncode == 0


def test_time_limits_pause_too_in_a_pool_of_another_thread_and_in_a_jobs_own(programs):
    script = Script(
        programs,
        f"""
        def run(fn, *args):
            with Pool(1) as pool:
                pool.options(time_limit={LONG}).submit(fn, *args).result()
        thread = threading.Thread(target=run, args=(run, job, os.getpid()))
        thread.start()
        thread.join()
        """,
    )
    for _ in range(2):
        script.ctrl_z()
        time.sleep(LONG / 2)
        script.fg()
    script.finish()


def test_a_time_limit_goes_on_after_the_pause(programs):
    script = Script(
        programs,
        """
        from tests.pool.clocks import LIMIT, spend
        def overrun(script):
            began = time.monotonic()
            job(script)
            spend(LIMIT - (time.monotonic() - began))  # What is left is as long as the pause was.
            time.sleep(1000)
        with Pool(1) as pool:
            assert type(pool.options(time_limit=LIMIT).submit(overrun, os.getpid()).exception()) is mpqueue.JobTimeout
        """,
    )
    script.ctrl_z()
    time.sleep(0.2)
    script.fg()
    script.finish()


def test_a_service_pauses_and_so_does_the_grace_of_its_stop(programs):
    script = Script(
        programs,
        f"""
        SCRIPT = os.getpid()
        def serve(worker):
            with mpqueue.critical():
                os.mkdir("started")
                jobs.eventually(lambda: worker.stopping)
                job(SCRIPT)
                os.mkdir("finished")
        with mpqueue.Service(serve, 1, grace={LONG}):
            jobs.eventually(lambda: os.path.exists("started"))
        assert os.path.exists("finished")
        """,
    )
    script.ctrl_z()
    time.sleep(LONG)
    script.fg()
    script.finish()


@on_both_platforms
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_script_that_is_killed_while_it_is_stopped_leaves_nothing(programs, kill):
    script = Script(programs, "Pool(1).submit(job, os.getpid()).result()")
    script.ctrl_z()
    kill(script.pid, signal.SIGKILL)
    eventually(lambda: all(map(is_gone, script.family)))
