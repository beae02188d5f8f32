"""A runner, which takes jobs from a store and runs them. Only `execution.py` runs in its workers.

Runner ──▶ Dispatcher ──▶ Claimer ──▶ the store
  │            ├────────▶ Workers ──▶ a pool
  ▼            ▼
LeaseKeeper   Work: Python tasks, or the shell's commands
"""
