"""Fills the store in `sys.argv[1]`, and writes the checkpoints. `dump.py` runs this on the old code."""

import subprocess
import sys

import tasks

import mpqueue

tasks.make_photo()
tasks.run_maps()
tasks.run_tasks(sys.argv[1])
for words in tasks.COMMANDS:
    subprocess.run(
        [sys.executable, "-m", "mpqueue", "map", "--store", sys.argv[1], *words], cwd="/", check=True
    )
mpqueue.JobQueue(sys.argv[1]).register("numbers", abs).map([-3])  # It is left waiting.
