"""Asks a forked template whether a large object has changed since the fork.

The template's memory is the caller's as it was then. So the caller need not look at all of its data when a pool
starts, nor send what a later job turns out to reach.
"""

from __future__ import annotations

import array
import contextlib
import os
import socket
from collections.abc import Mapping

from .._channel.segment import die_with_parent
from .._codec.catalog import Holder
from .digest import digester_for

_LONGEST = 1 << 16


def is_unchanged(link: socket.socket, addresses: list[int], digest: bytes, patience: float) -> bool:
    """`addresses` are the object's, and then those that its digest marks. If in doubt, it has changed."""
    question = array.array("Q", addresses).tobytes()
    if len(question) > _LONGEST // 2:
        return False
    with contextlib.suppress(OSError):
        link.settimeout(patience)
        link.send(question)
        while not (reply := link.recv(_LONGEST)).startswith(question):
            pass  # It was the late reply to an earlier question.
        return reply == question + digest
    return False


def answer(link: socket.socket, inherited: Mapping[int, Holder]) -> list[int]:
    """Reply to one question in a child, and return the pids to reap.

    The template itself must not run libraries' code, nor touch pages that it shares with the workers.
    """
    question, digest = link.recv(_LONGEST), b""
    try:
        if pid := os.fork():
            return [pid]
    except OSError:
        link.send(question)
        return []
    try:
        die_with_parent()
        address, *marked = array.array("Q", question)
        digest = digester_for(marked, by_address=True).of(inherited[address]())
    finally:
        with contextlib.suppress(OSError):
            link.send(question + digest)
        os._exit(0)
