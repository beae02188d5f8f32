import base64
import io
import os
import random
import runpy
import signal
import time
import warnings
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

import numpy as np
import pytest
import skimage
from PIL import ExifTags, Image, ImageEnhance

from tests.programs import ROOT

SAMPLES = Path(skimage.__file__).with_name("data")

# This logs when each photo is being decoded. The photo named by $STALL never ends.
WATCHED = """
import os, time
from PIL import ImageOps

def watched(image, transpose=ImageOps.exif_transpose):
    name = os.path.basename(image.filename)
    with open("log", "a", buffering=1) as log:
        log.write(f"+{name}\\n")
        time.sleep(600 if name == os.environ.get("STALL") else 0.05)
        log.write(f"-{name}\\n")
    return transpose(image)

ImageOps.exif_transpose = watched
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.groups, self.links, self.previews, self.failures, self.tags = [], [], [], [], set()
        self.texts = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "section":
            self.groups.append([])
        elif tag == "a":
            [(_, link)] = attributes
            self.links.append(link)
            self.texts = self.groups[-1]
        elif tag == "li":
            self.texts = self.failures
        elif tag == "img":
            self.previews.append(base64.b64decode(dict(attributes)["src"].partition(",")[2]))

    def handle_data(self, data):
        if self.texts is not None:
            self.texts.append(data)
            self.texts = None

    @property
    def alike(self):
        return sorted(map(sorted, self.groups))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    return folder


@pytest.fixture
def duplicates(run_example, photos, tmp_path):
    def run(*options, code=0, script="duplicates.py"):
        done = run_example(script, "photos", "out", *options)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        assert "\x1b" not in done.stderr
        return Page(tmp_path / "out/index.html")

    return run


@pytest.fixture
def watched(patched, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "2")
    (tmp_path / "log").touch()
    return patched("duplicates.py", WATCHED)


def sample(name, size=(300, 200)):
    with Image.open(SAMPLES / name) as image:
        return image.convert("RGB").resize(size)


def test_with_no_arguments_it_uses_the_photos_of_scikit_image(run_example, tmp_path):
    done = run_example("duplicates.py")
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "duplicates/index.html").as_uri() in done.stdout
    assert Page(tmp_path / "duplicates/index.html").alike == [["chessboard_GRAY.png", "chessboard_RGB.png"]]


def test_every_kind_of_copy_is_found_and_the_largest_is_first(duplicates, photos):
    cat = sample("chelsea.png")
    grey = np.asarray(cat.convert("L"))
    copies = {
        "large.png": sample("chelsea.png", (900, 600)),
        "small.webp": cat.resize((120, 80)),
        "bright.JPG": ImageEnhance.Brightness(cat).enhance(1.15),
        "palette.gif": cat.quantize(64),
        "cmyk.jpg": cat.convert("CMYK"),
        "alpha.png": cat.convert("RGBA"),
        "16-bit.png": Image.fromarray(grey.astype("uint16") * 257),
        "big-endian.tif": Image.fromarray((grey.astype("uint16") * 257).astype(">u2")),
        "12-bit.tif": Image.fromarray(grey.astype("uint16") * 16),
        "float.tif": Image.fromarray(grey.astype("float32") / 255),
    }
    for name, image in copies.items():
        image.save(photos / name)
    cat.save(photos / "rough.jpg", quality=20, progressive=True)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for name in ("sideways.jpg", "sideways.tif"):
        cat.rotate(90, expand=True).save(photos / name, exif=exif)
    cats = sorted(os.listdir(photos))
    sample("coffee.png").save(photos / "coffee.png")

    page = duplicates()
    assert page.alike == [cats]
    assert page.groups[0][0] == "large.png"
    for preview in page.previews:
        with Image.open(io.BytesIO(preview)) as image:
            assert image.width > image.height
            assert np.mean(image.convert("L")) == pytest.approx(grey.mean(), abs=25)


def test_plain_images_are_alike_only_if_they_look_it(duplicates, photos):
    colours = ["black", "blue", "grey", "red", "white"]
    for colour in colours:
        Image.new("RGB", (300, 200), colour).save(photos / f"{colour}.png")
        Image.new("RGB", (30, 20), colour).save(photos / f"{colour}.jpg")
    Image.linear_gradient("L").save(photos / "down.png")
    Image.linear_gradient("L").rotate(90).save(photos / "across.png")
    for ink, name in (
        ("black", "camera.png"),
        ("black", "coins.png"),
        ("white", "text.png"),
        ("white", "cell.png"),
    ):
        drawing = Image.new("RGB", (300, 200), ink)
        drawing.putalpha(sample(name).convert("L"))
        drawing.save(photos / name)
    assert duplicates().alike == [[f"{colour}.jpg", f"{colour}.png"] for colour in colours]


def test_names_stay_text_and_their_links_lead_to_the_files(duplicates, photos):
    plain = [
        "<script>x.png",
        "\"'><b a='.png",
        "&amp;.png",
        "a#b?c%41.png",
        "javascript:x.png",
        "東京  é.png",
    ]
    shown = {name: name for name in plain} | {
        "two\nlines.png": r"two\nlines.png",
        "two\\nlines.png": r"two\\nlines.png",
        "\udcff\x1b.png": r"\xff\x1b.png",
        "\u202egpj.png": r"\u202egpj.png",
    }
    for name in shown:
        Image.new("RGB", (8, 8)).save(photos / name)
    (photos / "<b>\udcfe\x1b.jpg").write_text("no photo")

    page = duplicates(code=1)
    links = [urlsplit(link) for link in page.links]
    assert {(link.scheme, link.netloc, link.query, link.fragment) for link in links} == {("file", "", "", "")}
    targets = [os.fsdecode(unquote_to_bytes(link.path)) for link in links]
    assert dict(zip(targets, page.groups[0], strict=True)) == {str(photos / n): shown[n] for n in shown}
    assert r"<b>\xfe\x1b.jpg: " in page.failures[0]
    assert not page.tags & {"script", "b"}


def test_a_bad_photo_is_named_and_a_link_is_no_copy(duplicates, overrunning, photos):
    for name in ("good.jpg", "copy.jpg", "cut.jpg"):
        sample("coffee.png").save(photos / name)
    os.truncate(photos / "cut.jpg", 2000)
    (photos / "empty.png").touch()
    (photos / "huge.ppm").write_bytes(b"P6 25000 10001 255 ")
    (photos / "._good.jpg").write_text("no photo")
    (photos / "a link.jpg").symlink_to("good.jpg")
    (photos / "loop.jpg").symlink_to("loop.jpg")
    os.mkfifo(photos / "endless.jpg")
    page = duplicates("--time-limit", 1000, code=1, script=overrunning("duplicates.py"))
    assert any("time limit of 1000 s" in line for line in page.failures)
    assert page.alike == [["copy.jpg", "good.jpg"]]
    failed = {Path(line.partition(": ")[0]).name for line in page.failures}
    assert failed == {"cut.jpg", "empty.png", "huge.ppm", "loop.jpg", "endless.jpg"}


def test_a_second_run_follows_edits(duplicates, photos):
    for name in "abc":
        sample("coffee.png").save(photos / f"{name}.bmp")
    assert duplicates().alike == [["a.bmp", "b.bmp", "c.bmp"]]
    for name in "bd":
        sample("chelsea.png").save(photos / f"{name}.bmp")
    os.utime(photos / "b.bmp", (0, 0))  # It has the size that it had, and an older date.
    (photos / "c.bmp").unlink()
    page = duplicates()
    assert page.alike == [["b.bmp", "d.bmp"]]
    assert page.previews[0] == page.previews[1]


def test_a_killed_run_goes_on_where_it_was(start_example, run_example, watched, photos, tmp_path):
    for name in ("astronaut.png", "coffee.png", "moon.png"):
        sample(name).save(photos / name)
    # Only one photo fits into the memory, so the third begins after the others have ended.
    process = start_example(watched, "photos", "--memory", 1, env=os.environ | {"STALL": "moon.png"})
    log, checkpoint = tmp_path / "log", tmp_path / "duplicates/.perceptual_hash.ckpt"
    while "+moon" not in log.read_text() or b"coffee" not in checkpoint.read_bytes():
        assert process.poll() is None
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate(timeout=20)
    log.write_text("")
    assert run_example(watched, "photos").stdout.startswith("3 read, 0 failed")
    assert log.read_text().split() == ["+moon.png", "-moon.png"]


def test_photos_that_do_not_fit_together_take_turns(run_example, watched, photos, tmp_path):
    for name in ("astronaut.png", "coffee.png", "moon.png", "text.png"):
        sample(name).save(photos / name)
    assert run_example(watched, "photos", "--memory", 1).returncode == 0  # Each needs 0.72 MB.
    assert [line[0] for line in (tmp_path / "log").read_text().split()] == ["+", "-"] * 4


def test_grouping_misses_no_close_hash_and_compares_few(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # The example sets it.
    with warnings.catch_warnings():
        example = runpy.run_path(str(ROOT / "examples/duplicates.py"))
    bits, distance = example["PARTS"] * example["PART_BITS"], example["MAX_DISTANCE"]
    comparisons = 0

    class Hash(int):
        def __xor__(self, other):
            nonlocal comparisons
            comparisons += 1
            return int(self) ^ int(other)

    chance = random.Random(0)
    hashes = [chance.getrandbits(bits) for _ in range(10_000)]
    for n in range(400):  # The first 200 get a copy that is just close enough, and the rest one that is not.
        hashes.append(hashes[n] ^ sum(1 << bit for bit in chance.sample(range(bits), distance + n // 200)))
    hashes += [hashes[500]] * 1000
    groups = example["find_groups"]({example["Photo"](n, 1, 1, 1): Hash(h) for n, h in enumerate(hashes)})
    found = [[photo.path for photo in group] for group in groups]
    assert found == [*([n, 10_000 + n] for n in range(200)), [500, *range(10_400, 11_400)]]
    assert 0 < comparisons < 5 * len(hashes)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "'nowhere' is not a folder"),
        (["photos", "photos/a.jpg"], "cannot make the TARGET"),
        (["photos", "--memory", "0"], "above zero"),
    ],
)
def test_a_wrong_call_names_its_cause(run_example, photos, arguments, cause):
    (photos / "a.jpg").touch()
    done = run_example("duplicates.py", *arguments)
    assert done.returncode == 2
    assert cause in done.stderr
