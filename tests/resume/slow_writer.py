"""Writes outputs and their sidecars in many small steps. `test_outputs.py` kills it.

The first job stops halfway until there is a file `go`, so that a kill cuts an output short however late it comes.
"""

import time
from pathlib import Path

import mpqueue


def write(n, path):
    for file in path, path.with_suffix(".json"):
        with file.open("wb", buffering=0) as out:
            for step in range(10):
                out.write(bytes([n]) * 100)
                time.sleep(0.0005)
                if (n, step) == (0, 4) and not Path("go").exists():
                    print("halfway", flush=True)
                    time.sleep(1000)


if __name__ == "__main__":
    with mpqueue.Pool(3) as pool:
        list(pool.map(write, range(100), output=lambda n: Path(f"out/{n}.bin"), checkpoint="kept"))
