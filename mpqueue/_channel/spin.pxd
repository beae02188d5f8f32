cimport cython
from libc.stdint cimport int64_t

cdef int64_t _SPIN, _SLOW_YIELD, _SHORTEST_REST, _LONGEST_REST

@cython.final
cdef class Spinner:
    cdef int64_t _now, _resume_at, _rest

    @cython.locals(now=int64_t)
    cpdef int64_t begin(self, int64_t spins=*) except? -1
    @cython.locals(now=int64_t)
    cpdef bint pause(self, int64_t until) except -1
