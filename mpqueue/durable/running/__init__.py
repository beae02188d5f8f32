"""A runner, which takes jobs from a store and runs them. Only `execution.py` runs in its workers.

QueueRunner ──▶ Dispatcher ──▶ Claimer ──▶ the store
  │                 ├────────▶ Crews ──▶ pools
  ▼                 ▼
LeaseKeeper        Work: Python tasks, or the shell's commands
"""
