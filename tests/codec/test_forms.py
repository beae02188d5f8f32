"""Flat values that travel as their atoms arrive as a pickle would bring them."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import pickle
from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpqueue
from mpqueue._codec.forms import FLAT, Packer
from tests.jobs import echo


@dataclasses.dataclass(frozen=True)
class Flat:
    id: object
    name: object = ""


class Child(Flat):
    pass


@dataclasses.dataclass
class Slotted:
    __slots__ = ("__dict__", "id")
    id: object


@dataclasses.dataclass
class Forgetful:
    id: object

    def __getstate__(self):
        return {"id": None if self.id else self.id}


@dataclasses.dataclass
class Restoring:
    id: object

    def __setstate__(self, state):
        self.id = "restored"


@dataclasses.dataclass
class Called:
    id: object

    def __reduce__(self):
        return (Called, (self.id,)) if self.id else (Called, (1,), {"id": "by state"})


class Key(str, enum.Enum):
    id = "id"


Pair = collections.namedtuple("Pair", "id name")

SHAPES = [
    lambda field: {"id": field, "name": 1},
    lambda field: {"name": 1, "id": field},
    lambda field: {Key.id: field, "name": 1},
    lambda field: {"id": field},
    lambda field: collections.OrderedDict(id=field, name=1),
    lambda field: (field, 1),
    lambda field: [field] * 3,
    lambda field: Pair(field, 1),
    *(Flat, Child, Slotted, Forgetful, Restoring, Called),
    lambda field: Path("/a", ascii(field)),
    lambda field: PureWindowsPath("c:", ascii(field)),
    lambda field: datetime.datetime(
        2020, 11, 1, fold=bool(field), tzinfo=None if field else datetime.timezone.utc
    ),
    lambda field: decimal.Decimal("1.50" if field else "-0"),
    lambda field: fractions.Fraction(bool(field), 3),
    lambda field: complex(bool(field), -0.0),
]
FIELDS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
FIELDS |= st.sampled_from(["\udcff", "long" * 2000, 1 << 9000, bytearray(b"a"), Key.id, [1], (1,)])


@pytest.fixture
def pool():
    with mpqueue.Pool(2) as pool:
        yield pool


@given(shapes=st.lists(st.sampled_from(SHAPES), min_size=1, max_size=2), fields=st.lists(FIELDS, max_size=5))
def test_they_arrive_as_by_a_pickle(pool, shapes, fields):
    items = [shape(field) for shape in shapes for field in [1, 1, 1, *fields]] * 30
    wanted = [repr(pickle.loads(pickle.dumps(item, 5))) for item in items]
    assert list(pool.map(repr, items)) == wanted
    assert list(map(repr, pool.map(items.__getitem__, range(len(items))))) == wanted


@pytest.mark.parametrize("item", [Flat(1), Path("a"), datetime.date(2020, 1, 1)])
def test_flat_values_do_go_as_atoms_and_stay_private(item):
    with mpqueue.Pool(inline=True) as pool:
        forms, _ = Packer(pool._engine.caller_state, 9, None).add_all([item] * 9, math.inf)
        results = list(pool.map(echo, [item] * 500))
    assert set(forms[1:]) == {FLAT}
    assert results == [item] * 500 and len(set(map(id, [item, *results]))) == 501


class Picky:
    def __init__(self, number):
        if number % 97 == 96:
            raise ValueError(number)

    def __reduce__(self):
        if self.number % 97 == 50:
            raise KeyError(self.number)
        return Picky, (self.number,)


def picky(number):
    made = Picky(0)
    made.number = number
    return made


def test_one_that_cannot_be_flattened_or_rebuilt_fails_alone(pool):
    wanted = [{50: pickle.PicklingError, 96: pickle.UnpicklingError}.get(at % 97) for at in range(2000)]
    for results in (
        pool.map(bool, list(map(picky, range(2000))), errors="return"),
        pool.map(picky, range(2000), errors="return"),
    ):
        assert [type(each.error) if type(each) is mpqueue.Failure else None for each in results] == wanted
