"""What makes a kept result out of date, and what does not."""

import collections
import dataclasses
import json
import os
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest

from mpqueue._resume.fingerprint import Fingerprinter
from mpqueue._resume.freshness import BasisBuilder
from tests.programs import ROOT

HELPER = """
RATE = 3
UNUSED = 1
def scale(x):
    return x * RATE
"""
LAZY = "from . import deeper\ndef shift(x):\n    return x + deeper.STEP\n"
SCRIPT = """
import contextlib, dataclasses, enum, functools, logging, multiprocessing, os, random, re, sys, threading, time
from pathlib import Path
import numpy as np
import helper

STARTED = time.time()
WORDS = {"alpha", "beta", "gamma", "delta", ("x", frozenset("abc"))}
STEPS = {"first": 1, "second": 2}
TABLE = np.zeros(100_000)
LEVEL = multiprocessing.RawValue("i", 1), multiprocessing.get_context("fork").Value("i", 21)
RNG, OTHER = np.random.default_rng(), random.Random()
LOCK, LOG, NOTHING, PATTERN = threading.Lock(), logging.getLogger("a"), object(), re.compile("a+")

class Colour(enum.Enum):
    RED = "red"

class Base:
    limit = 10
    def __init__(self):
        self.me, self.tags = self, {Colour.RED, "b", "c"}
    @property
    def twice(self):
        return 2 * self.limit

@dataclasses.dataclass
class Model(Base):
    weight: float = 0.5
    def __call__(self, x):
        return self.weight * x

@functools.lru_cache
def cached(n):
    return n + 100

@contextlib.contextmanager
def managed():
    yield 7

def make(factor):
    def times(x, offset=4, *, power=5):
        return factor * x + offset ** power
    return times

TIMES, PART, MODEL, BASE = make(6), functools.partial(pow, 8), Model(0.25), Base()

def work(x):
    "Does it all."
    from package import lazy
    class Inner:
        pass
    try:
        first = x in {"p", "q", "r"}; second = first
    except KeyError:
        pass
    with LOCK, managed():
        LOG.debug(os.environ.get("MODE"), os.getenv("APP_" + x), sys.argv, NOTHING, PATTERN, __file__)
    return (helper.scale(x), lazy.shift(x), WORDS, STEPS, TABLE, RNG, OTHER, random.random(), cached(x),
        TIMES(x), PART(x), MODEL(x), BASE, Colour.RED, LEVEL, second)

def unrelated():
    return 11

from mpqueue._resume.freshness import BasisBuilder
print(BasisBuilder.of_map(work, None, {}).basis().text.decode())
"""
EDITS = {
    "the global 'helper.RATE'": ("RATE = 3", "RATE = 3.0"),
    "the global 'helper.scale'": ("x * RATE", "x + RATE"),
    "the module 'package.lazy'": ("x + deeper", "x - deeper"),
    "the module 'package.deeper'": ("STEP = 1", "STEP = 2"),
    "the global 'WORDS'": ('"abc"', '"abd"'),
    "the global 'STEPS'": ('"first": 1, "second": 2', '"second": 2, "first": 1'),
    "the global 'TABLE'": ("100_000)", "100_000); TABLE[54_321] = 1"),
    "the global 'PATTERN'": ("a+", "a*"),
    "the class attribute 'Colour.RED'": ('"red"', '"rot"'),
    "the class attribute 'Base.limit'": ("limit = 10", "limit = 11"),
    "the class attribute 'Base.twice'": ("2 * self", "3 * self"),
    "the class attribute 'Model.__call__'": ("weight * x", "weight / x"),
    "the global 'MODEL'": ("0.25", "0.75"),
    "the global 'cached'": ("n + 100", "n + 101"),
    "the global 'managed'": ("yield 7", "yield 8"),
    "the global 'TIMES'": ("make(6)", "make(7)"),
    "the global 'PART'": ("pow, 8", "pow, 9"),
    "the global 'LEVEL'": ("21)", "22)"),
    "the function": ("KeyError", "OSError"),
}


@pytest.fixture
def basis(tmp_path):
    def run(*edits, folder="a", start=".", arguments=(), **environment):
        files = {
            "main.py": SCRIPT,
            "helper.py": HELPER,
            "package/lazy.py": LAZY,
            "package/deeper.py": "STEP = 1",
        }
        (home := tmp_path / folder / "package").mkdir(parents=True, exist_ok=True)
        assert all(any(old in text for text in files.values()) for old, _ in edits)
        for name, text in files.items():
            for old, new in edits:
                text = text.replace(old, new)
            (home.parent / name).write_text(textwrap.dedent(text))
        command = [sys.executable, "-B", str(home.parent / "main.py"), *arguments]
        variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": "1"} | environment
        return json.loads(subprocess.check_output(command, cwd=home.parent / start, env=variables))

    return run


def changed(before, after):
    return {label for label in before | after if before.get(label) != after.get(label)}


