"""Makes `sqlite.sql` and `redis.jsonl`: stores of format 1, as the first release wrote them.

    python -m tests.durable.format_1.dump    # in a clone that has the commit

That commit's code runs `fill.py` on an empty store of each kind. The dumps differ from those stores in two ways.
Paths and the machine's identity are replaced, and times are moved back, so that they are past on any clock.
Never make the dumps with later code: a new format gets a folder of its own.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import redis

from tests.durable.servers import RedisServer
from tests.programs import ROOT

COMMIT = "34a729c9aa56bc279824a8450d94b8348b680da2"
HERE = Path(__file__).parent
WRITTEN_AT = 1_700_000_000


def dump_sqlite(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        for pragma in ("page_size", "journal_mode", "application_id", "user_version"):
            yield f"PRAGMA {pragma} = {db.execute(f'PRAGMA {pragma}').fetchone()[0]};"
        yield from db.iterdump()


def dump_redis(url):
    """Each line is a command that makes one key."""
    with redis.Redis.from_url(url, decode_responses=True) as client:
        for key in sorted(client.keys()):
            match client.type(key):
                case "string":
                    command = "SET", key, client.get(key)
                case "hash":
                    command = "HSET", key, *flatten(sorted(client.hgetall(key).items()))
                case "set":
                    command = "SADD", key, *sorted(client.smembers(key))
                case "zset":
                    scored = client.zrange(key, 0, -1, withscores=True)
                    command = "ZADD", key, *flatten((score, member) for member, score in scored)
                case "stream":
                    [(entry, fields)] = client.xrange(key)
                    command = "XADD", key, entry, *flatten(fields.items())
            yield json.dumps(command, ensure_ascii=False)


def flatten(pairs):
    return [each for pair in pairs for each in pair]


def load(dumps, location):
    """Fill an empty store from the dumps in this folder."""
    if "://" in location:
        with redis.Redis.from_url(location) as client:
            for line in (dumps / "redis.jsonl").read_bytes().splitlines():
                client.execute_command(*json.loads(line))
    else:
        with contextlib.closing(sqlite3.connect(location)) as db:
            db.executescript((dumps / "sqlite.sql").read_text(encoding="utf-8"))


def make_portable(text, folder):
    def move_back(match):
        seconds = float(match[0])
        return f"{seconds - (now - WRITTEN_AT):.6f}" if abs(seconds - now) < 30 * 86400 else match[0]

    now, host = int(time.time()), re.escape(socket.gethostname())
    text = text.replace(str(folder), "/app").replace(sys.base_prefix, "/usr").replace(sys.prefix, "/usr")
    text = re.sub(rf"{host}(?=:\d+:[0-9a-f]{{8}}|\\?\", \\?\"machine)", "example", text)
    text = re.sub(r"[0-9a-f-]{36} pid:\[\d+\]", "00000000-0000-0000-0000-000000000000 pid:[1]", text)
    return re.sub(r"\b(\d{10}\.\d+|\d\.\d+e\+09)\b", move_back, text)


def main(folder, commit=COMMIT, here=HERE):
    archive = subprocess.check_output(["git", "archive", commit, "mpqueue"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for name in ("fill.py", "tasks.py"):
        shutil.copy(here / name, folder)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    with RedisServer(folder) as server:
        for name, location, dump in [
            ("sqlite.sql", folder / "jobs.db", dump_sqlite),
            ("redis.jsonl", server.url, dump_redis),
        ]:
            subprocess.run([sys.executable, "fill.py", location], cwd=folder, env=environment, check=True)
            text = "".join(f"{line}\n" for line in dump(location))
            (here / name).write_text(make_portable(text, folder), encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
