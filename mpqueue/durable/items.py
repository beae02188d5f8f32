"""The jobs of `task.map`: their IDs, and the stamps of the files that they name."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from .._policy.middleware import Middleware
from .._resume.stamps import stamps_of_job, texts_in, working_folder
from ..validators import JobInfo
from .execution import call_task

_DIGEST = re.compile(":[0-9a-f]{32}")


def item_id(name: str, payload: str, *, ordered: bool = False) -> str:
    """Unless it is `ordered`, it is the same for equal items, in whatever order their dicts were filled."""
    text = payload if ordered else json.dumps(json.loads(payload), sort_keys=True)
    return f"{name}:{hashlib.blake2b(text.encode(), digest_size=16).hexdigest()}"


def call_and_stamp(
    middleware: Sequence[Middleware], task: Callable[..., Any], job: JobInfo
) -> str | tuple[str, bytes, bytes]:
    """Runs in a worker. The result of a map's item comes with the stamps of its inputs and its outputs."""
    if not (job.id.startswith(job.name) and _DIGEST.fullmatch(job.id, len(job.name))):
        return call_task(middleware, task, job)[1]
    from .._resume.fingerprint import paths_in  # A worker that runs no map never needs it.

    paths, folder = paths_in(job.args), working_folder()
    result, text = call_task(middleware, task, job)
    return text, *stamps_of_job(paths, texts_in(result), folder)
