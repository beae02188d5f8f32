"""Fixtures and helpers that the tests of the durable queue and of the shell share."""

import contextlib
import os
import subprocess

import psutil
import pytest

from tests.durable.servers import RedisServer


@pytest.fixture(params=["sqlite", "redis"])
def location(request, tmp_path):
    """Where an empty store of each kind is."""
    if request.param == "sqlite":
        yield str(tmp_path / "jobs.db")
    else:
        with RedisServer(tmp_path) as server:
            yield server.url


@pytest.fixture(autouse=True)
def cached_bytecode(monkeypatch, tmp_path_factory):
    """These tests start hundreds of interpreters, each several times slower if it has to compile."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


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


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
