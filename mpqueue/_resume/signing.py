"""Signs the records of a checkpoint that its disk cannot keep private, with a secret in the user's home folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile


class Signer:
    SIZE = 16

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self.name = self.sign(b"name").hex().encode()
        """Tells this secret from others."""

    def sign(self, data: bytes) -> bytes:
        return hashlib.blake2b(data, key=self._secret, digest_size=self.SIZE).digest()


def path_of_secret() -> str:
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "mpqueue", "secret")


def is_private(status: os.stat_result, rights: int = 0o022) -> bool:
    """Whether the file is the user's, and others have none of these rights."""
    return status.st_uid == os.geteuid() and not status.st_mode & rights


def own_secret() -> bytes:
    """It is made at its first use. Raises `OSError`."""
    if not os.path.exists(path := path_of_secret()):
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), buffering=0) as new:
            new.write(os.urandom(32))
            os.fsync(new)
            with contextlib.suppress(FileExistsError):  # Another run was first.
                os.link(new.name, path)
    with open(path, "rb") as file:
        if not is_private(os.fstat(file.fileno()), 0o066):
            raise PermissionError(None, "it is not private")
        return file.read(32)
