import lzma
import os
import random
import signal
import time
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.programs import EXHAUSTIVE

# No job ends while the file "hold" exists.
HELD = """
    import lzma, os, time

    def held(data, compress=lzma.compress):
        while os.path.exists("hold"):
            time.sleep(0.005)
        return compress(data)

    lzma.compress = held
"""


@pytest.fixture
def server(start_example, patched):
    process = start_example(patched("http_offload.py", HELD), "results", "--port", 0)
    process.port = int(process.stdout.readline().rpartition(":")[2])
    return process


def ask(server, method, path, body=None, headers=()):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as connection:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.read()


def upload(server, body):
    status, path = ask(server, "POST", "/", body)
    assert status == 202
    return path.decode().strip()


def outcome(server, path):
    while (answer := ask(server, "GET", path))[0] == 202:
        time.sleep(0.01)
    return answer


def test_an_upload_comes_back_compressed(server):
    status, body = outcome(server, upload(server, b"hello " * 1000))
    assert (status, lzma.decompress(body)) == (200, b"hello " * 1000)


def test_wrong_requests_and_failed_jobs_get_their_status(server, tmp_path):
    (tmp_path / "private.xz").touch()
    assert ask(server, "GET", "/../private.xz")[0] == 404
    assert ask(server, "POST", "/", headers={"Content-Length": "-1"})[0] == 411
    assert ask(server, "POST", "/", headers={"Content-Length": str(2**30)})[0] == 413
    (tmp_path / "results").rmdir()
    assert outcome(server, upload(server, b"nowhere to go"))[0] == 500


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_finishes_the_accepted_jobs(server, tmp_path, stop):
    bodies = [random.Random(seed).randbytes(1_000_000) for seed in range(8 if EXHAUSTIVE else 4)]
    (tmp_path / "hold").touch()
    paths = [upload(server, body) for body in bodies]
    assert ask(server, "GET", paths[-1]) == (202, b"not ready\n")
    os.killpg(server.pid, stop)
    (tmp_path / "hold").unlink()
    _, errors = server.communicate(timeout=60)
    assert server.returncode == 0
    assert "Traceback" not in errors
    assert [lzma.decompress((tmp_path / "results" / path[1:]).read_bytes()) for path in paths] == bodies