def test_the_basis_is_the_same_in_another_run_and_after_edits_that_change_no_result(basis):
    harmless = [
        ("import helper\n", "import helper\n\n# A comment.\n\n"),
        ("Does it all.", "Does some of it."),
        ("; second = first", "\n        # Another.\n        second = first"),
        ("        return 2 * self.limit", '        "Twice."\n        return 2 * self.limit'),
        ("return 11", "return 12"),
        ("UNUSED = 1", "UNUSED = 2"),
        ("from . import deeper\n", "from . import deeper  # relative\n\n"),
    ]
    assert not changed(basis(), basis(*harmless, folder="b", start="package", PYTHONHASHSEED="2", OTHER="1"))


def test_each_edit_that_could_change_a_result_changes_the_basis_and_is_named(basis):
    before, after = basis(), basis(*EDITS.values(), arguments=["-x"], MODE="fast", APP_SIZE="1")
    expected = {
        *EDITS,
        "the command line",
        *(f"the environment variable '{name}'" for name in ("MODE", "APP_SIZE")),
    }
    assert expected <= changed(before, after)
    assert not {"the global 'RNG'", "the global 'OTHER'", "the global 'LOCK'"} & changed(before, after)
    assert changed(before, basis(("offset=4", "offset=3"))) == {"the global 'TIMES'"}
    assert changed(before, basis(("power=5", "power=3"))) == {"the global 'TIMES'"}


@dataclasses.dataclass
class Photo:
    path: object
    size: int = 1


Pair = collections.namedtuple("Pair", "a b")


def key(item):
    return Fingerprinter(arguments=True).of(item)


def test_equal_items_have_one_key():
    text, grid = "ab" * 9, np.arange(12).reshape(3, 4)
    row = [text]
    assert key([text, text, row, row]) == key([text, "".join(["ab"] * 9), [text], [text]])
    assert key({"a": 1, "b": {8, 0}}) == key({"b": {0, 8}, "a": 1})
    assert key(grid) == key(np.asfortranarray(grid)) == key(np.repeat(grid, 2, 1)[:, ::2])
    assert key(Photo(Path("a/b"))) == key(Photo(Path("a") / "b"))
    padded = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    dirty = np.full(16, 255, "u1").view(padded)
    dirty["a"] = dirty["b"] = 0
    assert key(dirty) == key(np.zeros(1, padded))


def test_items_that_a_function_could_tell_apart_have_different_keys():
    zeros = np.zeros(4, "i4")
    items = [
        *(1, 1.0, True, "1", b"1", Path("1"), np.int64(1), np.int32(1), np.float64(1), 1j, None, 0.0, -0.0),
        *(
            (1, 2),
            [1, 2],
            {1, 2},
            frozenset({1, 2}),
            {1: 2},
            {2: 1},
            Pair(1, 2),
            ((1,), 2),
            (1, (2,)),
            range(1, 3),
        ),
        *(zeros, zeros.view("f4"), zeros.reshape(2, 2), zeros.tobytes(), bytearray(16), np.ma.array(zeros)),
        *(np.ma.array(zeros, mask=[0, 1, 0, 0]), Photo("a"), Photo("a", 2), lambda: 1, lambda: 2),
        *(np.random.default_rng(1), np.random.default_rng(2), *np.random.SeedSequence(1).spawn(2)),
    ]
    assert len({*map(key, items)}) == len(items)


def test_an_item_may_be_deep_or_lead_back_to_itself():
    def chain(end):
        first = last = []
        for _ in range(5000):
            last.append(last := [])
        last += end, first
        return first

    assert key(chain(1)) == key(chain(1)) != key(chain(2))


def test_settings_in_a_subclass_of_thread_count():
    class Worker(threading.Thread):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

    assert key(Worker(1)) == key(Worker(1)) != key(Worker(2))


def test_a_value_with_no_end_is_refused_by_name(monkeypatch):
    class Endless:
        def __reduce__(self):
            return list, (Endless(),)

    monkeypatch.setattr("mpqueue._resume.fingerprint._DEEPEST", 100)
    with pytest.raises(ValueError, match="cannot tell whether initargs has changed"):
        BasisBuilder.of_map(abs, None, {"initargs": Endless()})


def test_the_texts_of_an_item_are_its_strings_and_paths_and_not_its_field_names():
    notes = Fingerprinter(arguments=True)
    notes.of(("a", [Path("b"), {"c": {"d"}}], Photo("e"), Pair("f", 1), np.array(["g"]), np.str_("h")))
    assert sorted(notes.texts) == list("abcdefgh")


def test_an_edit_is_noticed_wherever_it_hides_and_nothing_is_redone_without_one(tmp_path):
    def run(number, seed):
        source = Path(__file__).with_name("edited_program.py").read_text()
        (tmp_path / "main.py").write_text(source.replace("1001", number))
        variables = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": seed}
        report = json.loads(subprocess.check_output([sys.executable, "main.py"], cwd=tmp_path, env=variables))
        assert [name for name, each in report.items() if not each["right"]] == []
        return {name for name, each in report.items() if each["ran"]}

    every = run("1001", "1")
    assert run("1001", "2") == set()
    assert every - run("1002", "3") == {"STEADY dataset", "STEADY tree"}
