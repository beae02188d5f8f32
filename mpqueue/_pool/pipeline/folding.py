"""The caller's part in `reduce`: groups of values become the source items of a run, whose results are their totals."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..._tuples import NamedTuple
from .results import noted
from .run import Run
from .stages import SourceItem
from .steps import capture

_GROUP_BYTES = 4 << 20


class _Group(NamedTuple):
    """Neighbouring values that one job folds."""

    values: list[Any]
    nbytes: int
    start: int
    origins: list[SourceItem]
    """The item of each value. It is empty if the values are the source's own."""


def _group_size(start: int) -> int:
    """A small share of all before it, so that the workers finish together.

    Where there are many values, they are likely to be quick, and the share grows so that fewer results travel.
    """
    return min(1 + start // 32 + max(0, start - 2048) // 10, 8192)


def groups_of(codec: int, values: Iterable[Any], *, from_items: bool) -> Iterator[_Group]:
    start, iterator = 0, iter(values)
    up_to = 0 if from_items or type(values) in (list, tuple) else math.inf
    while True:
        group, origins, nbytes = [], [], 0
        for value in itertools.islice(iterator, _group_size(start)):
            if from_items:
                origins.append(value[0])
                nbytes, value = nbytes + value[0].size, value[1]
            if type(value) is str:
                size = len(value)
            else:
                value, size = capture(codec, value, up_to=up_to)
            group.append(value)
            if (nbytes := nbytes + size) > _GROUP_BYTES:
                break
        if not group:
            return
        yield _Group(group, nbytes, start, origins)
        start += len(group)


def values_of(runs: list[Run]) -> Iterator[tuple[SourceItem, Any]]:
    """Those of the first run, each after its item."""
    for item in runs[0].items():
        if item.failure:
            raise noted(item.failure[2], item.failure[1], item.index, item.source)
        results, item.results = item.results, []
        yield from ((item, value) for _, value in results)


def totals_of(items: Iterator[SourceItem]) -> Iterator[Any]:
    for item in items:
        if item.failure:
            (_, at), step, error = item.failure
            group, at = item.source, min(at, len(item.source.values) - 1)
            index, source = (
                (group.origins[at].index, group.origins[at].source)
                if group.origins
                else (group.start + at, group.values[at])
            )
            raise noted(error, step, index, source)
        yield from (value for _, value in item.results)
