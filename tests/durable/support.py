"""Fixtures and helpers that the tests of the durable queue and of the shell share."""

import contextlib
import os
import subprocess

import pytest

from tests.durable.servers import RedisServer
from tests.programs import EXHAUSTIVE

STORES = ["sqlite", "redis"]
on_each_store = pytest.mark.parametrize("location", STORES, indirect=True)
"""Runs a test on Redis even when the run is not exhaustive."""


@pytest.fixture(params=STORES if EXHAUSTIVE else STORES[:1])
def location(request, tmp_path):
    """The path or URL of an empty store."""
    if request.param == "sqlite":
        yield str(tmp_path / "jobs.db")
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


@pytest.fixture(autouse=True)
def cached_bytecode(monkeypatch):
    """These tests start hundreds of interpreters, each several times slower if it has to compile."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.fixture
def spawn(tmp_path):
    """Start a program in `tmp_path` as the leader of a session. It is killed if it outlives the test."""
    with contextlib.ExitStack() as stack:

        def start(*command, **options):
            options = {"cwd": tmp_path, "start_new_session": True, "stdin": subprocess.DEVNULL} | options
            process = stack.enter_context(subprocess.Popen([os.fspath(word) for word in command], **options))
            stack.callback(process.kill)
            return process

        yield start
