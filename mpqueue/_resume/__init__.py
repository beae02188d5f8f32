"""Resuming a batch, and the files that its jobs write. `map`, `task.map` and the shell all use this.

    freshness.py ── the basis ──┐
    an item ────────────────────┼─▶ rule.py: is a kept result up to date?
    a receipt ──────────────────┘
        ▲ from a checkpoint, or from a store
    errands.py, in a worker: runs a job, moves its output into place, and stamps its files

`freshness.py` hashes values with `fingerprint.py`, whose exceptions are in `libraries.py` and `unpicklable.py`. Those
hashes are stored, so a change to one discards the users' results.

A pool's map knows only `keeper.py` and `errands.py`.
"""
