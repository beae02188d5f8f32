cimport cython
from .surroundings cimport Surroundings

cdef object MISSING, perf_counter
cdef double PAUSE

@cython.final
cdef class Scope:
    cdef dict __dict__
    cdef public object key, name

@cython.final
cdef class Guard:
    cdef dict __dict__
    cdef public Scope scope
    cdef Surroundings _surroundings
    cdef object _pacer, _settings, _surroundings_then, _settings_then, _waits
    cdef list _variables, _definitions, _always_definitions
    cdef bint _has_data, _always_settings
    cdef double _asked_at

    @cython.locals(now=double, namespace=object)
    cpdef bint holds(self) except -1
