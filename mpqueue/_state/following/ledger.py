"""What one set of workers has of the user's variables: what they started with, and the copies sent since."""

from __future__ import annotations

import itertools
import socket
import sys
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from typing import Any

from ..._codec import modules, naming
from ..._codec.caller import CallerCodec
from ..._tuples import NamedTuple
from ..attributes import MISSING
from ..libraries.objects import joins_processes
from ..looking.look import Look, Watched, are_alive
from ..looking.names import Name, Path
from ..reaching.variables import Variable, label_of, members_at, namespace_at, value_of
from ..wire import Copy, Route
from . import baseline
from .pacing import Pacer
from .snapshot import Snapshot, ValueState, mark_of, places, state_of

UNKNOWN = ValueState(None, {}, {}, 0, True)
_ABSENT = state_of(MISSING, Look(MISSING))
_CLASS_INLINE = 4096
_MOST_RELEASED = 64

serials = itertools.count(1)


class Sent(NamedTuple):
    """A copy, and what has to stay the same for it to be right."""

    copy: Copy
    variables: tuple[Variable, ...]
    pins: object = None
    parts: frozenset[int] = frozenset()
    """The addresses of the originals of what is in its pickle."""
    links: Mapping[Variable, int] = {}
    """The variables whose values it holds, each with the serial that it had."""
    names: frozenset[Name] = frozenset()
    """What has to be bound before it can be loaded."""
    may_be_made: bool = False
    """It has no pickle, but workers had no value either, so a job may be meant to make one."""

    @property
    def has_failed(self) -> bool:
        return isinstance(self.copy.packet, str) and not self.copy.offer


class VariableRecord(NamedTuple):
    snapshot: Snapshot
    """The value as it was last seen."""
    sent: Sent | None
    """`None` while the workers' own value serves."""
    holder: int
    """For an attribute, the serial of its instance. A new copy of that has none of the old one's attributes."""
    clears: int
    """It changes when the caller's caches in the value lose an entry."""

    @property
    def serial(self) -> int:
        return self.sent.copy.serial if self.sent else 0

    @property
    def names(self) -> frozenset[Name]:
        """Those in the value, and those that its copy needs."""
        return self.snapshot.names | self.sent.names if self.sent else self.snapshot.names


class Start(NamedTuple):
    """A variable as workers had it before anything was sent."""

    state: ValueState
    watched: Watched

    def matches(self, now: Snapshot) -> bool:
        return self.state.digest == now.state.digest and are_alive(self.watched)


