"""Asks a forked template what some variables were at the fork.

The template's memory is the caller's as it was then. So the caller need not look at all of its data when a pool
starts, nor send what a later job turns out to reach.
"""

from __future__ import annotations

import contextlib
import marshal
import os
import socket
from collections.abc import Mapping
from typing import Any

from ..._channel.segment import die_with_parent
from ..._codec.catalog import Holder
from ..looking.look import Look
from ..looking.names import Path
from ..reaching.variables import members_at, value_of
from .snapshot import state_of

WHOLE, SHALLOW, MEMBERS = range(3)
"""What is asked about a path: the `ValueState` of its value, that of its identity alone, or the names in it."""


def ask(template: socket.socket, questions: list[tuple[Path, int]], patience: float) -> list[Any] | None:
    """`None` if there is no answer. Each call has a line of its own, so that no answer can come late."""
    sent = [
        ((id(path[0]) if isinstance(path[0], type) else path[0], *path[1:]), what) for path, what in questions
    ]
    with contextlib.suppress(OSError, EOFError, ValueError):
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("rb") as replies:
            with theirs:
                socket.send_fds(template, [b"?"], [theirs.fileno()])
            ours.settimeout(patience)
            ours.sendall(marshal.dumps(sent))
            ours.shutdown(socket.SHUT_WR)
            return marshal.loads(replies.read())  # type: ignore[no-any-return]
    return None


def answer(questions: socket.socket, inherited: Mapping[int, Holder]) -> list[int]:
    """Reply to one call in a child, and return the pids to reap.

    The template itself must not run libraries' code, nor touch pages that it shares with the workers.
    """
    for fd in socket.recv_fds(questions, 1, 1)[1]:
        with contextlib.suppress(OSError), socket.socket(fileno=fd) as line:
            if pid := os.fork():
                return [pid]
            try:
                die_with_parent()
                line.setblocking(True)
                asked = marshal.loads(line.makefile("rb").read())
                line.sendall(marshal.dumps([_reply(path, what, inherited) for path, what in asked]))
                line.shutdown(socket.SHUT_WR)  # The caller need not wait until this process has ended.
            finally:
                os._exit(0)
    return []


def _reply(path: Path, what: int, inherited: Mapping[int, Holder]) -> Any:
    if type(path[0]) is int:  # It is the address of a class.
        path = inherited[path[0]](), *path[1:]
    if what == MEMBERS:
        return members_at(path)
    value = value_of(path)
    return tuple(state_of(value, Look(value) if what == WHOLE else None))
