cimport cython
from libc.stdint cimport int64_t
from .._channel.ring cimport CallerEnd
from .._channel.spin cimport Spinner
from .channel cimport Channel
from .job cimport Job

cdef int64_t GLANCE_BYTES, PACKED, PICKLE, STORED, SUCCEEDED, VALUE
cdef object _loads, held_here

cdef class RingChannel(Channel):
    cdef public bint is_closed
    cdef CallerEnd _ring
    cdef Spinner _spinner
    cdef object _bell
    cdef bint _screened
    cdef int64_t _collected, _collected_to

    @cython.locals(position=int64_t)
    cdef _send(self, Job job)
    @cython.locals(job=Job)
    cpdef poll(self)
    cpdef spin_for(self, Job job, int64_t spins)
    @cython.locals(job=Job, position=int64_t, size=int64_t, kind=int64_t, start=bytes, plain=bint)
    cdef _settle_plain(self, list others)