class Ledger:
    def __init__(
        self,
        codec: CallerCodec,
        pacer: Pacer,
        earlier: Ledger | None,
        template: socket.socket | None,
        *,
        follows: bool,
    ) -> None:
        """It is made as the workers start. Only those of a forked pool have a `template` to ask."""
        self.codec, self.pacer, self.warn, self.template = codec, pacer, pacer.warn, template
        self.follows = follows
        """If not, only what workers lack is sent."""
        self.records: dict[Variable, VariableRecord] = {}
        self.starts: dict[tuple[Variable, bool, int], Start] = {}
        """By the variable, whether only its identity counts, and its `VariableRecord.holder`."""
        self.members: dict[Path, set[str]] = {}
        """All names that a listed holder has had."""
        self.unopened: dict[Variable, int] = {}
        """The address of a value that has to be looked at and copied whole."""
        self.released: deque[int] = deque(maxlen=_MOST_RELEASED)
        self.packed_bytes = 0
        self._modules = set(sys.modules) if template else set()
        own = codec.inherited_modules if template else ["__main__"]
        self._globals = {module: list(namespace_at((module,))) for module in own}
        self._global_sets: dict[str, set[str]] = {}
        # A job that was being submitted during a restart has the numbers of the workers before.
        self._numbers: dict[Variable, int] = earlier._numbers if earlier else {}  # noqa: SLF001
        self._classes: OrderedDict[type, tuple[bytes, object]] = OrderedDict()  # the last used is last

    # The start.

    def existed(self, path: Path) -> bool:
        """Whether the class, or the global at which the path begins, was there when the workers started."""
        if isinstance(owner := path[0], type):
            return self.codec.is_inherited(owner)
        if owner not in self._globals or len(path) == 1:
            return owner in self._modules and (owner in self._globals or not modules.is_users(owner))
        if owner not in self._global_sets:
            self._global_sets[owner] = set(self._globals[owner])
        return path[1] in self._global_sets[owner]

    def is_inherited(self, path: Path) -> bool:
        return bool(self.template) and self.existed(path)

    def is_lacking(self, path: Path) -> bool:
        """Whether workers neither have it nor get it by an import."""
        if isinstance(owner := path[0], type):
            return not self.codec.is_inherited(owner) and not self.codec.goes_by_name(owner)
        if len(path) == 1:
            return path == ("__main__",)
        return owner in self._globals and not self.is_inherited(path)

    def keeps_first_copy(self, variable: Variable) -> bool:
        """In a fresh pool that does not follow, the first copy stands for what a fork would have inherited."""
        return not (self.follows or self.template) and (
            isinstance(variable[0], type) or self.existed(variable)
        )

    def lacks_submodule(self, path: Path) -> bool:
        """Whether it is the `b` of `import a.b`, which a worker that imports `a` may not get."""
        if len(path) != 2 or (name := f"{path[0]}.{path[1]}") in self._modules:
            return False
        return name in sys.modules and value_of(path) is sys.modules[name]

    def known_start(self, variable: Variable, snapshot: Snapshot, holder: int) -> Start | None:
        """`None` if only the template can tell."""
        if known := self.starts.get((variable, snapshot.is_shallow, holder)):
            return known
        if not holder and self.is_inherited(variable):
            return None
        if holder:
            instance = self.records.get(variable[:-1])
            is_absent = not (instance and instance.sent and instance.sent.copy.offer)
        else:
            is_absent = isinstance(variable[0], str) and len(variable) == 2 and self.is_lacking(variable)
        return Start(_ABSENT if is_absent else UNKNOWN, {})

    def take_as_start(self, variable: Variable, snapshot: Snapshot, holder: int) -> Start:
        """Workers have the value as it is in the snapshot."""
        start = self.starts[variable, snapshot.is_shallow, holder] = Start(snapshot.state, snapshot.watched)
        return start

    def expect_import(self, variable: Variable, value: object, snapshot: Snapshot, holder: int) -> Start:
        """The start of a variable that workers get by an import. Their own handles should be at the same places."""
        if known := self.starts.get((variable, snapshot.is_shallow, holder)):
            return known
        handles = Look(value, hashing=False).handles if snapshot.state.handles else []
        own = {
            mark_of(handle): place
            for handle, place in places(handles, by_address=False)
            if type(handle) is not object and not joins_processes(handle)
        }
        start = self.starts[variable, snapshot.is_shallow, holder] = Start(
            UNKNOWN._replace(handles=own), snapshot.watched
        )
        return start

    def ask(self, snapshots: Mapping[Variable, Snapshot], holders: list[Path], patience: float) -> None:
        """Learn the starts of these variables, and the members of these holders. If in doubt, all has changed."""
        assert self.template
        questions = [
            (each, baseline.SHALLOW if seen.is_shallow else baseline.WHOLE)
            for each, seen in snapshots.items()
        ]
        answers = baseline.ask(
            self.template, questions + [(each, baseline.MEMBERS) for each in holders], patience
        )
        if answers is None:
            answers = [UNKNOWN._replace(digest=b"?", is_empty=False)] * len(snapshots) + [[]] * len(holders)
        for (variable, snapshot), answer in zip(snapshots.items(), answers, strict=False):
            state = ValueState(*answer)
            same = state.digest == snapshot.state.digest
            kept = {mark[0] for mark in state.handles}
            watched = {address: each for address, each in snapshot.watched.items() if same or address in kept}
            self.starts[variable, snapshot.is_shallow, 0] = Start(state, watched)
        for holder, names in zip(holders, answers[len(snapshots) :], strict=True):
            self.members[holder] = set(names)

    def members_of(self, holder: Path) -> Iterable[str]:
        """The names of its variables, and of those that are known to have been deleted."""
        now = members_at(holder)
        if (known := self.members.get(holder)) is None:
            return now
        gone = sorted(known.difference(now))
        known.update(now)
        return now + gone

    # Naming variables for workers.

    def number_of(self, variable: Variable) -> int:
        return self._numbers.get(variable) or self._numbers.setdefault(variable, next(serials))

    def route_of(self, path: Path) -> tuple[Route, object]:
        """The route and its pins. That of a class which cannot be pickled begins with an empty packet."""
        if isinstance(owner := path[0], str):
            if owner not in self.codec.inherited_modules and modules.is_users(owner):
                self.codec.imported_classes(owner)  # Workers are about to import it as it is now.
            return path, None
        if (known := self._classes.get(owner)) is None:
            try:
                known = self.codec.pack(owner, _CLASS_INLINE)[:2]
            except Exception:
                known = b"", None
            self._classes[owner] = known
        self._classes.move_to_end(owner)
        return (known[0], *path[1:]), known[1]

    def failure(self, variable: Variable, why: str, offer: Any = None, *, may_be_made: bool = False) -> Sent:
        """In place of a copy, why there is none."""
        route, pins = self.route_of(variable)
        copy = Copy(next(serials), label_of(variable), (route,), why, offer)
        return Sent(copy, (variable,), pins, may_be_made=may_be_made)

    def sweep(self, recent: int) -> None:
        """Let go of the copies of what the program has dropped, and of all but so many classes that have no name."""
        for cls in [cls for cls in reversed(self._classes) if not naming.is_named(cls)][recent:]:
            del self._classes[cls]
        for variable, record in list(self.records.items()):
            is_rebound = id(value_of(variable)) != record.snapshot.address
            if not self._knows(variable[0]) or (is_rebound and not self.keeps_first_copy(variable)):
                self.released.extend([record.serial] if record.sent else [])
                del self.records[variable]
        tables: list[dict[Path, Any]] = [self.members, self.unopened, self._numbers]
        for table in tables:
            for path in [path for path in table if not self._knows(path[0])]:
                del table[path]
        holders = {0, *(record.serial for record in self.records.values())}
        self.starts = {
            key: each for key, each in self.starts.items() if key[2] in holders and self._knows(key[0][0])
        }

    def _knows(self, owner: str | type) -> bool:
        return isinstance(owner, str) or owner in self._classes or naming.is_named(owner)
