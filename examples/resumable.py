"""Find photos that look alike, in a batch that survives being killed.

Each photo's fingerprint is stored as soon as it is known. Kill this at any moment and run it again: it reads
only the photos that are left, and those that have changed since.
"""

import argparse
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageOps

import mpqueue

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def fingerprint(path: str) -> str:
    """One bit for each step from a patch to its brighter neighbour, which resizing leaves as it is."""
    with Image.open(path) as image:
        patches = ImageOps.exif_transpose(image).convert("F").resize((9, 8), Image.Resampling.BOX)
    steps = (patches.getpixel((x, y)) < patches.getpixel((x + 1, y)) for y in range(8) for x in range(8))
    return f"{sum(step << bit for bit, step in enumerate(steps)):016x}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, help="default: the photos that scikit-image ships")
    parser.add_argument("--store", default="fingerprints.db", help="default: %(default)s")
    parser.add_argument("--fresh", action="store_true", help="read every photo again")
    arguments = parser.parse_args()
    folder = arguments.folder
    if folder is None and (skimage := find_spec("skimage")):
        folder = Path(skimage.origin).with_name("data")
    if folder is None or not folder.is_dir():
        parser.error("give a folder of photos")
    photos = sorted(p for p in folder.resolve().rglob("*") if p.suffix.lower() in SUFFIXES and p.exists())

    alike, failed = defaultdict(list), 0
    with mpqueue.JobQueue(arguments.store) as jobs:
        task = jobs.task(retries=0, time_limit=60)(fingerprint)
        results = task.map(photos, errors="return", fresh=arguments.fresh, progress=True)
        for photo, result in zip(photos, results, strict=True):
            if isinstance(result, mpqueue.Failure):
                failed += 1
                print(f"cannot read {str(photo)!r}", file=sys.stderr)
            else:
                alike[result].append(str(photo.relative_to(folder.resolve())))

    for group in alike.values():
        if len(group) > 1:
            print("alike:", ", ".join(map(repr, group)))
    print(f"{len(photos) - failed} photos read, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mpqueue.StoreError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run it again to go on.", file=sys.stderr)
        sys.exit(130)
