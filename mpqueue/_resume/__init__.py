"""Resuming a batch: when a result that an earlier run has kept is up to date."""
