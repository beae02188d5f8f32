import multiprocessing
import subprocess
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import mpqueue
from mpqueue.durable.store import LOCK
from tests.durable.servers import RedisServer, require, reserved_port
from tests.jobs import eventually, notes

DURABLE = ("--appendonly", "yes", "--appendfsync", "always")


def told(error):
    """All that a traceback shows, other than lines of source."""
    return "".join(line for line in traceback.format_exception(error) if not line.startswith("  File"))


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path) as server:
        yield server


@pytest.fixture
def admin(server):
    client = redis.Redis("127.0.0.1", server.port)
    yield client
    client.connection_pool.disconnect()  # `close` leaves it connected in redis-py 5.0.0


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
    with reserved_port() as port, mpqueue.JobQueue(f"redis://:secret@127.0.0.1:{port}/0") as jobs:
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


def test_a_newer_format_is_refused_and_left_alone(server, admin):
    admin.set("mpqueue:format", 3)
    with mpqueue.JobQueue(server.url) as jobs, pytest.raises(mpqueue.StoreError, match="has format 3"):
        jobs.push("t")
    assert admin.keys() == [b"mpqueue:format"]


def test_a_full_server_refuses_a_push_whole(tmp_path):
    pushed = []
    with RedisServer(tmp_path, "--maxmemory", "3mb") as server, mpqueue.JobQueue(server.url) as jobs:
        with pytest.raises(mpqueue.StoreError, match=r"is full: .*maxmemory"):
            while True:
                pushed.append(jobs.push("t", "x" * 50_000))
        assert list(jobs.list()) == pushed
        assert jobs.stats().todo == len(pushed)


def test_runners_drain_a_full_server(server, admin):
    with mpqueue.JobQueue(server.url, retries=1, backoff=0.01, keep=0) as jobs:
        invert = jobs.register("invert", lambda x: 1 / x)
        invert.options(id="orphan").push(2)
        jobs._store.renew("dead", '{"host": "far", "machine": "far", "processes": []}', 0)
        assert jobs._store.claim("dead", "default", ["invert"], 1, 0)
        invert.options(id="delayed", delay=0.05).push(4)
        invert.options(id="failing").push(0)
        invert.push_many([(1,)] * 100)
        admin.config_set("maxmemory", 1)
        admin.script_flush()

        jobs.run(1, until_empty=True)
        assert [(job.id, job.attempts) for job in jobs.list()] == [
            ("orphan", 2),
            ("delayed", 1),
            ("failing", 2),
        ]
        assert (jobs.get("orphan").result(0), jobs.get("delayed").result(0)) == (0.5, 0.25)
        assert jobs.retry("failing").state == "todo"
        assert all(jobs.remove(job.id) for job in jobs.list())
        with pytest.raises(mpqueue.StoreError, match="is full"):
            invert.push(1)
        assert (list(jobs.list()), jobs._store.leases()) == ([], [])


def test_health_says_that_the_server_is_full_and_still_counts_runners(server, admin):
    with mpqueue.JobQueue(server.url) as jobs:
        admin.config_set("maxmemory", 1)
        jobs.start(1)
        ok, error, runners = jobs.health()
        assert (ok, "is full" in error, runners) == (False, True, 1)
        admin.config_set("maxmemory", 0)
        assert jobs.health() == (True, None, 1)


def test_a_full_server_can_be_locked_and_its_values_changed_but_takes_no_new_key(server, admin):
    with mpqueue.JobQueue(server.url) as jobs:
        swap = jobs._store.swap
        assert swap(b"old", None, b"1")
        admin.config_set("maxmemory", 1)
        assert swap(LOCK, None, b"cause") and swap(LOCK, b"cause", None)
        assert swap(b"old", b"1", b"2") and swap(b"old", b"2", None)
        with pytest.raises(mpqueue.StoreError, match="is full"):
            swap(b"new", None, b"1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (("maxmemory", 1), "is full"),
        (("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"), "will lose jobs .* allkeys-lru: set it"),
        (("min-replicas-to-write", 1), "replicas"),
    ],
)
def test_an_empty_push_finds_a_server_that_cannot_take_or_keep_jobs(server, admin, settings, message):
    with mpqueue.JobQueue(server.url) as jobs:
        admin.config_set("maxmemory-policy", "allkeys-lru")  # harmless while there is no limit
        assert jobs._store.push(()) == 0
        admin.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")  # no key of ours expires
        assert jobs._store.push(()) == 0
        admin.config_set(*settings)
        with pytest.raises(mpqueue.StoreError, match=message):
            jobs._store.push(())
    assert admin.keys() == []


def test_an_empty_push_needs_no_right_to_info(server, admin):
    admin.execute_command("ACL SETUSER default -info")
    with mpqueue.JobQueue(server.url) as jobs:
        assert jobs._store.push(()) == 0


def test_any_number_of_threads_can_be_in_a_push_at_once(server, admin):
    with mpqueue.JobQueue(server.url) as jobs, ThreadPoolExecutor(120) as threads:
        admin.client_pause(60_000, all=False)
        pushes = [threads.submit(jobs.push, "t", n) for n in range(120)]
        eventually(lambda: any(push.done() for push in pushes) or admin.info()["blocked_clients"] == 120)
        admin.client_unpause()
        assert {push.result() for push in pushes} == set(jobs.list())


def test_a_child_can_push_although_another_thread_was_in_a_call_at_the_fork(server):
    with mpqueue.JobQueue(server.url) as jobs:
        lock = jobs._store._client.connection_pool._lock
        with ThreadPoolExecutor(1) as other:
            other.submit(lock.acquire).result()
            child = multiprocessing.get_context("fork").Process(target=jobs.push, args=("t",))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # for the fork beside a thread
                child.start()
            other.submit(lock.release).result()
        child.join(20)
        child.kill()
        assert jobs.stats().todo == 1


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
    kinds = []
    with RedisServer(tmp_path) as server, mpqueue.JobQueue(server.url) as jobs:
        server.kill()
        jobs.register("abs", abs)
        with pytest.raises(mpqueue.StoreError, match="refused"):
            jobs.run(1, until_empty=True)
        jobs.start(1, on_event=lambda event: kinds.append(event.kind))
        eventually(lambda: "trying again" in caplog.text)
        server.start()
        assert jobs.push("abs", -1).result(20) == 1
        eventually(lambda: "succeeded" in kinds)  # The runner may hear of it later than this reader.
        server.kill()
    assert "has stopped" not in caplog.text


def test_a_missing_extra_says_how_to_install_it():
    script = "import sys, mpqueue; sys.modules['redis'] = None; mpqueue.JobQueue('redis://127.0.0.1:1')"
    assert (
        "pip install redis"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
