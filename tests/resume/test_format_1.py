"""What the last release of format 1 has kept opens whole, and is reused unless the stricter rule doubts it."""

import abc
import collections
import contextlib
import dataclasses
import enum
import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from mpqueue._resume.fingerprint import Fingerprinter
from mpqueue._resume.freshness import BasisBuilder
from mpqueue.durable.locations import open_store
from mpqueue.durable.store import pages
from tests.durable.format_1.dump import load
from tests.durable.servers import RedisServer
from tests.durable.support import location, on_each_store  # noqa: F401
from tests.resume.format_1 import tasks

DUMPS = Path(tasks.__file__).parent
RESULTS = {
    name: list(map(fn, items)) if name != "files" else [5] for name, (fn, items, _) in tasks.MAPS.items()
}


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tasks.make_photo()


def with_runs(**runs):
    return {name: (results, runs.get(name, 0)) for name, results in RESULTS.items()}


def test_its_checkpoints_resume(caplog):
    for each in DUMPS.glob("*.ckpt"):
        os.chmod(shutil.copy(each, "."), 0o600)
    assert tasks.run_maps() == with_runs(dicts=1, outputs=1)
    assert caplog.text.count("because an earlier mpqueue did not record") == 2
    assert Path("version.ckpt").read_bytes() == (DUMPS / "version.ckpt").read_bytes().replace(
        b"1\n", b"2\n", 1
    )
    os.utime("photo")
    assert tasks.run_maps() == with_runs(files=1, version=1)


@on_each_store
def test_its_maps_of_tasks_resume(location, caplog):  # noqa: F811
    load(DUMPS, location)
    assert tasks.run_tasks(location) == with_runs(outputs=1)
    assert caplog.text.count("because an earlier mpqueue did not record") == 1
    os.utime("photo")
    assert tasks.run_tasks(location) == with_runs(files=1, version=1)


@on_each_store
def test_its_maps_in_the_shell_resume(location):  # noqa: F811
    load(DUMPS, location)
    call = [sys.executable, "-m", "mpqueue", "map", "--store", location]
    plain, filled = (subprocess.run([*call, *each], cwd="/", capture_output=True) for each in tasks.COMMANDS)
    assert (plain.stdout, filled.stdout) == (b"", b"1 b.png\n")
    assert b"skipped 2 jobs" in plain.stderr and b"an earlier mpqueue did not record" in filled.stderr


def records(place):
    with contextlib.closing(open_store(place)) as store:
        return [record for page in pages(store) for record in page]


def open_and_die(path, steps):
    """Returns whether a child was killed, after so many steps of SQLite's virtual machine."""
    if (child := os.fork()) == 0:
        connect, counter = sqlite3.connect, itertools.count()

        def doomed(*args, **kwargs):
            db = connect(*args, **kwargs)
            db.execute("PRAGMA cache_size = 1")  # Pages then reach the file before the commit.
            db.set_progress_handler(
                lambda: next(counter) == steps and os.kill(os.getpid(), signal.SIGKILL), 1
            )
            return db

        try:
            sqlite3.connect = doomed
            open_store(path)
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_kill_at_any_step_cannot_spoil_the_migration_of_a_file():
    load(DUMPS, "old.db")
    whole = records(shutil.copy("old.db", "whole.db"))
    assert all(
        (each.payload + (each.result or ""))[-1] not in " \t" and "\t" not in each.payload for each in whole
    )
    assert [each.basis is None for each in whole] == [each.name == "$" for each in whole]
    for steps in itertools.count(0, 29):
        killed = open_and_die(path := shutil.copy("old.db", f"{steps}.db"), steps)
        assert records(path) == whole
        if not killed:
            break
    assert steps > 500


def test_a_migration_on_redis_goes_on_from_wherever_its_client_was_killed(tmp_path):
    load(DUMPS, "whole.db")
    whole = {each.id: (each.payload, each.result, each.basis, each.receipt) for each in records("whole.db")}
    with RedisServer(tmp_path) as server, redis.Redis.from_url(server.url) as admin:
        load(DUMPS, server.url)
        admin.mset({f"another program's {n}": "" for n in range(3000)})
        admin.config_set("maxmemory", 1)
        steps = 0
        while admin.get("mpqueue:format") != b"2":
            with contextlib.closing(open_store(server.url)) as store:  # Each client lives for one call.
                assert store._script(args=("survey", 2, 3, 1, "lock", "[]")) is None
            steps += 1
        found = {
            each.id: (each.payload, each.result, each.basis, each.receipt) for each in records(server.url)
        }
    assert steps > 3 and found == whole


def test_a_basis_has_no_more_parts_than_it_had_for_what_python_derives_in_a_class():
    @dataclasses.dataclass
    class Point:
        x: int

    class Shape(abc.ABC):
        @abc.abstractmethod
        def area(self): ...

    classes = Point, Shape, enum.Enum("Colour", "RED"), collections.namedtuple("Pair", "a b")
    parts = {}
    for thorough in False, True:  # Format 1 was not thorough.
        (builder := BasisBuilder(Fingerprinter(arguments=False, thorough=thorough))).add("", classes)
        parts[thorough] = builder.basis().parts
    assert parts[True] == parts[False]


def test_a_module_counts_by_the_hash_that_it_had():
    def hash_in(fn):
        return BasisBuilder.of_map(fn, None, {}).basis().parts[f"the global '{__name__}.os'"]

    assert (hash_in(lambda _: os.sep), hash_in(lambda _: os)) == ("67317b73e52886a8", "34e57b3b144dd4b3")
