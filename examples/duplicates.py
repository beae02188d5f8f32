"""Find the photos under a folder that look alike, and show them on a web page.

It finds copies that were resized, compressed, brightened or saved in another format, but not cropped or
mirrored ones. It sees only coarse shapes, so two pages of text can look alike to it: look before you delete.
It changes no photo itself. The page is TARGET/index.html.

Stop it at any moment and run it again: it reads only the photos that are left, and those that have changed.
A photo that cannot be read, crashes its decoder or takes too long is named, and the exit code is 1.
"""

import argparse
import base64
import html
import io
import os
import re
import sys
import warnings
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

import mpqueue

SUFFIXES = {".avif", ".bmp", ".gif", ".jpe", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
SIDE = 192  # Photos are shrunk to this many pixels, for the hash and for the page.
GRID = 12  # The hash looks at this many patches across and down.
PARTS, PART_BITS = 10, 20  # A hash is looked up by each of its parts.
MAX_DISTANCE = 2 * PARTS - 1  # Photos are alike if their hashes differ in at most this many bits.
PLANES = np.random.default_rng(0).standard_normal((PARTS * PART_BITS, 2 * GRID * (GRID - 1) + 6))

# Pillow refuses only an image of twice its limit, so this allows 250 million pixels.
Image.MAX_IMAGE_PIXELS = 250_000_000 // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)

HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>Photos that look alike</title>
<style>
  body { font: 15px system-ui, sans-serif; margin: 2em }
  section { border-top: 1px solid #ccc; padding: 1em 0 }
  figure { display: inline-block; vertical-align: top; width: 200px; margin: 0 1em 1em 0 }
  img { display: block; border: 1px solid #ccc; margin-bottom: .4em }
  a, li { white-space: pre-wrap; overflow-wrap: anywhere }
  small { display: block; color: #555 }
</style>
<h1>Photos that look alike</h1>
"""


class Photo(NamedTuple):
    path: Path
    pixels: int
    file_size: int
    memory: int


def measure(path: Path) -> Photo:
    """Read a photo's header. This is a job of its own, since even a header can crash or hang a decoder."""
    with Image.open(path) as image:
        pixels = image.width * image.height
        image.draft(None, (SIDE, SIDE))
        memory = 12 * image.width * image.height  # Shrinking holds up to three copies, of four bytes a pixel.
        if image.info.get("progressive"):  # Such a JPEG is held in full, at any scale.
            memory += 8 * pixels
    return Photo(path, pixels, path.stat().st_size, memory)


def shrink(photo: Photo) -> Image.Image:
    """The photo as a viewer shows it: upright, in 8-bit RGB, and at most SIDE pixels wide and high."""
    with Image.open(photo.path) as image:
        image.draft(None, (SIDE, SIDE))  # A JPEG decodes several times faster at a smaller scale.
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # Converting these to RGB would clip them at 255.
        image = image.convert("F")
        # White is at the end of the bits that are in use, since many cameras fill only 12 of 16.
        white = 2 ** max(1, int(image.getextrema()[1]).bit_length()) - 1
        image = image.point(lambda level: level * (255 / white)).convert("L")
    image = image.convert("RGBA")
    image.thumbnail((SIDE, SIDE))
    for backdrop in "white", "grey":  # A white drawing on a clear ground would vanish on white.
        opaque = Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image).convert("RGB")
        if np.min(opaque) < 250:
            break
    return opaque


def perceptual_hash(photo: Photo) -> int:
    """A number of which few bits change when the photo changes little.

    The photo becomes a vector of the steps in brightness between neighbouring patches. Each bit says on
    which side of a random plane that vector lies, so the bits that differ measure the angle between two photos.
    """
    image = shrink(photo)
    patches = np.asarray(image.convert("F").resize((GRID, GRID), Image.Resampling.BILINEAR))
    steps = np.concatenate([np.diff(patches, axis=axis).ravel() for axis in (0, 1)])
    # A blank image has no steps, so its colour decides. In any other, the steps outweigh the colour.
    colour = np.mean(image, axis=(0, 1)) * np.pi / 255
    # The arcsinh keeps one strong edge, such as a horizon, from drowning the detail.
    vector = np.concatenate([np.arcsinh(steps / 2), np.cos(colour), np.sin(colour)])
    return int.from_bytes(np.packbits(PLANES @ vector > 0).tobytes(), "big")


def preview(photo: Photo) -> str:
    jpeg = io.BytesIO()
    shrink(photo).save(jpeg, "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def find_groups(hashes: dict[Photo, int]) -> list[list[Photo]]:
    """Groups of photos, each with its largest photo first, and then those that look like that one.

    Comparing every pair would take too long. If two hashes are within MAX_DISTANCE, then one of their parts
    differs in at most one bit. So a photo is compared only with the groups that have such a part.
    """
    groups, first_hashes = [], []
    tables = [defaultdict(list) for _ in range(PARTS)]  # Each leads from a part to the numbers of groups.
    flips = [0, *(1 << bit for bit in range(PART_BITS))]
    for photo in sorted(hashes, key=lambda photo: (-photo.pixels, -photo.file_size)):
        bits = hashes[photo]
        parts = [(table, (bits >> n * PART_BITS) % (1 << PART_BITS)) for n, table in enumerate(tables)]
        near = (number for table, part in parts for flip in flips for number in table.get(part ^ flip, ()))
        if alike := [number for number in near if (first_hashes[number] ^ bits).bit_count() <= MAX_DISTANCE]:
            groups[min(alike)].append(photo)
        else:
            for table, part in parts:
                table[part].append(len(groups))
            groups.append([photo])
            first_hashes.append(bits)
    return [group for group in groups if len(group) > 1]


def printable(text: object) -> str:
    """The text with an escape for each control character, and for each byte of a name that is not UTF-8."""
    decoded = os.fsencode(str(text).replace("\\", "\\\\")).decode(errors="backslashreplace")
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda m: ascii(m[0])[1:-1], decoded)


def render(source: Path, summary: str, groups: list, previews: dict, failures: list[str]) -> str:
    lines = [HEAD, f"<p>{html.escape(printable(source))}: {summary}. Each group has its largest first.</p>"]
    for group in groups:
        lines.append("<section>")
        for photo in group:
            name = html.escape(printable(photo.path.relative_to(source)))
            lines.append(
                f'<figure><img alt="" loading="lazy" src="{previews.get(photo, "")}">'
                f'<figcaption><a href="{photo.path.as_uri()}">{name}</a>'
                f"<small>{photo.pixels:,} pixels, {photo.file_size:,} bytes</small>"
                "</figcaption></figure>"
            )
        lines.append("</section>")
    if failures:
        lines += ["<h2>Not read</h2><ul>", *(f"<li>{html.escape(each)}</li>" for each in failures), "</ul>"]
    return "\n".join(lines)


def find_photos(source: Path, on_error) -> list[Path]:
    paths = [Path(folder, name) for folder, _, names in os.walk(source, onerror=on_error) for name in names]
    # "._a.jpg" is no photo, but what macOS keeps beside one on a memory card.
    paths = [path for path in paths if path.suffix.lower() in SUFFIXES and not path.name.startswith("._")]
    # A link is no copy of its target: whoever deleted the target would lose the photo. So keep only one
    # name for each file, and its real name if that is here.
    files = {}
    for path in sorted(paths, key=lambda path: (os.path.islink(path), path)):
        files.setdefault(os.path.realpath(path), path)
    return list(files.values())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("source", nargs="?", type=Path, help="default: the photos that scikit-image ships")
    add("target", nargs="?", type=Path, default="duplicates", help="the page's folder; default: %(default)s")
    add("--memory", type=float, help="megabytes for the photos being read; default: what is free")
    add("--time-limit", type=float, default=60, help="seconds a photo; default: %(default)s")
    arguments = parser.parse_args()
    if not all(each is None or 0 < each < np.inf for each in (arguments.memory, arguments.time_limit)):
        parser.error("--memory and --time-limit must be numbers above zero")
    if arguments.source is None:
        if find_spec("skimage") is None:
            parser.error("give a SOURCE folder, or install scikit-image to use its photos")
    elif not arguments.source.is_dir():
        parser.error(f"{str(arguments.source)!r} is not a folder")
    try:
        arguments.target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the TARGET folder: {error}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    target, failures = arguments.target, []

    def report(path, error) -> None:
        cause = str(error).partition("\n")[0] or type(error).__name__  # A crash's stack follows this line.
        failures.append(printable(f"{path}: {cause}"))
        print(failures[-1], file=sys.stderr)

    def run(pool, job, items) -> dict:
        """The result for each item that has one. Each kind of job has its own checkpoint."""
        results, checkpoint = {}, target / f".{job.__name__}.ckpt"
        outcomes = pool.map(job, items, errors="return", progress=True, checkpoint=checkpoint)
        for item, outcome in zip(items, outcomes, strict=True):
            if isinstance(outcome, mpqueue.Failure):
                report(item.path if isinstance(item, Photo) else item, outcome.error)
            else:
                results[item] = outcome
        return results

    if arguments.source is None:
        source = Path(find_spec("skimage").origin).with_name("data")
        paths = sorted([*source.glob("*.jpg"), *source.glob("*.png")])
    else:
        source = arguments.source.resolve()
        paths = find_photos(source, lambda error: report(error.filename, error))

    with mpqueue.Pool(memory_budget=arguments.memory and arguments.memory * 1e6) as pool:
        limited = pool.options(time_limit=arguments.time_limit)
        fitted = limited.options(memory=lambda photo: photo.memory)
        photos = list(run(limited, measure, paths).values())
        hashes = run(fitted, perceptual_hash, photos)
        groups = find_groups(hashes)
        alike = [photo for group in groups for photo in group]
        previews = run(fitted, preview, alike)

    summary = f"{len(hashes)} read, {len(failures)} failed, {len(alike)} alike"
    page = target / "index.html"
    page.write_text(render(source, summary, groups, previews, failures), encoding="utf-8")
    print(f"{summary}: see {page.resolve().as_uri()}")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (mpqueue.StoreError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run it again to go on.", file=sys.stderr)
        sys.exit(130)
