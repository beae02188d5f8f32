"""Which queue gives the next job: smooth weighted round robin."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence, Sequence

from . import checks

DEFAULT_QUEUE = "default"


def check_queues(queues: Mapping[str, int] | None) -> dict[str, int]:
    if queues is None:
        return {DEFAULT_QUEUE: 1}
    if not isinstance(queues, Mapping):
        raise TypeError(f"queues must map names to weights, like {{'default': 1}}, got {queues!r}")
    if not queues:
        raise ValueError(f"queues must name at least one queue, got {queues!r}")
    for name in queues:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"a queue's name must be a string that is not blank, got {name!r}")
    return {name: checks.count(f"the weight of queue {name!r}", weight) for name, weight in queues.items()}


def pick(weights: Sequence[int], credits: MutableSequence[int], ready: Sequence[int]) -> int:
    """Choose among the queues numbered in `ready`, and update `credits`, which start as zeros.

    Each ready queue earns its weight, and the richest pays for the round. The turns of a heavy queue are
    therefore spread between those of the light ones, and an empty queue saves nothing up.
    """
    best, total = ready[0], 0
    for queue in ready:
        total += weights[queue]
        credits[queue] += weights[queue]
        if credits[queue] > credits[best]:
            best = queue
    credits[best] -= total
    return best
