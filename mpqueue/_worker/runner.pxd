cimport cython
from libc.stdint cimport int64_t
from .._channel cimport primitives
from .._channel.primitives cimport Directory
from .._codec.forms cimport Packer, Unpacker

cdef int64_t ARGS, ATOM, BATCH, CHUNK, ENTRY, INLINE, ITEMS, STARTED, NOT_YET, _MOST_RESULT_BYTES, _TRAY_FULL
cdef object MARSHAL_VERSION, VALUE, _dumps, _loads, monotonic_ns, state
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
        at=int64_t, end=int64_t, count=int64_t, now=int64_t, began=int64_t, deadline=int64_t, failed=bint, star=bint,
        outcome=bytes, item_forms=bytes, packer=Packer, unpacker=Unpacker,
    )
    cpdef tuple _run_batch(self, claim, work, fn)
