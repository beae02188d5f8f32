"""A worker's end of the codec."""

from __future__ import annotations

from typing import Any

from .._channel.arena import Arena
from . import naming
from .arrays import WorkerArrays
from .catalog import Holder, Twins
from .pickler import Pickler, Reduction
from .values import Codec


class WorkerCodec(Codec):
    def __init__(self, key: int, arena: Arena, inherited: dict[int, Holder]) -> None:
        super().__init__(key, arena)
        self.arrays: WorkerArrays = WorkerArrays(key, arena.files)
        self.twins = Twins(self, inherited)

    def goes_by_name(self, cls: type) -> bool:
        return self.twins.refer(cls) is None and naming.is_importable(cls)

    def refer(self, obj: object, pickler: Pickler) -> Reduction | None:
        return self.twins.refer(obj)

    def recall(self, token: int, definition: bytes | None) -> Any:
        return self.twins.lookup(token, definition)
