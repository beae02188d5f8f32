from libc.stdint cimport int64_t
from .job cimport Job

cdef int64_t CANCELLED, FAILED, PACKED, SUCCEEDED

cdef class Handle:
    cdef public object _engine
    cdef public Job _job
