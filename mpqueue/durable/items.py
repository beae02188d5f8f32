"""The jobs of `task.map`: their IDs, and the stamps of the files that they name."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .._policy.middleware import Middleware
from .._resume.stamps import possible_paths, stamps_of, working_folder
from ..validators import JobInfo
from .execution import call_task
from .payload import with_tag

_DIGEST = re.compile(":[0-9a-f]{32}")


def item_id(name: str, payload: str) -> str:
    """It is the same for equal items, in whatever order their dicts were filled."""
    text = json.dumps(json.loads(payload), sort_keys=True)
    return f"{name}:{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"


def paths_in(args: Sequence[Any]) -> Sequence[str]:
    from .._resume.fingerprint import Fingerprinter  # A worker that runs no map never needs it.

    (notes := Fingerprinter(arguments=True)).of(args)
    return possible_paths(notes.texts)


def files_tag(paths: Sequence[str], folder: str) -> bytes:
    """A hash of the stamps, or nothing if the paths name no file."""
    stamps = stamps_of(paths, folder)
    return hashlib.blake2b(stamps, digest_size=8).digest() if stamps else b""


def call_and_stamp(middleware: Sequence[Middleware], task: Callable[..., Any], job: JobInfo) -> str:
    """Runs in a worker. The result of a map's item is tagged with its files as they are at the job's end."""
    if not (job.id.startswith(job.name) and _DIGEST.fullmatch(job.id, len(job.name))):
        return call_task(middleware, task, job)
    paths, folder = paths_in(job.args), working_folder()
    return with_tag(call_task(middleware, task, job), files_tag(paths, folder))
