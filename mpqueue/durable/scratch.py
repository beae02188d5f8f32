"""A private temporary folder that is removed however its process ends, even by SIGKILL."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import weakref
from contextlib import suppress

# A killed process cannot clean up, so a shell reads from a pipe, and removes the folder if the pipe closes
# without a line. The shell runs in the background, so that the program's own `os.wait` never finds it. It tries
# twice, because a worker that outlives the process by a moment may add a file just as the folder has been emptied.
_CLEANUP_SCRIPT = 'exec 3<&0; (read -r line <&3 || rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }) &'


class ScratchFolder:
    """Lasts until it is collected or the process ends."""

    def __init__(self) -> None:
        self.path = os.path.join(tempfile.gettempdir(), f"mpqueue-{os.urandom(12).hex()}")
        read_fd, write_fd = os.pipe()
        weakref.finalize(self, _remove, self.path, write_fd, os.getpid())
        try:
            subprocess.run(
                ["/bin/sh", "-c", _CLEANUP_SCRIPT, "mpqueue-cleanup", self.path],
                stdin=read_fd,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"PATH": os.defpath},
                start_new_session=True,
                check=True,
            )
        finally:
            os.close(read_fd)
        os.mkdir(self.path, 0o700)  # Only now, so that no kill can come between the folder and its shell.


def _remove(path: str, write_fd: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child leaves the folder to its parent
        shutil.rmtree(path, ignore_errors=True)
        with suppress(BrokenPipeError):
            os.write(write_fd, b"\n")  # ends the shell even if a forked child keeps the pipe open
    os.close(write_fd)
