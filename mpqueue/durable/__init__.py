"""Jobs that outlive a process. The names here are for authors of stores; `JobQueue` is in `mpqueue`."""

from .store import DIED, LOCK, MAX_DEATHS, Lease, NewJob, Outcome, Record, State, Store, Survey

__all__ = ["DIED", "LOCK", "MAX_DEATHS", "Lease", "NewJob", "Outcome", "Record", "State", "Store", "Survey"]
