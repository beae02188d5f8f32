cimport cython
from .scope cimport Guard, Scope

cdef object ARGS, CALL, MARSHAL_VERSION, FunctionType, _dumps
cdef frozenset ATOMS, NUMBERS, STATELESS
cdef Py_ssize_t INLINE

@cython.locals(guard=Guard, values=tuple, payload=bytes)
cpdef tuple encode(state, fn, tuple args, kwargs, identity, frozen)
