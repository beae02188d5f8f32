"""Maps one job of each kind with a checkpoint. It prints, for each, whether it was right and whether it ran.

The test edits the number 1001, which each job reaches in a way of its own. The jobs of `STEADY` never do.
"""

import argparse
import dataclasses
import functools
import json
import multiprocessing
import os
import subprocess
import sys
import threading
import typing
from pathlib import Path

import numpy as np
import pandas as pd
import pydantic
import pydantic_settings
import toolz
import xarray
from scipy.spatial import cKDTree
from typing_extensions import TypedDict

import mpqueue

report = {}
sys.argv[1:] = ["--rate", "1001"]
os.environ["APP_RATE"] = "1001"


def check(name, job, item=1):
    with mpqueue.Pool(1) as pool:
        [result] = pool.map(job, [item], checkpoint=f"{name}.ckpt")
        report[name] = {"right": bool(result == job(item)), "ran": bool(pool.stats().succeeded)}


@toolz.curry
def curried(a, b):
    return a * b * 1001


ufunc = np.frompyfunc(lambda x: x * 1001, 1, 1)
check("curry", lambda x: curried(x)(x))
check("curry as an item", lambda f: f(1), curried(1))
check("frompyfunc", lambda x: ufunc(x))


class Row(pydantic.BaseModel):
    n1001: int = 1


class Chosen(pydantic.BaseModel):
    n: int = 1

    @pydantic.field_validator("n" if 1001 % 2 else "m", check_fields=False)
    @classmethod
    def doubled(cls, value):
        return value * 2


@pydantic.validate_call
def limited(n: typing.Annotated[int, pydantic.AfterValidator(lambda n: n * 1001)]):
    return n


class Inner(TypedDict):
    n1001: int


class Outer(TypedDict):
    inner: "Inner"


adapter = pydantic.TypeAdapter(Inner)


@dataclasses.dataclass
class Typed:
    n: typing.Literal[1001]


check("a dataclass's annotation", lambda _: str(Typed.__annotations__))
check("a model", lambda _: list(Row().model_dump()))
check("a validator's field", lambda x: Chosen(n=x).n)
check("validate_call", lambda x: limited(x))
check("a TypedDict", lambda _: list(Inner.__annotations__))
check("a nested TypedDict", lambda _: str(pydantic.TypeAdapter(Outer).json_schema()))
check("a TypeAdapter", lambda _: str(adapter.json_schema()))


class Omits:
    __slots__ = ("rate",)

    def __reduce__(self):
        return Omits, ()


omits, local = Omits(), threading.local()
omits.rate = local.rate = 1001
command = subprocess.run(["echo", "1001"], capture_output=True, check=True)
raw = multiprocessing.RawArray("i", [1001])
check("__reduce__", lambda _: omits.rate)
check("a thread's own", lambda _: local.rate)
check("a command's output", lambda _: command.stdout)
check("RawArray", lambda _: raw[0])


@dataclasses.dataclass
class Settings:
    rate: int = 0


class FromEnvironment(pydantic_settings.BaseSettings, env_prefix="app_"):
    rate: int = 0


def options():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate")
    return parser.parse_args()


settings, bounded = functools.cache(lambda: Settings()), functools.lru_cache(2)(lambda _: Settings())
settings().rate = bounded("a").rate = 1001
check("cached settings", lambda _: settings().rate)
check("a bounded cache", lambda _: bounded("a").rate)
check("pydantic-settings", lambda _: FromEnvironment().rate)
check("argparse", lambda _: options().rate)

for file, number in ("steady.nc", 1), ("edited.nc", 1001):
    if not (made := Path(f"{file}.{number}")).exists():
        xarray.Dataset({"a": ("x", [float(number)])}).to_netcdf(file, engine="scipy")
        made.touch()
points = np.random.default_rng(0).random((100, 2))
tree, edited_tree = cKDTree(points), cKDTree(points * 1001)
with xarray.open_dataset("steady.nc") as steady, xarray.open_dataset("edited.nc") as edited:
    check("STEADY dataset", lambda _: float(steady.a[0]))
    check("dataset", lambda _: float(edited.a[0]))
check("STEADY tree", lambda _: tree.query([0, 0])[0])
check("tree", lambda _: edited_tree.query([0, 0])[0])


@pd.api.extensions.register_series_accessor("lab")  # From here on, it counts for every job.
class Lab:
    def __init__(self, series):
        self.scaled = series * 1001


check("an accessor", lambda x: pd.Series([x]).lab.scaled[0])
print(json.dumps(report))
