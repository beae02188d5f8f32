cimport cython
from libc.stdint cimport int64_t
from .._state cimport calls
from .._state.scope cimport Scope
from .channel cimport Channel
from .job cimport Job, JobOptions

cdef object Future, _pack_job, _levels, held_here

cdef class Engine:
    cdef dict __dict__
    cdef object __weakref__
    cdef public Channel channel
    cdef public object settings, caller_state, lifecycle
    cdef public bint submitted
    cdef bint _screened
    cdef object _limit

    @cython.locals(job=Job, payload=bytes)
    cpdef submit(self, fn, tuple args, kwargs, JobOptions options, identity=*, Scope scope=*, offer=*)
