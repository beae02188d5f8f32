cimport cython
from libc.stdint cimport int64_t

# Each access is one load or store, in the order of the source: the ring's safety under a kill rests on that.
cdef extern from *:
    "typedef volatile int64_t shared_word;"
    ctypedef int64_t shared_word

cdef shared_word* words(view) except NULL
cdef let_others_run()

@cython.final
cdef class Directory:
    cdef bytes _last
    cpdef now(self)
