"""Make a JPEG thumbnail of every photo under a folder, on all cores.

SOURCE/trip/a.png becomes TARGET/trip/a.png.jpg, so it cannot clash with a.jpg beside it. A second run makes
only what has changed. A photo that cannot be read, crashes its decoder or takes too long costs that one
thumbnail: it is named, and the exit code is 1.
"""

import argparse
import io
import os
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageCms, ImageOps

import mpqueue

SUFFIXES = {".avif", ".bmp", ".gif", ".jpe", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}

# Pillow's own limit takes a panorama for an attack. It refuses only an image of twice the limit, and merely
# warns below that, so this allows 250 million pixels.
Image.MAX_IMAGE_PIXELS = 250_000_000 // 2
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


def make_thumbnail(photo: Path, thumbnail: Path, size: int) -> None:
    with Image.open(photo) as image:
        image.draft(None, (2 * size, 2 * size))  # a JPEG decodes several times faster at a smaller scale
        small, profile = in_colour(ImageOps.exif_transpose(image))
    small.thumbnail((size, size), Image.Resampling.LANCZOS)
    on_white = Image.new("RGB", small.size, "white")
    on_white.paste(small, mask=small if small.mode == "RGBA" else None)
    on_white.save(thumbnail, "JPEG", quality=88, icc_profile=profile)


def in_colour(image: Image.Image) -> tuple[Image.Image, bytes | None]:
    """The image as 8-bit RGB or RGBA, and its colour profile if that still applies."""
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK" and profile:
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB"), None
    if image.mode.startswith(("I", "F")):  # converting these would clip them at 255
        levels = image.convert("F")
        white = max(1 if image.mode == "F" else 65535, levels.getextrema()[1])
        image = levels.point(lambda level: level * (255 / white)).convert("L")
    colour = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return colour, profile if image.mode in ("RGB", "RGBA", "P") else None


def find_photos(source: Path, target: Path, on_error) -> list[Path]:
    photos = []
    for folder, folders, names in os.walk(source, onerror=on_error):
        folders[:] = [name for name in folders if Path(folder, name).resolve() != target]
        # "._a.jpg" is no photo, but what macOS keeps beside one on a memory card.
        paths = (Path(folder, name) for name in names if not name.startswith("._"))
        photos += (path for path in paths if path.suffix.lower() in SUFFIXES)
    return sorted(photos)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="default: the photos that scikit-image ships")
    parser.add_argument("target", nargs="?", type=Path, default="thumbnails", help="default: %(default)s")
    parser.add_argument("--size", type=int, default=256, help="longest side in pixels; default: %(default)s")
    parser.add_argument("--time-limit", type=float, default=30, help="seconds a photo; default: %(default)s")
    arguments = parser.parse_args()
    if not (arguments.size > 0 and arguments.time_limit > 0):
        parser.error("--size and --time-limit must be above zero")
    if arguments.source is None:
        if find_spec("skimage") is None:
            parser.error("give a SOURCE folder, or install scikit-image to use its photos")
    elif not arguments.source.is_dir():
        parser.error(f"{str(arguments.source)!r} is not a folder")
    elif arguments.source.resolve() == arguments.target.resolve():
        parser.error("SOURCE and TARGET must be different folders")
    try:
        arguments.target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the TARGET folder: {error}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    source, target = arguments.source, arguments.target.resolve()
    failed = []

    def report(path, error) -> None:
        failed.append(path)
        print(f"{str(path)!r}: {str(error) or type(error).__name__}", file=sys.stderr)

    if source is None:
        source = Path(find_spec("skimage").origin).with_name("data")
        photos = sorted([*source.glob("*.jpg"), *source.glob("*.png")])
    else:
        photos = find_photos(source, target, lambda error: report(error.filename, error))

    root, done = source.resolve(), 0  # Absolute paths are the same in every run.
    with mpqueue.Pool() as pool:
        results = pool.options(time_limit=arguments.time_limit).map(
            partial(make_thumbnail, size=arguments.size),
            [root / photo.relative_to(source) for photo in photos],
            output=lambda photo: target / f"{photo.relative_to(root)}.jpg",
            checkpoint=target / ".checkpoint",
            errors="return",
            progress=True,
        )
        for result in results:
            if isinstance(result, mpqueue.Failure):
                report(photos[result.index], result.error)
            else:
                done += 1
        made = pool.stats().succeeded  # A result from the checkpoint is no job.

    print(f"{made} made, {done - made} up to date, {len(failed)} failed in {str(target)!r}")
    return 1 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except mpqueue.StoreError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. Run it again to make the rest.", file=sys.stderr)
        sys.exit(130)
