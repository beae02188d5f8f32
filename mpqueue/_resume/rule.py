"""The one rule for resuming: whether a result that an earlier run has kept is up to date.

It is while the *basis*, the item and the job's files are as the result's *receipt* says. The basis is all that the
items of a batch have in common: the function or command, the code and data that it reaches, and the settings.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from xxhash import xxh3_64_digest, xxh3_128_digest

from .._tuples import NamedTuple
from ..events import logger
from .stamps import (
    count_stamps,
    pack_stamps,
    paths_of,
    stamp_of,
    stamps_of,
    texts_in,
    unpack_stamps,
    working_folder,
)
from .table import SEVERAL, Table

INPUT_CHANGED = "a file that the item names has changed"
OUTPUT_CHANGED = "an output file is gone or has changed"
ORDER_CHANGED = "a dict in the item has another order"
MOVED = "the item has moved, and with a seed its random numbers depend on its place"
UNRECORDED = "an earlier mpqueue did not record the output files, or the order of a dict"

_MOST_NAMED = 3
_WRITTEN = b" is written to"
_STAMPS = "inputs", "outputs", "read"
_FILE_NAME = re.compile(r"\w\.[A-Za-z]\w{0,7}\Z")


class Basis:
    """The hash of each part of a basis, by a label that tells the user what it is."""

    def __init__(self, parts: Mapping[str, str], opaque: Mapping[str, type] | None = None) -> None:
        """`opaque` has the parts that hold an object of which only the class could be seen, and that class."""
        self.parts, self._opaque = parts, opaque or {}
        self.text = json.dumps(parts, sort_keys=True).encode()
        self.digest = xxh3_64_digest(self.text)
        self.has_version = "version" in parts

    @classmethod
    def from_text(cls, text: bytes) -> Basis:
        return cls(json.loads(text))

    def with_parts(self, parts: Mapping[str, str]) -> Basis:
        return Basis({**self.parts, **parts}, self._opaque)

    def announce_reuse(self, subject: str) -> None:
        """Results are about to be reused, so say what may have changed unseen. It says so once."""
        opaque, self._opaque = self._opaque, {}
        for label, cls in opaque.items():
            logger.warning(
                "%s: reusing results, but cannot tell whether the %s in %s has changed, since it cannot be pickled. "
                "Give version=, and change that when you change the object",
                *(subject, cls.__name__, label),
            )

    def changes_since(self, earlier: Basis | None, receipt: Receipt) -> str:
        """Why a result of the earlier basis is out of date, as a clause. `None` is for one that is not known."""
        if earlier is None:
            return "they were made by other code or data, or by code that was not recorded"
        now, then = self.parts, earlier.parts
        changed = [label for label in now if label in then and now[label] != then[label]]
        if self.has_version != earlier.has_version:
            changed = ["version"]
        labels = sorted(changed or now.keys() ^ then.keys())
        more = [f"{len(labels) - _MOST_NAMED} more"] * (len(labels) > _MOST_NAMED)
        *first, last = labels[:_MOST_NAMED] + more
        clause = f"{', '.join(first)} and {last} have changed" if first else f"{last} has changed"
        return clause + ", or an earlier mpqueue looked at less" * (receipt.outputs is None)


class Item(NamedTuple):
    """What counts of an item, beside the key under which its result is found."""

    paths: Sequence[str] = ()
    """Its texts that could name files."""
    order: bytes = b""
    """A hash of the order of its dicts, if it has any with several keys."""
    place: bytes = b""
    """Its place in the input, where that bears on the result."""
    output: str = ""
    """Where its output goes, if mpqueue puts it there."""


class Receipt(NamedTuple):
    """What a result was made from, and the stamps of its job's files as the job ended."""

    basis: bytes
    inputs: bytes
    """The stamps or, in a store of format 1, their digest."""
    outputs: bytes | None
    """`None` if format 1 has kept the result, which recorded neither these nor the order."""
    order: bytes = b""
    run: str = ""
    """Tells the results of one run from those of another."""
    place: bytes = b""
    read: bytes = b""
    """The stamps of those `outputs` that the job is known to have left as they were."""

    def to_json(self) -> str:
        """As a store keeps it."""
        files = {key: unpack_stamps(getattr(self, key)) for key in _STAMPS}
        return json.dumps({"basis": self.basis.hex(), **files, "run": self.run, "place": self.place.decode()})

    @classmethod
    def from_json(cls, text: str | None) -> Receipt:
        fields = json.loads(text or '{"basis": "", "inputs": ""}')
        basis = bytes.fromhex(fields["basis"])
        if "outputs" not in fields:
            return cls(basis, bytes.fromhex(fields["inputs"]), None)
        inputs, outputs, read = (pack_stamps([*map(tuple, fields[key])]) for key in _STAMPS)
        return cls(basis, inputs, outputs, b"", fields["run"], fields["place"].encode(), read)


