"""The script that takes one sample: it reads a pickled call from stdin, and prints the result as JSON.

Each sample has a process of its own, because an open pool leaves threads and memory that would slow the next.
"""

import json
import pickle
import sys
from typing import Any

SETTINGS: dict[str, Any] = {"scale": 3, "offset": 1, "format": "jpeg", "sizes": [64, 256]}


# The functions of a script are sent differently from a module's, so these have to live in `__main__`.
def echo(value: int) -> int:
    return value


def scale(value: int) -> Any:
    return value * SETTINGS["scale"]


# Set by the workloads that need them.
TABLE: Any = None
WEIGHTS: Any = None


def look_up(value: int) -> Any:
    return TABLE[value] + WEIGHTS.item(value)


if __name__ == "__main__":
    print(json.dumps(pickle.load(sys.stdin.buffer)()))
