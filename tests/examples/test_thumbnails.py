import os
import signal
import subprocess
import sys
import time

import pytest
from PIL import ExifTags, Image, ImageCms

from tests.programs import ROOT

RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    return folder


@pytest.fixture
def thumbnails(run_example, photos):
    return lambda *options: run_example("thumbnails.py", "photos", "out", *options)


def save(path, colour=RED, mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, (600, 300), colour).save(path, **options)


def looks(path, colour, size=(256, 128), at=(10, 10)):
    with Image.open(path) as image:
        return image.size == size and image.getpixel(at) == pytest.approx(colour, abs=4)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".checkpoint")
    return {str(path.relative_to(folder)) for path in paths}


def test_with_no_arguments_it_uses_the_photos_of_scikit_image(run_example, tmp_path):
    done = run_example("thumbnails.py")
    assert done.returncode == 0, done.stderr
    made = files(tmp_path / "thumbnails")
    assert {"astronaut.png.jpg", "rocket.jpg.jpg"} < made
    assert done.stdout.startswith(f"{len(made)} made, 0 up to date, 0 failed")
    assert f"{len(made)}/{len(made)}" in done.stderr


def test_every_name_gets_a_thumbnail_of_its_own(thumbnails, photos, tmp_path):
    names = ["a.jpg", "a.png", "a.jpg.jpg", "LOUD.JPEG", "2024/été/東京 [b].Png", "-x.webp", "\udcff.jpg"]
    for index, name in enumerate(names):
        save(photos / name, (30 * index, 0, 0))
    (photos / "notes.txt").write_text("no photo")
    (photos / "._a.jpg").write_text("no photo")
    assert thumbnails("--size", 100).returncode == 0
    assert files(tmp_path / "out") == {f"{name}.jpg" for name in names}
    for index, name in enumerate(names):
        assert looks(tmp_path / "out" / f"{name}.jpg", (30 * index, 0, 0), (100, 50))


def test_every_kind_of_image_keeps_its_look(thumbnails, photos, tmp_path):
    kinds = {
        "cmyk.jpg": ("CMYK", (0, 255, 255, 0), RED),
        "clear.png": ("RGBA", (0, 0, 0, 0), WHITE),
        "veil.png": ("LA", (0, 127), GREY),
        "16-bit.png": ("I;16", 0x8080, GREY),
        "big-endian.tif": ("I;16B", 0x8080, GREY),
        "float.tif": ("F", 0.5, GREY),
        "palette.gif": ("P", BLUE, BLUE),
        "fax.tif": ("1", 1, WHITE),
    }
    for name, (mode, colour, _) in kinds.items():
        save(photos / name, colour, mode)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    save(photos / "profiled.jpg", icc_profile=profile)
    sideways = Image.new("RGB", (600, 300), BLUE)
    sideways.paste(RED, (0, 0, 300, 300))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6  # its left edge is the top
    for name in ("sideways.jpg", "sideways.tif"):
        sideways.save(photos / name, exif=exif)

    done = thumbnails()
    assert done.returncode == 0, done.stderr
    for name, (_, _, wanted) in kinds.items():
        assert looks(tmp_path / f"out/{name}.jpg", wanted), name
    for name in ("sideways.jpg", "sideways.tif"):
        assert looks(tmp_path / f"out/{name}.jpg", RED, (128, 256)), name
        assert looks(tmp_path / f"out/{name}.jpg", BLUE, (128, 256), at=(10, 240)), name
    with Image.open(tmp_path / "out/profiled.jpg.jpg") as image:
        assert image.info["icc_profile"] == profile


def test_a_second_run_makes_only_what_changed(thumbnails, run_example, photos, tmp_path):
    for name in ("same", "restored", "damaged", "deleted"):
        save(photos / f"{name}.png")
    thumbnails()
    untouched = (tmp_path / "out/same.png.jpg").stat()
    save(photos / "restored.png", BLUE)
    os.utime(photos / "restored.png", (0, 0))
    os.truncate(tmp_path / "out/damaged.png.jpg", 800)
    (tmp_path / "out/deleted.png.jpg").unlink()
    assert thumbnails().stdout.startswith("3 made, 1 up to date")
    assert (tmp_path / "out/same.png.jpg").stat().st_mtime_ns == untouched.st_mtime_ns
    assert looks(tmp_path / "out/restored.png.jpg", BLUE)
    assert run_example("thumbnails.py", photos, "./out").stdout.startswith("0 made, 4 up to date")
    assert thumbnails("--size", 64).stdout.startswith("4 made")


def test_a_bad_photo_is_named_and_costs_only_itself(run_example, overrunning, photos, tmp_path):
    for name in ("good.jpg", "cut.jpg"):
        save(photos / name)
    os.truncate(photos / "cut.jpg", 1000)
    (photos / "empty.png").touch()
    (photos / "red\x1b[31m.jpg").write_text("no photo")
    (photos / "dangling.jpg").symlink_to("nowhere")
    os.mkfifo(photos / "endless.jpg")
    done = run_example(overrunning("thumbnails.py"), "photos", "out", "--time-limit", 1000)
    assert done.returncode == 1 and "time limit of 1000 s" in done.stderr
    assert done.stdout.startswith("1 made, 0 up to date, 5 failed")
    for name in ("cut.jpg", "empty.png", r"red\x1b[31m.jpg", "dangling.jpg", "endless.jpg"):
        assert f"'photos/{name}': " in done.stderr
    assert "Traceback" not in done.stderr
    assert "\x1b" not in done.stderr
    assert files(tmp_path / "out") == {"good.jpg.jpg"}


def test_the_limit_is_250_million_pixels(photos, tmp_path):
    # These are headers alone, so a photo within the limit fails later, for its missing pixels.
    (photos / "within.ppm").write_bytes(b"P6 25000 10000 255 ")
    (photos / "beyond.ppm").write_bytes(b"P6 25000 10001 255 ")
    command = [sys.executable, ROOT / "examples/thumbnails.py", "photos"]  # Warnings are no errors here.
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "beyond.ppm': Image size (250025000 pixels) exceeds limit of 250000000 pixels" in errors
    assert "within.ppm': image file is truncated" in errors
    assert "Warning" not in errors


def test_a_target_inside_the_source_is_not_read(run_example, photos):
    save(photos / "a.jpg")
    for _ in range(2):
        assert run_example("thumbnails.py", "photos", "photos/small").returncode == 0
    assert files(photos) == {"a.jpg", "small/a.jpg.jpg"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere", "out"], "'nowhere' is not a folder"),
        (["photos", "photos/."], "different folders"),
        (["photos", "photos/a.jpg"], "cannot make the TARGET"),
        (["photos", "out", "--size", "0"], "above zero"),
    ],
)
def test_a_wrong_call_names_its_cause(run_example, photos, arguments, cause):
    save(photos / "a.jpg")
    done = run_example("thumbnails.py", *arguments)
    assert done.returncode == 2
    assert cause in done.stderr


def test_ctrl_c_leaves_only_whole_thumbnails(start_example, photos, tmp_path):
    save(photos / "a.jpg")
    os.mkfifo(photos / "endless.jpg")
    process = start_example("thumbnails.py", "photos", "out")
    while not (tmp_path / "out/a.jpg.jpg").exists():
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    _, errors = process.communicate(timeout=20)
    assert process.returncode == 130
    assert "Traceback" not in errors
    assert files(tmp_path / "out") == {"a.jpg.jpg"}
