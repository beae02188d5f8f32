cimport cython
from .scope cimport Guard, Scope

cdef object ARGS, CALL, MARSHAL_VERSION, FunctionType, _dumps
cdef frozenset ATOMS, NUMBERS, NO_NAMES, _STATELESS
cdef Py_ssize_t INLINE

@cython.locals(guard=Guard, payload=bytes, is_simple=bint, in_scope=bint, key=object)
cpdef tuple encode(state, fn, tuple args, kwargs, identity, frozen)

@cython.locals(payload=bytes)
cdef bytes _flatten(tuple values)

@cython.locals(guard=Guard, payload=bytes)
cdef tuple _encode_closure(state, fn, tuple args)
