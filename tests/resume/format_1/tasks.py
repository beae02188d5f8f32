"""The maps whose results are in this folder. Both the old code and today's run them.

Those with no version are of libraries' functions, since the user's own count by bytecode, which differs by Python.
"""

import os
from pathlib import Path

import mpqueue

DICTS = [{"b": 1, "a": 2}]
MAPS = {  # the function, the items, and the version
    "numbers": (abs, [-1, -1, -2.5], None),
    "files": (os.path.getsize, ["photo"], None),
    "dicts": (len, DICTS, None),
    "outputs": ("{}.png".format, ["a"], None),
    "version": (lambda item: f"{len(item)}.png", [*DICTS, "photo"], 1),
}
COMMANDS = [["echo", ":::", "a", "a"], ["echo", "{#}", "{.}.png", ":::", "b"]]


def make_photo():
    Path("photo").write_text("12345")
    os.utime("photo", (10**9, 10**9))


def run_maps():
    """Gives the results of each, and how many items ran."""
    found = {}
    for name, (fn, items, version) in MAPS.items():
        with mpqueue.Pool(inline=True, initializer=str) as pool:
            view = pool.options(seed=1 if version else None)
            results = list(view.map(fn, items, checkpoint=f"{name}.ckpt", version=version))
            found[name] = results, pool.stats().succeeded
    return found


def run_tasks(location):
    """The same for `task.map`."""
    found, events = {}, []
    with mpqueue.JobQueue(location, on_event=events.append) as jobs:
        for name, (fn, items, version) in MAPS.items():
            results = list(jobs.register(name, fn).map(items, version=version, max_workers=1))
            found[name] = results, sum(each.kind == "succeeded" for each in events)
            events.clear()
    return found
