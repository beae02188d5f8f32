"""A real Redis server on a free loopback port, for tests and benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import pytest


@contextlib.contextmanager
def reserved_port():
    """A port that refuses connections until a server asks for it by number. Meanwhile no other test is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def require(program):
    """Skip without the program, except in CI, where a skip would hide that nothing was tested."""
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


class RedisServer:
    def __init__(self, folder, *options, tls=False):
        require("redis-server")
        self._reservation = contextlib.ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        self.url = f"redis://127.0.0.1:{self.port}/0"
        ports = ["--port", "0", "--tls-port", self.port] if tls else ["--port", self.port]
        words = ["redis-server", "--bind", "127.0.0.1", *ports, "--dir", folder, "--save", "", *options]
        self._command = [str(word) for word in words]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._reservation.close()

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while True:
            assert self._process.poll() is None, "redis-server did not start"
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
            except ConnectionRefusedError:
                time.sleep(0.005)

    def kill(self):
        self._process.kill()
        self._process.wait()
