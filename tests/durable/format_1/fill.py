"""Fills the store in `sys.argv[1]` with jobs in every state. `dump.py` runs this on the old code."""

import subprocess
import sys
import time

from tasks import CENTURY, COMMAND, open_queue

LOCATION = sys.argv[1]
SHELL = [sys.executable, "-m", "mpqueue", "--store", LOCATION]
RUNNER = """
import os, sys, tasks
os.environ["RUNNER_PID"] = str(os.getpid())
tasks.open_queue(sys.argv[1], backoff=600)[0].run(2)
"""


def shell(*words, status=0, stdin=b""):
    assert subprocess.run([*SHELL, *words], input=stdin).returncode == status


def start_runner():
    return subprocess.Popen([sys.executable, "-c", RUNNER, LOCATION])


def wait_for(condition):
    while not condition():
        time.sleep(0.01)


# Jobs that have ended.
with open_queue(LOCATION, keep=CENTURY)[0] as jobs:
    jobs.push("echo", "kept")
    jobs.run(1, until_empty=True)
jobs, tasks = open_queue(LOCATION, backoff=0)
jobs.push("echo", "expires")
jobs.options(id="done: é", queue="high").push("echo", "é\udcff\n", 2**70, 0.1, None, key={"a": [True]})
jobs.options(id="raised").push("invert", 0)
jobs.options(id="crashed").push("kills_worker")
jobs.run(1, until_empty=True)
list(tasks["square"].map([2, 3]))
list(tasks["invert"].map([0], errors="return"))
shell("push", "--data", "extra", "two words", b"\xff")
shell("push", "fails")
shell("run", "--nowait", *COMMAND, status=1)

# A job that three runners died of. The fourth finds the third dead.
jobs.options(id="deadly").push("kills_runner")
for _ in range(3):
    start_runner().wait()
jobs.run(1, until_empty=True)

# Jobs that wait for a retry, and jobs whose runners are killed.
jobs.options(id="retrying").push("flaky")
jobs.options(id="orphan", queue="high").push("stalls")
shell("push", "flaky")
shell("push", "stalls")
runners = [start_runner(), subprocess.Popen([*SHELL, "run", "--retries", "1", "--backoff", "600", *COMMAND])]
wait_for(lambda: (stats := jobs.stats()).retry == stats.running == 2)
for runner in runners:
    runner.kill()
    runner.wait()

# Jobs that have not started.
jobs.options(id="waiting", queue="high").push("echo", 1)
jobs.push_many("echo", [(2,), (3,)])
jobs.options(id="soon", delay=60).push("echo", 4)
jobs.options(id="far", delay=CENTURY).push("echo", 5)
tasks["square"].map([3, 4])
shell("push", "--queue", "nächtlich:1", "waits")
shell("push", "held")
shell("hold", "held", stdin=b"not today\n")
shell("set", "key", b"value \xff")
shell("lock", "upgrading")
jobs.close()
