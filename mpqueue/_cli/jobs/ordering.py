"""Decides whose output is printed next."""

from __future__ import annotations

from collections import OrderedDict
from typing import Generic, Literal, TypeVar

T = TypeVar("T")


class _Place(Generic[T]):
    def __init__(self) -> None:
        self.items: list[T] = []
        self.state: Literal["running", "awaited", "closed"] = "closed"


class PrintOrder(Generic[T]):
    """A queue in which a job can reserve a place when it starts. Nothing behind that place leaves before it.

    A job is *awaited* while it is back in the store, for a retry or because it was given back.
    """

    def __init__(self) -> None:
        self._places: OrderedDict[str, _Place[T]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._places)

    @property
    def awaited(self) -> str | None:
        """The first job, if it is awaited."""
        for job_id, place in self._places.items():
            return job_id if place.state == "awaited" else None
        return None

    def reserve(self, job_id: str) -> None:
        self._places.setdefault(job_id, _Place()).state = "running"

    def add(self, job_id: str, item: T) -> None:
        """A job that has reserved no place goes to the end."""
        self._places.setdefault(job_id, _Place()).items.append(item)

    def suspend(self, job_id: str) -> None:
        """Keep the job's place, if it has reserved one, until the job starts again."""
        if (place := self._places.get(job_id)) and place.state == "running":
            place.state = "awaited"

    def close(self, job_id: str) -> None:
        """The job will add no more."""
        self._places[job_id].state = "closed"

    def close_all(self) -> None:
        for place in self._places.values():
            place.state = "closed"

    def pop(self) -> T | None:
        """The next item whose turn has come, if there is one."""
        while self._places:
            place = next(iter(self._places.values()))
            if place.items:
                return place.items.pop(0)
            if place.state != "closed":
                break
            self._places.popitem(last=False)
        return None
