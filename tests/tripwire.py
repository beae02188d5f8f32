"""Makes something happen at an exact bytecode of mpqueue's own code. The package needs no hook for it."""

import inspect
import os
import signal
import sys

import mpqueue

PACKAGE = os.path.dirname(mpqueue.__file__)
_SAMPLED = f"{PACKAGE}/_state"


class Tripwire:
    """Calls `action` before the bytecode number `steps` that this thread runs inside the package.

    With `start`, it counts from the first call of the function of that name.
    """

    def __init__(self, steps, action, folders=(PACKAGE,), start=None):
        self.start = start
        self.steps, self.action, self.folders, self.tripped = steps, action, folders, None

    def __enter__(self):
        sys._getframe().f_trace_opcodes = True  # Python 3.12 wants to know before `settrace`
        sys.settrace(self._on_call)
        frame = sys._getframe()
        while frame := frame.f_back:
            self._on_call(frame, "call", None)
        return self

    def __exit__(self, *exc_info):
        sys.settrace(None)

    def _on_call(self, frame, event, arg):
        # Python 3.12 crashes when another thread finalises a generator whose bytecodes are traced.
        if (
            frame.f_code.co_filename.startswith(self.folders)
            and not frame.f_code.co_flags & inspect.CO_GENERATOR
        ):
            frame.f_trace = self._on_step
            frame.f_trace_opcodes = True
            return self._on_step
        return None

    def _on_step(self, frame, event, arg):
        if frame.f_code.co_name == self.start:
            self.start = None
        if event == "opcode" and not (self.tripped or self.start):
            # Reading the caller's state takes thousands of bytecodes, and changes little, so it is sampled.
            self.steps -= 1 / 64 if frame.f_code.co_filename.startswith(_SAMPLED) else 1
            if self.steps < 0 and self.may_trip(frame):
                self.tripped = frame.f_code.co_name
                self.action(self.tripped)
        return self._on_step

    def may_trip(self, frame):
        return True


def die_after(steps, path, start=None):
    """A job. Its worker is killed that many bytecodes later, and leaves word of where."""

    def die(function):
        with open(path, "a") as file:
            file.write(f"{function}\n")
        os.kill(os.getpid(), signal.SIGKILL)

    # The codec touches nothing that is shared, so one point inside it is like any other.
    Tripwire(steps, die, (f"{PACKAGE}/_channel", f"{PACKAGE}/_worker"), start).__enter__()


def disarm():
    sys.settrace(None)
