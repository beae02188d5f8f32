"""Embed the crops of photos that lie on slow storage, and go on after a kill where it stopped.

names ─▶ download, on threads ─▶ cut crops ─▶ normalise ─▶ a model, on batches of 64 ─▶ embeddings.npz

It serves a folder of photos to itself, slowly. With no folder, it takes those that come with scikit-image.
"""

import argparse
import functools
import io
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote

import numpy as np
import skimage
from PIL import Image

import mpqueue

SIDE = 32


class SlowStorage(SimpleHTTPRequestHandler):
    files: ClassVar[dict[str, str]] = {}

    def translate_path(self, path: str) -> str:
        time.sleep(0.2)
        return self.files.get(path, "")

    def log_message(self, *_: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


def download(port: int, name: str) -> bytes:
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", quote(os.fsencode(name)))
        if (response := connection.getresponse()).status != 200:
            raise OSError(f"the server answered {response.status}")
        return response.read()
    finally:
        connection.close()


def crops(data: bytes) -> Iterator[Image.Image]:
    image = Image.open(io.BytesIO(data)).convert("RGB").resize((3 * SIDE, 3 * SIDE))
    for top in range(0, 3 * SIDE, SIDE):
        for left in range(0, 3 * SIDE, SIDE):
            yield image.crop((left, top, left + SIDE, top + SIDE))


def normalise(crop: Image.Image) -> np.ndarray:
    return np.asarray(crop, "float32").ravel() / 127.5 - 1


@functools.cache
def model() -> np.ndarray:
    """Stands in for a trained network. A random projection keeps alike crops close, and needs no download."""
    return np.random.default_rng(0).standard_normal((3 * SIDE * SIDE, 128), "float32") / SIDE


def embed(batch: list[np.ndarray]) -> np.ndarray:
    return np.tanh(np.stack(batch) @ model())


def embed_all(port: int, names: list[str], checkpoint: Path) -> dict[str, list[np.ndarray]]:
    vectors = defaultdict(list)
    with mpqueue.Pool() as pool:
        results = (
            pool.pipeline(names)
            .map(functools.partial(download, port), threads=32, retries=3)
            .flat_map(crops)
            .map(normalise)
            .map(embed, batch=64, max_running=1)
            # The port differs from run to run, so a version stands in for the steps. Raise it when you edit them.
            .run(errors="return", with_input=True, progress="photos", checkpoint=checkpoint, version=1)
        )
        for name, result in results:
            if isinstance(result, mpqueue.Failure):
                print(f"{name!r} failed in {result.step}: {result.error!r}", file=sys.stderr)
            else:
                vectors[name].append(result)
        print(f"{results.steps()[0].done} photos downloaded")
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", nargs="?", type=Path, default=Path(skimage.__file__).with_name("data"))
    if not (folder := parser.parse_args().photos).is_dir():
        parser.error(f"{str(folder)!r} is no folder")
    # A name is its file's whole path, so a photo that has changed is embedded again.
    photos = sorted(
        each for each in folder.resolve().iterdir() if each.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    SlowStorage.files = {quote(os.fsencode(photo)): str(photo) for photo in photos}
    with Server(("127.0.0.1", 0), SlowStorage) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        vectors = embed_all(server.server_port, [*map(str, photos)], Path("embeddings.ckpt"))
        server.shutdown()
    np.savez("embeddings.npz", names=[Path(name).name for name in vectors], vectors=[*vectors.values()])
    print(f"{len(vectors)} photos are in embeddings.npz")
    sys.exit(len(vectors) < len(photos))


if __name__ == "__main__":
    main()
