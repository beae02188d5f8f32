cimport cython
from libc.stdint cimport int64_t
from .job cimport Job

cdef int64_t CANCELLED, FAILED, PACKED, SUCCEEDED

cdef class Channel:
    cdef public object mutex, tickets
    cdef public dict jobs
    cdef public double tick
    cdef public object _settings, _codec, _lifecycle, _events, _callbacks
    cdef public list _backlogs
    cdef list _open, _ended
    cdef int64_t _cancelled_in_backlogs
    cdef dict _ids
    cdef set _attended

    cpdef bint add(self, Job job, limit, then) except -1
    cdef _send(self, Job job)
    cpdef settle(self, Job job, int64_t status, outcome)
    cdef _tell(self, Job job)
    cpdef poll(self)
    cpdef spin_for(self, Job job, int64_t spins)
