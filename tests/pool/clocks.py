"""Lets a test choose the moment at which a job overruns. A short time limit could also hit a job that has stalled."""

import mpqueue

LIMIT = 1000
"""A time limit that a job reaches only by `spend`."""


def spend(seconds=LIMIT):
    """In a worker: have the running job or item seem to have begun that much earlier."""
    mpqueue._worker.context.state.ring.row.started -= int(seconds * 1e9)
