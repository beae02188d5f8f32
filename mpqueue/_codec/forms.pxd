cimport cython

cdef int _SEQUENCE, _DICT, _ATTRIBUTES, _CALL
cdef Py_ssize_t _MOST_FIELDS, ENTRY
cdef object MARSHAL_VERSION, PICKLE, _dumps, _loads, _new

@cython.final
cdef class Form:
    cdef public int kind
    cdef public object cls, reduce
    cdef public tuple names

    @cython.locals(index=Py_ssize_t, names=tuple, atoms=list)
    cpdef bytes flatten(self, value)
    @cython.locals(index=Py_ssize_t, atoms=list)
    cpdef rebuild(self, bytes row)

cdef bytes _row_of(list atoms)
