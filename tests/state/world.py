"""Kinds of state, ways to edit each, and a job that reads them all. It serves as a script and as an own module."""

import collections
import dataclasses
import functools
import os
import threading
import types

import numpy as np


@dataclasses.dataclass
class Record:
    value: object


class Slotted:
    __slots__ = ("value",)


class Guarded:
    """Cannot be pickled, but can be made again by an import."""

    def __init__(self, size):
        self.lock, self.values = threading.Lock(), [0] * size


class Limits:
    side = 0
    table = ()

    @classmethod
    def read(cls):
        return cls.side, sum(cls.table)


class Narrower(Limits):
    pass


def counter(size):
    values = [0] * size
    return (lambda: sum(values)), functools.partial(values.__setitem__, -1)


def defaulted(step=0):
    return step


def helper():
    return 0


def tagged():
    return getattr(tagged, "tag", 0)


@functools.cache
def derived():
    return NUMBER * 2


FAST, SLOW = Record("mode"), Record("mode")
NUMBER = 0


def build(size):
    """Bind every global anew, with about `size` elements."""
    global \
        LIST, \
        DICT, \
        SET, \
        ORDERED, \
        QUEUE, \
        NESTED, \
        RECORDS, \
        SLOTTED, \
        SPACE, \
        BYTES, \
        ARRAY, \
        STRIDED, \
        MASKED, \
        OBJECTS
    global CLOSURE, set_closed, PARTIAL, ALIAS, CHOICE
    LIST, DICT, SET = [0] * size, dict.fromkeys(range(size), 0), set(range(size))
    ORDERED, QUEUE = collections.OrderedDict(DICT), collections.deque(LIST)
    NESTED = {"left": [0] * size, "right": [], "deep": ({"array": np.zeros(size)},)}
    RECORDS, SLOTTED, SPACE = [Record(0) for _ in range(size)], Slotted(), types.SimpleNamespace(pad=LIST[:])
    SLOTTED.value = SPACE.value = 0
    BYTES, ARRAY, STRIDED = bytearray(size), np.ones(size), np.ones((size, 4))[:, ::2]
    MASKED, OBJECTS = np.ma.masked_array(np.ones(size), False), np.array([[0]] * size + [None], object)
    (CLOSURE, set_closed), PARTIAL = counter(size), functools.partial(max, [0] * size)
    ALIAS, CHOICE = LIST, {"mode": FAST, "pad": LIST[:]}
    Limits.table = [0] * size


build(3)
GUARDED = Guarded(3)

READERS = {
    "number": lambda: NUMBER,
    "list": lambda: (sum(LIST), type(LIST[-1]), ALIAS is LIST),
    "dict": lambda: (sum(DICT.values()), next(reversed(DICT))),
    "set": lambda: sum(SET),
    "ordered": lambda: next(iter(ORDERED)),
    "deque": lambda: QUEUE[0],
    "nested": lambda: (len(NESTED["left"]), NESTED["right"], NESTED["deep"][0]["array"].sum()),
    "records": lambda: RECORDS[-1],
    "slots": lambda: SLOTTED.value,
    "namespace": lambda: sorted(vars(SPACE).keys() - {"pad"}),
    "bytes": lambda: BYTES[-1],
    "array": lambda: (ARRAY.sum(), STRIDED.sum()),
    "masked": lambda: MASKED.count(),
    "objects": lambda: OBJECTS[0],
    "closure": lambda: (CLOSURE(), PARTIAL()),
    "identity": lambda: (CHOICE["mode"] is FAST, CHOICE["mode"] is SLOW),
    "guarded": lambda: GUARDED.lock.acquire() and (GUARDED.lock.release(), sum(GUARDED.values)),
    "class": lambda: (Limits.read(), Narrower.read(), getattr(Limits, "extra", None)),
    "function": lambda: (helper(), defaulted(), tagged()),
    "cached": lambda: derived(),
    "computed name": lambda: globals().get("".join("HIDDEN")),
    "environment": lambda: os.environ.get("WORLD"),
}


def read(kind):
    return READERS[kind]()


def read_all(_=None):
    return {kind: reader() for kind, reader in READERS.items() if kind != "computed name"}


def edits(space):
    """For each kind, its edits. Each takes a number that is new every time. `space` is this module."""
    put = functools.partial(setattr, space)

    def rename(n):
        vars(space.SPACE)[f"v{n}"] = vars(space.SPACE).popitem()[1]

    def double(n):
        space.ARRAY *= 2

    def toggle(owner, name, n):
        delattr(owner, name) if name in vars(owner) else setattr(owner, name, n)

    return {
        "number": [lambda n: put("NUMBER", n)],
        "list": [
            lambda n: space.LIST.append(n),
            lambda n: space.LIST.__setitem__(-1, float(space.LIST[-1])),
            lambda n: put("LIST", [n]),
        ],
        "dict": [
            lambda n: space.DICT.update({0: n}),
            lambda n: space.DICT.update({-n: space.DICT.popitem()[1]}),
        ],
        "set": [lambda n: space.SET.add(-n)],
        "ordered": [lambda n: space.ORDERED.move_to_end(next(iter(space.ORDERED)))],
        "deque": [lambda n: space.QUEUE.appendleft(n)],
        "nested": [
            lambda n: space.NESTED["left"] and space.NESTED["right"].append(space.NESTED["left"].pop()),
            lambda n: space.NESTED["deep"][0]["array"].__setitem__(-1, n),
        ],
        "records": [lambda n: setattr(space.RECORDS[-1], "value", n)],
        "slots": [lambda n: setattr(space.SLOTTED, "value", n)],
        "namespace": [rename],
        "bytes": [lambda n: space.BYTES.__setitem__(-1, n % 256)],
        "array": [double, lambda n: space.STRIDED.__setitem__((-1, -1), n)],
        "masked": [lambda n: space.MASKED.mask.__setitem__(-1, not space.MASKED.mask[-1])],
        "objects": [lambda n: space.OBJECTS[0].append(n)],
        "closure": [lambda n: space.set_closed(n), lambda n: space.PARTIAL.args[0].append(n)],
        "identity": [
            lambda n: space.CHOICE.update(
                mode=space.SLOW if space.CHOICE["mode"] is space.FAST else space.FAST
            )
        ],
        "guarded": [lambda n: space.GUARDED.values.append(n)],
        "class": [
            lambda n: setattr(space.Limits, "side", n),
            lambda n: space.Limits.table.append(n),
            lambda n: toggle(space.Narrower, "side", -n),
            lambda n: toggle(space.Limits, "extra", n),
        ],
        "function": [
            lambda n: put("helper", lambda: n),
            lambda n: setattr(space.defaulted, "__defaults__", (n,)),
            lambda n: setattr(space.tagged, "tag", n),
        ],
        "cached": [lambda n: (put("NUMBER", n), space.derived.cache_clear())],
        "computed name": [lambda n: toggle(space, "HIDDEN", n)],
        "environment": [lambda n: os.environ.update(WORLD=str(n))],
    }
