"""Objects that a pickle does not do justice to, random edits of them, and a job that reads all there is to them."""

import collections
import dataclasses
import os
import threading

import numpy as np

FINALISED = None
"""The path of a file to which each `Temporary` adds the process that finalises it."""
AUTO = object()
A = B = C = None
NAMES = "A", "B", "C"


class Bare:
    pass


class Slotted:
    __slots__ = ("__weakref__", "left", "right")


class Forgetful:
    def __getstate__(self):
        return {"left": None}


class Wrapper:
    """Its pickle does not load."""

    def __init__(self):
        self.inner = {}

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Reduced:
    def __reduce__(self):
        return Bare, ()


class Temporary:
    def __init__(self):
        self.log = FINALISED

    def __del__(self):
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)


class Table(dict):
    pass


class Counted(list):
    def append(self, value):
        super().append((len(self), value))


@dataclasses.dataclass(frozen=True)
class Frozen:
    left: object = None


INSTANCES = Bare, Slotted, Forgetful, Wrapper, Reduced, Temporary, Frozen
MAKERS = (
    *INSTANCES,
    *(list, dict, Table, Counted, collections.deque, collections.OrderedDict),
    *(
        object,
        lambda: AUTO,
        threading.Lock,
        lambda: np.zeros(3),
        lambda: bytearray(2),
        lambda: (row for row in ()),
    ),
)
PLAIN_MAKERS = Bare, Slotted, Frozen, list, dict, Table, collections.deque, lambda: np.zeros(3)


def parts_of(obj):
    if isinstance(obj, dict):
        return dict(obj)
    if isinstance(obj, list | tuple | collections.deque):
        return dict(enumerate(obj))
    if type(obj) is Slotted:
        return {name: getattr(obj, name) for name in ("left", "right") if hasattr(obj, name)}
    return dict(sorted(vars(obj).items())) if isinstance(obj, INSTANCES) else {}


def objects_from(roots):
    found = []
    for obj in (pending := list(roots)):
        if not isinstance(obj, int | str | None) and not any(obj is each for each in found):
            found.append(obj)
            pending += parts_of(obj).values()
    return found


def describe(*roots):
    """Their classes and contents, and which of their parts are the same object."""
    found = objects_from([*roots, AUTO])
    found = [obj for obj in found if type(obj) is not tuple]  # A tuple counts by its parts alone.
    numbers = {id(obj): [number] for number, obj in enumerate(found)}
    show = lambda obj: tuple(map(show, obj)) if type(obj) is tuple else numbers.get(id(obj), obj)  # noqa: E731
    return [show(roots)] + [
        (
            type(obj).__name__,
            list(obj) if isinstance(obj, np.ndarray | bytearray) else None,
            [(key, show(part)) for key, part in parts_of(obj).items()],
        )
        for obj in found
    ]


def read_all(_=None):
    return describe(A, B, C)


def read_one(_=None):
    return describe(A)


def read_attribute(_=None):
    try:
        return describe(B.left, C)
    except AttributeError:
        return None


def edit(chance, makers):
    """Rebind a global, or put a new or an old object anywhere, or take one out."""
    existing = objects_from([A, B, C])
    value = chance.choice([chance.choice(makers)(), chance.choice([*existing, 0]), chance.randrange(3)])
    target, name = chance.choice([*existing, None]), chance.choice(["left", "right"])
    removes = chance.random() < 0.2
    if isinstance(target, dict):
        target.pop(name, None) if removes else target.update({name: value})
    elif isinstance(target, list | collections.deque):
        target.pop() if removes and target else target.append(value)
    elif isinstance(target, np.ndarray | bytearray):
        target[0] = chance.randrange(2)
    elif isinstance(target, INSTANCES) and removes and name in parts_of(target):
        object.__delattr__(target, name)
    elif isinstance(target, INSTANCES):
        object.__setattr__(target, name, value)
    else:
        globals()[chance.choice(NAMES)] = value
