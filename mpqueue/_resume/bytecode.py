"""What a piece of code does, without where it stands: its file, line numbers, layout and docstring."""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import re
from types import CodeType
from typing import Any

# The compiler leaves a NOP wherever a line has no other code.
_FILLERS = {"EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_LABELS = {"__doc__", "__firstlineno__"}  # The body of a class assigns these.
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


def meaning_of(code: CodeType) -> tuple[Any, ...]:
    """Its signature, its instructions and its exception handlers. Only its constants are strings, or code."""
    bytecode = dis.Bytecode(code)
    steps: list[tuple[dis.Instruction, str, Any]] = []
    for step in bytecode:
        if step.opname == "STORE_NAME" and step.argval in _LABELS and steps[-1][1] in _CONSTANTS:
            steps.pop()
        elif "_FAST" in step.opname and type(step.argval) is tuple:  # Two on one line are merged into one.
            names = re.findall(r"(?:LOAD|STORE)_FAST(?:_BORROW)?", step.opname)
            steps += [(step, name, local.encode()) for name, local in zip(names, step.argval, strict=True)]
        elif step.opcode in dis.hasconst:
            steps.append((step, step.opname, code.co_consts[step.arg or 0]))
        elif step.opname not in _FILLERS:
            steps.append((step, step.opname, step.argrepr.encode() or step.arg))
    place = functools.partial(bisect.bisect_left, [step.offset for step, _, _ in steps])
    operations = " ".join(name for _, name, _ in steps).encode()
    operands = [place(step.argval) if step.opcode in _JUMPS else operand for step, _, operand in steps]
    handlers = [
        (place(each.start), place(each.end), place(each.target))
        for each in getattr(bytecode, "exception_entries", ())
    ]
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return counts, code.co_flags & _FLAGS, " ".join(code.co_varnames).encode(), operations, operands, handlers