class Rule:
    """Judges the results of one batch. Each method gives why one is out of date, as a clause, or else `None`."""

    def __init__(
        self,
        basis: Basis,
        bases: Mapping[bytes, Basis],
        kept: Callable[[], Iterable[tuple[bytes, Receipt]]],
        outputs_count: bool = True,
    ) -> None:
        """`bases` are the earlier ones that are known, by their digests. `kept` lists all results, with their keys."""
        self.basis, self._bases, self._kept, self._outputs_count = basis, bases, kept, outputs_count
        self._folder = working_folder()
        self._owners: Table | None = None

    def judge(
        self, receipt: Receipt, item: Item, result: Callable[[], object], *, listed: bool = False
    ) -> str | None:
        """If it is `listed`, then `judge_alone` has passed it, and its files need no second look."""
        if receipt.basis != self.basis.digest:
            return self.judge_alone(receipt)
        if receipt.place != item.place:
            return MOVED
        if receipt.outputs is None:
            if not self.basis.has_version and (item.order or self._may_have_outputs(result(), item)):
                return UNRECORDED
        elif receipt.order != item.order:
            return ORDER_CHANGED
        # A path that named no file then may name one now.
        if item.paths and not (listed and count_stamps(receipt.inputs) == len(item.paths)):
            now = stamps_of(item.paths, self._folder)
            if receipt.inputs != now and (receipt.outputs is not None or receipt.inputs != _digest(now)):
                return INPUT_CHANGED
        # Only the item tells which output is its own.
        return self._judge_outputs(receipt.outputs, item.output) if item.output or not listed else None

    def judge_alone(self, receipt: Receipt) -> str | None:
        """As far as that can be told without the item."""
        if receipt.basis != self.basis.digest:
            return self.basis.changes_since(self._bases.get(receipt.basis), receipt)
        for stamp in unpack_stamps(receipt.inputs):
            if stamp_of(stamp[0], self._folder) != stamp:
                return INPUT_CHANGED
        return self._judge_outputs(receipt.outputs, "") if receipt.outputs else None

    def close(self) -> None:
        if self._owners:
            self._owners.clear()

    def _judge_outputs(self, outputs: bytes | None, own: str) -> str | None:
        for stamp in unpack_stamps(outputs) if outputs and self._outputs_count else ():
            if (now := stamp_of(path := stamp[0], self._folder)) == stamp:
                continue
            if not self._is_shared(path) or now is None or (own and f"{path}/".startswith(f"{own}/")):
                return OUTPUT_CHANGED
        return None

    def _is_shared(self, path: str) -> bool:
        """Whether several results name the file, and jobs write to it, as to a log. It then counts only by existing.

        All are listed at the first doubt, so one that is gone by then stays so, although a new job may make it anew.
        """
        if self._owners is None:
            self._owners = Table()
            for key, receipt in self._kept():
                if receipt.outputs and receipt.basis == self.basis.digest:
                    self._note_owner(self._owners, key, receipt)
        file = self._key_of(path)
        return self._owners.get(file) == SEVERAL and bool(self._owners.get(file + _WRITTEN))

    def _note_owner(self, owners: Table, key: bytes, receipt: Receipt) -> None:
        """Results of different runs from the same input files count as one owner.

        Their item has had another setting, and each has replaced the output of the last.
        """
        source, read = paths_of(receipt.inputs) or key, {*paths_of(receipt.read)}
        for path in paths_of(receipt.outputs or b""):
            if stamp_of(path, self._folder):
                owners.claim(file := self._key_of(path), _owner(source))
                if owners.claim(file + receipt.run.encode(), _owner(key)) == SEVERAL:
                    owners.put(file, SEVERAL)
                if path not in read:
                    owners.put(file + _WRITTEN, 1)

    def _key_of(self, path: str) -> bytes:
        return xxh3_128_digest(os.fsencode(os.path.normpath(os.path.join(self._folder, path))))

    def _may_have_outputs(self, result: object, item: Item) -> bool:
        texts = {*texts_in(result)}.difference(item.paths, [""]) if self._outputs_count else set()
        return any(_FILE_NAME.search(text) or stamp_of(text, self._folder) for text in texts)


def announce_discards(subject: str, reasons: Mapping[str, int]) -> None:
    """`reasons` has the number of results for each. Python shows a warning even if logging was never set up."""
    for why, count in reasons.items():
        logger.warning("%s: discarding %d result%s, because %s", subject, count, "s" * (count != 1), why)


def new_run() -> str:
    """For `Receipt.run`."""
    return os.urandom(4).hex()


def _owner(value: object) -> int:
    """A number for `Table.claim`."""
    return abs(hash(value)) or 1


def _digest(stamps: bytes) -> bytes:
    import hashlib  # It loads OpenSSL, which most programs never need.

    return hashlib.blake2b(stamps, digest_size=8).digest() if stamps else b""
