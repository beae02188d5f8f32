"""The tasks and the shell command of the jobs in the dumps. Both the old code and today's run them."""

import os
import signal
import time

import mpqueue

CENTURY = 100 * 365 * 86400
SCRIPT = """
case $1 in
    fails) echo "no good" >&2; exit 3;;
    flaky) [ "$Qn" -gt 1 ] || exit 1;;
    stalls) [ "$Qn" -gt 1 ] || sleep 60;;
esac
printf '%s|' "$@" "$Qd"
"""
COMMAND = ["sh", "-c", SCRIPT, "sh"]


def open_queue(location, **settings):
    """Return the queue, and its tasks by name."""
    jobs = mpqueue.JobQueue(location, queues={"high": 3, "default": 1}, retries=1, **settings)
    functions = [echo, square, invert, flaky, stalls, kills_worker, kills_runner]
    return jobs, jobs.register_many({function.__name__: function for function in functions})


def echo(*args, **kwargs):
    return [args, kwargs]


def square(n):
    return n * n


def invert(x):
    return 1 / x


def flaky():
    if mpqueue.current_job().attempt == 1:
        raise OSError("not yet")
    return "recovered"


def stalls():
    if mpqueue.current_job().attempt == 1:
        time.sleep(60)
    return "resumed"


def kills_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def kills_runner():
    os.kill(int(os.environ["RUNNER_PID"]), signal.SIGKILL)
    time.sleep(60)
