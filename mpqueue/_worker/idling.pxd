cimport cython
from libc.stdint cimport int64_t
from .._channel cimport primitives
from .._channel.ring cimport WorkerEnd
from .._channel.spin cimport Spinner

cdef int64_t REPORT_HEAD, REPORT_TAIL, SPINNER, WATCHER, _FEW_UNREAD, _MANY_UNREAD

@cython.final
cdef class Idler:
    cdef dict __dict__
    cdef WorkerEnd _ring
    cdef Spinner _spinner
    cdef int64_t _cores, _me

    cpdef await_job(self)
    cdef bint _linger(self) except -1
    cdef bint _nap_if_pouring(self, int64_t unread) except -1
    cdef bint _is_spinner(self) except -1
    cdef _stop_spinning(self)
