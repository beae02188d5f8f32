"""The last line of the terminal during `map` and `run`: progress, failures and time left."""

from __future__ import annotations

import sys
import time

from rich.console import Console
from rich.text import Text

_REDRAW = 0.1
_ERASE = "\r\x1b[K"


class StatusLine:
    """Draws the line by hand: rich's live display cannot pass on jobs' output, which is bytes on two streams."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._began = time.monotonic()
        self._drawn_at = 0.0
        self._ended_before = 0
        self._shown = False
        self.mid_line = False
        """Whether a job's output has left the cursor in the middle of a line."""

    def draw(self, done: int, failed: int, left: int, *, more: bool = False) -> None:
        """With `more`, the input goes on, so that the total and the time left are not known."""
        now, ended = time.monotonic(), done + failed
        if not left:  # time spent waiting for jobs says nothing about their speed
            self._began, self._ended_before = now, ended
        if self._shown and now - self._drawn_at < _REDRAW:
            return
        line = Text(f"{ended:,}/{ended + left:,}{'+' * more}", "bold")
        if failed:
            line.append(f"  {failed:,} failed", "red")
        if not left:
            line.append("  waiting for jobs", "dim")
        elif ended > self._ended_before and not more:
            line.append(f"  {clock(left * (now - self._began) / (ended - self._ended_before))} left")
        width = self._console.width - 1
        if left and not more and (cells := min(40, width - len(line) - 2)) >= 5:
            filled = cells * ended // (ended + left)
            full, empty = "#-" if self._console.options.ascii_only else "━─"
            line = Text.assemble((full * filled, "green"), (empty * (cells - filled), "dim"), "  ", line)
        line.truncate(width)
        with self._console.capture() as rendered:
            self._console.print(line, end="")
        _write("\n" * self.mid_line + _ERASE + rendered.get())
        self._shown, self._drawn_at, self.mid_line = True, now, False

    def erase(self) -> None:
        """Leave the cursor at the start of an empty line."""
        if self._shown or self.mid_line:
            _write("\n" * self.mid_line + _ERASE)
            self._shown = self.mid_line = False


def clock(seconds: float) -> str:
    minutes, second = divmod(max(0, round(seconds)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}" if minutes >= 60 else f"{minutes}:{second:02}"


def _write(text: str) -> None:
    sys.stderr.write(text)
    sys.stderr.flush()
