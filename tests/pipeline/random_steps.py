"""The steps of random pipelines. After each kill a fresh pool's new worker imports this, so it is kept light."""

import os
import signal


def call(kind, fault, caller, value):
    if fault and value % 11 == 3:
        if fault == "kill" and os.getpid() != caller:
            os.kill(os.getpid(), signal.SIGKILL)
        raise ValueError(value)
    if kind == "flat_map":
        return (3 * value + n for n in range(value % 4))
    return value % 3 if kind == "filter" else 2 * value + 1


def call_each(fn, values):
    return [fn(value) for value in values]


def in_list(value):
    return [value]
