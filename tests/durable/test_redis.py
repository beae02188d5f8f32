import subprocess
import sys
import threading
import traceback

import pytest
import redis

import mpqueue
from tests.durable.servers import RedisServer, free_port, require
from tests.jobs import eventually, notes

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def told(error):
    """All that a traceback shows, other than lines of source."""
    return "".join(line for line in traceback.format_exception(error) if not line.startswith("  File"))


def test_a_password_is_used_and_never_shown(tmp_path):
    with RedisServer(tmp_path, "--requirepass", "se/cret") as server:
        with mpqueue.JobQueue(server.url.replace("//", "//:se%2Fcret@")) as jobs:
            assert jobs.push("t").state == "todo"
            assert repr(jobs) == f"<JobQueue {server.url}>"
        for url in (server.url.replace("//", "//:wrong-cret@"), f"{server.url}?password=wrong-cret"):
            with mpqueue.JobQueue(url) as jobs, pytest.raises(mpqueue.StoreError, match="password") as caught:
                jobs.push("t")
            assert "cret" not in told(caught.value)


@pytest.mark.parametrize(
    "rest",
    [":se/cret@{}/0", ":123/cret@{}", ":se#cret@{}", ":se?cret@{}", ":secret@{}/jobs", ":secret@{}?x=1"],
)
def test_a_malformed_url_is_refused_without_its_password(rest):
    with pytest.raises(ValueError, match="expected a URL like") as caught:
        mpqueue.JobQueue("redis://" + rest.format("127.0.0.1:1"))
    assert "cret" not in told(caught.value)


def test_an_unreachable_server_fails_push_and_health():
    with mpqueue.JobQueue(f"redis://:secret@127.0.0.1:{(port := free_port())}/0") as jobs:
        with pytest.raises(mpqueue.StoreError, match=f"127.0.0.1:{port}.*refused") as caught:
            jobs.push("t")
        assert jobs.health() == (False, str(caught.value), 0)
        assert "secret" not in told(caught.value)


def test_tls_verifies_the_certificate_and_its_name(tmp_path):
    require("openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    options = ("--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no")
    with RedisServer(tmp_path, *options, tls=True) as server:
        trusting = f":{server.port}/0?ssl_ca_certs={certificate}"
        with mpqueue.JobQueue(f"rediss://127.0.0.1{trusting}") as jobs:
            assert jobs.push("t").state == "todo"
        for url in (f"rediss://127.0.0.1:{server.port}/0", f"rediss://localhost{trusting}"):
            with mpqueue.JobQueue(url) as jobs, pytest.raises(mpqueue.StoreError, match="verify failed"):
                jobs.push("t")


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    with RedisServer(tmp_path) as server, redis.Redis(port=server.port, host="127.0.0.1") as client:
        client.set("mpqueue:format", 2)
        with mpqueue.JobQueue(server.url) as jobs, pytest.raises(mpqueue.StoreError, match="has format 2"):
            jobs.push("t")
        assert client.keys() == [b"mpqueue:format"]


def test_a_full_server_refuses_a_push_whole(tmp_path):
    pushed = []
    with RedisServer(tmp_path, "--maxmemory", "3mb") as server, mpqueue.JobQueue(server.url) as jobs:
        with pytest.raises(mpqueue.StoreError, match="maxmemory"):
            while True:
                pushed.append(jobs.push("t", "x" * 50_000))
        assert list(jobs.list()) == pushed
        assert jobs.stats().todo == len(pushed)


def test_a_job_that_ends_during_an_outage_is_recorded_after_it(tmp_path, caplog):
    with RedisServer(tmp_path, *DURABLE) as server, mpqueue.JobQueue(server.url, lease=0.3) as jobs:

        @jobs.task
        def waits():
            with open(tmp_path / "log", "a", buffering=1) as log:
                print("started", file=log)
                eventually((tmp_path / "go").exists)
                print("ended", file=log)
            return "kept"

        job = waits.push()
        jobs.start(1)
        eventually(lambda: notes(tmp_path / "log"))
        server.kill()
        (tmp_path / "go").touch()
        eventually(lambda: "ended" in notes(tmp_path / "log") and "trying again" in caplog.text)
        with pytest.raises(mpqueue.StoreError):
            job.result(0)
        (restart := threading.Timer(0.2, server.start)).start()
        assert (job.result(20), job.attempts, notes(tmp_path / "log")) == ("kept", 1, ["started", "ended"])
        restart.join()


def test_a_runner_that_starts_during_an_outage_waits_unless_it_runs_until_empty(tmp_path, caplog):
    with RedisServer(tmp_path) as server, mpqueue.JobQueue(server.url) as jobs:
        server.kill()
        jobs.register("abs", abs)
        with pytest.raises(mpqueue.StoreError, match="refused"):
            jobs.run(1, until_empty=True)
        jobs.start(1)
        eventually(lambda: "trying again" in caplog.text)
        server.start()
        assert jobs.push("abs", -1).result(20) == 1
        server.kill()
    assert "has stopped" not in caplog.text


def test_a_missing_extra_says_how_to_install_it():
    script = "import sys, mpqueue; sys.modules['redis'] = None; mpqueue.JobQueue('redis://127.0.0.1:1')"
    assert (
        "pip install redis"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
