"""Follow a moving ball through 4K video, with a NumPy pipeline of two steps.

camera ──frames──▶ subtract the background ──masks──▶ locate the ball ──▶ positions

The masks never leave their worker, and memory stays flat however long the video is.
"""

import argparse
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import mpqueue

HEIGHT, WIDTH, RADIUS = 2160, 3840, 40


def camera(background: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Stands in for a decoder. Like one, it reuses its buffer: each job gets the frame as it was yielded."""
    down, across = np.ogrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1]
    ball = down**2 + across**2 <= RADIUS**2
    frame = np.empty_like(background)
    for index in range(count):
        x, y = 100 + 60 * index % (WIDTH - 200), 100 + 30 * index % (HEIGHT - 200)
        frame[:] = background
        frame[y - RADIUS : y + RADIUS + 1, x - RADIUS : x + RADIUS + 1][ball] = 255
        yield frame


def subtract(background: np.ndarray, frame: np.ndarray) -> np.ndarray:
    change = np.maximum(frame, background) - np.minimum(frame, background)
    return (change[..., 0] | change[..., 1] | change[..., 2]) >= 32


def locate(mask: np.ndarray) -> tuple[int, int]:
    rows, columns = np.nonzero(mask)
    return round(columns.mean()), round(rows.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--frames", type=int, default=48, help="default: %(default)s")
    count = parser.parse_args().frames
    scene = np.random.default_rng(0).integers(0, 128, (HEIGHT, WIDTH, 3), dtype=np.uint8)

    start = time.perf_counter()
    with mpqueue.Pool() as pool:
        background = pool.share(scene)  # 25 MB that every job reads, and none copies
        positions = pool.pipeline(camera(scene, count)).map(partial(subtract, background)).map(locate)
        for index, (x, y) in enumerate(positions):
            print(f"frame {index}: the ball is at {x}, {y}")
    print(f"{count / (time.perf_counter() - start):.0f} frames a second")


if __name__ == "__main__":
    main()
