"""Writes outputs and their sidecars in many small steps. `test_outputs.py` kills it."""

import time

import mpqueue


def write(n, path):
    for file in path, path.with_suffix(".json"):
        with file.open("wb", buffering=0) as out:
            for _ in range(10):
                out.write(bytes([n]) * 100)
                time.sleep(0.0005)


if __name__ == "__main__":
    from pathlib import Path

    with mpqueue.Pool(2) as pool:
        results = pool.map(write, range(100), output=lambda n: Path(f"out/{n}.bin"), checkpoint="kept")
        print(flush=True)
        list(results)
