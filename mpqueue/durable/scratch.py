"""A private folder for files that need a name, which no end of its process leaves behind."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress

# A killed process cannot clean up, so a shell does when the process's end of a pipe closes with nothing said.
# It waits in the background, where it is no child for the program's own `wait` to find.
_JANITOR = 'exec 3<&0; (read -r line <&3 || rm -rf -- "$1") &'


class ScratchFolder:
    """Lasts until it is collected or the process ends."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="mpqueue-")
        outlet, inlet = os.pipe()
        weakref.finalize(self, _remove, self.path, inlet, os.getpid())
        try:
            subprocess.run(
                ["/bin/sh", "-c", _JANITOR, "mpqueue-janitor", self.path],
                stdin=outlet,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,
                check=True,
            )
        finally:
            os.close(outlet)


def _remove(path: str, inlet: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves the folder to its parent
        shutil.rmtree(path, ignore_errors=True)
        with suppress(BrokenPipeError):
            os.write(inlet, b"\n")  # such a child may keep the pipe open
    os.close(inlet)
