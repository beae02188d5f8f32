"""Decisions with no I/O and no clock of their own, shared by `Pool` and `JobQueue`."""
