"""Which jobs `map --store` has to run, given what earlier runs left in the store."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from ..._policy.redaction import digest
from ..._resume.rule import OUTPUT_CHANGED, UNRECORDED, Basis, Item, Receipt, Rule
from ..._resume.stamps import possible_paths, stamp_of, stamps_of
from ...durable.payload import decode_call, encode_call
from ...durable.store import SHELL, NewJob, Record, Store, receipts
from ..arguments.placeholders import CommandTemplate
from ..invocation import WRONG_CALL, Refusal
from ..quoting import shortened


def basis_of(template: CommandTemplate) -> Basis:
    return Basis(
        {"the command": digest((*template.words, os.getcwd())), "the header": digest([*template.names])}
    )


def item_of(arguments: Sequence[str], extras: Mapping[str, Any]) -> Item:
    """The job's place is its `{#}`, and where its output goes."""
    place = extras.get("number"), extras.get("output")
    return Item(possible_paths(arguments), b"", digest(place).encode() if any(place) else b"", place[1] or "")


class Resumption:
    def __init__(self, store: Store, template: CommandTemplate, *, fresh: bool) -> None:
        self._store, self._template, self._fresh = store, template, fresh
        self._rule = Rule(basis_of(template), {}, partial(receipts, store, SHELL))
        self._told: set[str] = set()
        self.skipped: Counter[str] = Counter()
        """The jobs that need not run, by state."""

    def close(self) -> None:
        self._rule.close()

    def to_run(self, jobs: Sequence[NewJob], tell: Callable[[str], None]) -> list[NewJob]:
        """Those of the jobs that are missing, unfinished, failed or out of date. This changes nothing."""
        found, chosen = self._store.get([job.id for job in jobs]), []
        for job in jobs:
            if (record := found.get(job.id)) is None:
                chosen.append(job)
            elif record.name != SHELL:
                raise Refusal(f"{job.id} is the ID of a task's job in this store; use another", WRONG_CALL)
            elif record.state == "hold" or (
                record.state == "done" and self._is_up_to_date(record, job, tell)
            ):
                self.skipped[record.state] += 1
            else:
                chosen.append(_with_data_of(record, job))
        return chosen

    def _is_up_to_date(self, record: Record, job: NewJob, tell: Callable[[str], None]) -> bool:
        arguments, extras = decode_call(job.payload)
        if self._fresh or "refusal" in extras:
            return False
        item, receipt = item_of(arguments, extras), Receipt.from_json(record.receipt)
        if not record.receipt and self._fits_format_1(record, arguments, extras):
            receipt = Receipt(self._rule.basis.digest, stamps_of(item.paths), None, place=item.place)
        if not (
            why := self._rule.judge(receipt, item, partial(self._template.filled_texts, arguments, extras))
        ):
            return True
        cause = "with another command, in another folder or on a file that has changed"
        cause = f"earlier, but {why}" if why in (OUTPUT_CHANGED, UNRECORDED) else cause
        if cause not in self._told:
            self._told.add(cause)
            tell(f"{shortened(job.id)} was done {cause}, so it runs again, as do others like it")
        return False

    def _fits_format_1(self, record: Record, arguments: Sequence[str], extras: Mapping[str, object]) -> bool:
        """That had one digest in the result, of the command, the `{#}` and the files that the arguments name."""
        files = [stamp[1:] if each and (stamp := stamp_of(each)) else None for each in arguments]
        now = digest((self._rule.basis.parts["the command"], extras.get("number"), *files))
        return bool(json.loads(record.result or "{}").get("fingerprint") == now)


def _with_data_of(record: Record, job: NewJob) -> NewJob:
    """The job keeps the `--data` that it was pushed with."""
    if (data := decode_call(record.payload)[1].get("data")) is None:
        return job
    arguments, extras = decode_call(job.payload)
    return job._replace(payload=encode_call(arguments, {**extras, "data": data}))
