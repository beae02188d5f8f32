"""What the caller adds to the frames of a job's traceback or stack."""

from __future__ import annotations

import linecache
import os
import re
from types import TracebackType

from .._compiled import FRAME_PREFIX

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep

_FRAME_WITHOUT_SOURCE = r'(?m)^([ |]+)File "(.*)", line (\d+), in .*\n(?!\1  \S)'


def with_source(traceback: str) -> str:
    """Fill in the lines that a worker could not show, since only the caller has the text of a notebook's cells."""

    def fill(frame: re.Match[str]) -> str:
        line = source_line(frame[2], int(frame[3]))
        return f"{frame[0]}{frame[1]}  {line}\n" if line else frame[0]

    return re.sub(_FRAME_WITHOUT_SOURCE, fill, traceback)


def source_line(file: str, number: int) -> str:
    if file.startswith("<python-input-"):  # the REPL has a cache of its own in newer Pythons
        for (name, *_), (_, _, lines, _) in list(getattr(linecache, "_interactive_cache", {}).items()):
            if name == file:
                return "".join(lines[number - 1 : number]).strip()
    return linecache.getline(file, number).strip()


def from_the_job(traceback: TracebackType | None) -> TracebackType | None:
    """Leave out the frames by which mpqueue has called the job."""
    while traceback and traceback.tb_frame.f_code.co_filename.startswith((PACKAGE, FRAME_PREFIX)):
        traceback = traceback.tb_next
    return traceback
