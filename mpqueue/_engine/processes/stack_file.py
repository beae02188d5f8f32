"""Gets a worker's Python stack from the file that `_worker/stacks.py` writes, and makes it read like a traceback."""

from __future__ import annotations

import os
import re
import time
import traceback

from ..._codec.frames import PACKAGE, source_line
from ..._mutex import Mutex
from ..._worker import stacks, template, tree
from ..._worker.context import INTERRUPT

_FORCE_AFTER, _GIVE_UP_AFTER = 0.1, 1.0
_LARGEST = 1 << 20

# What `faulthandler` writes. These are compiled at their first use.
_DUMP = (
    r"(?m)^(?=Fatal Python error|Stack)(?<!GIL is disabled>\n)"  # after those words, a crash's dump goes on
)
_THREAD = r"(?m)^(.*) \(most recent call first\):\n((?:  .*\n)*)"
_FRAME = r'(?m)^  File "(.*)", line (\d*)\?* in (.*)'
_ESCAPE = r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
_CUT_SHORT = "  ...\n"


class StackFile:
    """Any thread may use it. With no file, or once it is closed, every stack is empty."""

    def __init__(self, file: int | None = None) -> None:
        self._file = file
        self._start = 0
        self._mutex = Mutex()

    def take(self, pid: int) -> str:
        """Ask the worker for its stack, and wait for the answer.

        A forced dump could find a running interpreter between two frames, so the worker is first asked to make one.
        """
        if self._file is None:
            return ""
        self.forget()
        tree.send(pid, INTERRUPT)  # with no order on the row, it interrupts nothing
        self._await_dump(_FORCE_AFTER)
        self.force(pid)
        self._await_dump(_GIVE_UP_AFTER)
        return self.text()

    def force(self, pid: int) -> None:
        """Have the stack written even from inside C, unless the worker has begun to write it."""
        if self._file is not None and not self._dumps()[-1]:
            tree.send(pid, stacks.FORCE)

    def forget(self) -> None:
        """What has been written so far is out of date."""
        with self._mutex:
            if self._file is not None:
                self._start = os.fstat(self._file).st_size
                if self._start > _LARGEST:
                    os.ftruncate(self._file, 0)
                    self._start = 0

    def is_complete(self) -> bool:
        """Whether there is nothing more to wait for."""
        return self._file is None or _is_whole(self._dumps()[-1])

    def text(self, *, of_crash: bool = False) -> str:
        """The last stack that was written. The main thread, which runs the job, comes first."""
        *earlier, dump = self._dumps()
        if of_crash and not dump.startswith("Fatal"):
            return ""
        if not (of_crash or _is_whole(dump)):
            # A worker that was asked twice may be killed in its second answer.
            dump = next(filter(_is_whole, reversed(earlier)), dump)
        return "".join(
            f"{title if number else 'Stack'} (most recent call last):\n{frames}"
            for number, (title, lines) in enumerate(reversed(re.findall(_THREAD, _unescape(dump))))
            if (frames := _format(lines))
        ).rstrip()

    def close(self) -> None:
        with self._mutex:
            file, self._file = self._file, None
        if file is not None:
            os.close(file)

    def disown(self) -> None:
        """Called in a forked child, where the thread that held the mutex may be gone."""
        self._mutex = Mutex()
        self.close()

    def _await_dump(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_complete() and time.monotonic() < deadline:
            time.sleep(0.001)

    def _dumps(self) -> list[str]:
        with self._mutex:
            if self._file is None:
                return [""]
            written = os.pread(self._file, max(0, os.fstat(self._file).st_size - self._start), self._start)
        return re.split(_DUMP, written.decode(errors="replace"))


def _is_whole(dump: str) -> bool:
    """A dump ends with the main thread's outermost frames."""
    return dump.endswith(_CUT_SHORT) or template.__file__ in _unescape(dump)


def _format(lines: str) -> str:
    """One thread's frames, outermost first, without mpqueue's."""
    frames = []
    for file, number, name in re.findall(_FRAME, lines):
        if file == template.__file__:  # beyond it are those of the caller, which a fork inherits
            break
        if not file.startswith(PACKAGE):
            frames.append((file, int(number or 0), name, source_line(file, int(number or 0))))
    cut_short = frames and lines.endswith(_CUT_SHORT) and template.__file__ not in lines
    return (_CUT_SHORT if cut_short else "") + "".join(traceback.format_list(frames[::-1]))


def _unescape(dump: str) -> str:
    """`faulthandler` writes ASCII only. Control characters stay escaped."""

    def character(escape: re.Match[str]) -> str:
        meant = chr(min(int(escape[0][2:], 16), 0x10FFFF))
        return meant if meant.isprintable() else escape[0]

    return re.sub(_ESCAPE, character, dump)
