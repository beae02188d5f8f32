cimport cython
from libc.stdint cimport int64_t
from .._channel cimport primitives
from .._channel.primitives cimport Directory
from .._codec.forms cimport Form

cdef int64_t ARGS, BATCH, CHUNK, ENTRY, INLINE, ITEMS, STARTED, NOT_YET, _TRAY_FULL
cdef object MARSHAL_VERSION, PICKLE, VALUE, _dumps, _loads, monotonic_ns, state
cdef frozenset NUMBERS

@cython.final
cdef class Runner:
    cdef dict __dict__
    cdef public int64_t done, allowance
    cdef public list results
    cdef object _claim, _cwd, _function, _key, _middleware, _scope
    cdef Directory _directory

    @cython.locals(mode=int64_t)
    cpdef tuple run(self, tuple claim)
    @cython.locals(
        at=int64_t, end=int64_t, count=int64_t, now=int64_t, began=int64_t, deadline=int64_t, plain=bint, star=bint,
        outcome=bytes, items_form=Form, results_form=Form,
    )
    cpdef bytes _run_batch(self, claim, items, fn)

cdef _row_of(Form form, value)
