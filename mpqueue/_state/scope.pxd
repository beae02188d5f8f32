cimport cython
from .surroundings cimport Surroundings

cdef object MISSING, namespace_at

@cython.final
cdef class Scope:
    cdef dict __dict__
    cdef public object key, name
    cdef public list paced

@cython.final
cdef class Guard:
    cdef dict __dict__
    cdef public Scope scope
    cdef public bint is_inert
    cdef Surroundings _surroundings
    cdef object _settings, _surroundings_then, _settings_then
    cdef list _holders, _sizes

    @cython.locals(entries=list)
    cpdef bint holds(self, bint only_atoms) except -1
