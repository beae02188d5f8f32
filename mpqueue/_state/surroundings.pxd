cimport cython
from .._channel.primitives cimport Directory

cdef object sys

@cython.final
cdef class Surroundings:
    cdef Directory _cwd
    cdef Py_ssize_t _module_count
    cdef object _inherited, _path, _fixed_cwd
    cdef tuple _known

    cpdef tuple now(self)
