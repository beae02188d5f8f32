"""The caller's handle on a template process."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection

from ..._worker import tree
from ..._worker.plan import NEWS, REQUEST, STACK_FILE, socket_of

_LAST_MOMENT = 0.25


class Template:
    """It also stands for the spares that replace the template."""

    def __init__(
        self,
        pid: int,
        link: Connection,
        fresh: subprocess.Popen[bytes] | None,
        pins: object,
        left_behind: Sequence[str] = (),
    ) -> None:
        self.link = link
        self.left_behind = left_behind
        """The names of the caller's threads that the fork did not copy."""
        self._pid = self._group = pid
        self._fresh, self._pins = fresh, pins
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)

    def ask_for(self, indexes: Iterable[int]) -> None:
        """Have these workers forked."""
        with contextlib.suppress(OSError):  # its death is the next news
            os.write(self.link.fileno(), b"".join(REQUEST.pack(self._pid, index) for index in indexes))

    def tell(self, notice: tuple[int, int]) -> None:
        """It never waits, since the template may be stopped."""
        with contextlib.suppress(OSError), socket_of(self.link) as link:
            link.send(REQUEST.pack(*notice), socket.MSG_DONTWAIT)

    def has_news(self) -> bool:
        return not self.link.closed and bool(self._poller.poll(0))

    def news(self) -> list[tuple[int, int, int]]:
        """Call it when the link is readable. It is empty once the template is gone, and no spare is left.

        The number of a `STACK_FILE` is its descriptor, or -1 if this process can open no more.
        """
        try:
            with socket_of(self.link) as link:  # a read takes at most one message that has a descriptor
                data, fds, _, _ = socket.recv_fds(link, NEWS.size << 10, 1)
        except ConnectionError:
            return []
        file = fds[0] if fds else -1
        if fds:
            os.set_inheritable(file, False)
        return [
            (kind, index, file if kind == STACK_FILE else number)
            for kind, index, number in NEWS.iter_unpack(data)
        ]

    def children(self) -> list[int]:
        return tree.children(self._pid) if self._pid else []

    def reap(self, successor: int = 0) -> int | None:
        """The exit code of the template that has died, if it was this process's child."""
        dead, self._pid = self._pid, successor
        if self._fresh and self._fresh.pid == dead:
            return self._fresh.wait()
        try:
            return os.waitstatus_to_exitcode(os.waitpid(dead, 0)[1]) if dead else None
        except ChildProcessError:  # it was a spare, or the program ignores SIGCHLD or reaps children itself
            return None

    def end(self) -> None:
        """It gets a moment in which to reap its spare, which might otherwise stay a zombie."""
        if self.link.closed:
            return
        with self.link, socket_of(self.link) as link:
            try:
                link.settimeout(_LAST_MOMENT)
                link.shutdown(socket.SHUT_WR)
                while link.recv(4096):
                    pass
            except TimeoutError:
                tree.kill_group(self._group)
                tree.send(self._pid, signal.SIGKILL)
            except OSError:  # it is gone
                pass
        self.reap()
