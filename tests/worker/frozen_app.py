"""An application to be frozen. It says so each time that it starts."""

import multiprocessing
import os
import sys

import mpqueue

print("started", flush=True)
if os.environ.get("ALREADY_STARTED"):
    sys.exit("the application has been started again")
os.environ["ALREADY_STARTED"] = "1"
OFFSET = 10


def add(number):
    return number + OFFSET


for method in "fork", "spawn":
    with mpqueue.Pool(2, multiprocessing.get_context(method)) as pool:
        crash = pool.submit(os._exit, 3).exception()
        print(list(pool.map(add, range(3))), type(crash).__name__)
