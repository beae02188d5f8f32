cimport cython
from libc.stdint cimport int64_t

@cython.final
cdef class JobOptions:
    cdef public Py_ssize_t lane
    cdef public double tick
    cdef public bint block, identifies, limited
    cdef public object id, log_level, per_item
    cdef dict __dict__

cdef class Job:
    cdef public int64_t number, position, status, weight
    cdef public bint attended
    cdef public JobOptions options
    cdef public bytes record
    cdef public object attempt, callbacks, future, id, name, packet, pins, refusal, scope, sinks, ticket, value
