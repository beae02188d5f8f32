cimport cython

cdef int _ATOM, _FLAT, _PIECE, _SEQUENCE, _DICT, _ATTRIBUTES, _CALL
cdef Py_ssize_t _MOST_FIELDS, ENTRY
cdef object MARSHAL_VERSION, _dumps, _loads, _new, monotonic
cdef frozenset NUMBERS

@cython.final
cdef class Shape:
    cdef public int kind
    cdef public object cls, reduce
    cdef public tuple names

    @cython.locals(index=Py_ssize_t, names=tuple, atoms=list)
    cpdef bytes flatten(self, value)
    @cython.locals(index=Py_ssize_t, atoms=list)
    cpdef rebuild(self, bytes flat)

@cython.final
cdef class Packer:
    cdef public object preamble, names, series
    cdef public list pins
    cdef public Py_ssize_t nbytes, limit
    cdef object _codec, _cargo
    cdef Shape _shape
    cdef Py_ssize_t _expected, _until_sample

    cpdef tuple add(self, value)
    cdef _add_piece(self, series, value)

@cython.final
cdef class Unpacker:
    cdef object _codec, _entries, _preamble, _cargo, _next_piece, _missing
    cdef bytes _forms
    cdef Shape _shape

    @cython.locals(form=int)
    cpdef load(self, Py_ssize_t index)

cdef bytes _marshalled(list atoms)
