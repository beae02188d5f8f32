cimport cython
from libc.stdint cimport int64_t
from . cimport primitives
from .primitives cimport shared_word

cdef int64_t CLOSED, DRY, GENERATION, LISTENING, MAIL, REPORT_HEAD, REPORT_SLOTS, REPORT_TAIL, RESULT, SLEEPERS, SLOT, SPINNER
cdef int64_t URGENT, VALUE, WATCHER, ITEMS, NOT_YET, STARTED, TICKET, _JOB_SIZE, _REPORT_SIZE
cdef object monotonic_ns, _unpack_job, _pack_report, _unpack_report

cdef class _Rings:
    cdef public object layout, fds, memory, words, lock
    cdef int64_t _slots, _reports
    cdef list _queues, _mailboxes

@cython.final
cdef class CallerEnd(_Rings):
    cdef public list rows
    cdef list _full_at
    cdef public int64_t read
    cdef public object kept

    cpdef bint has_reports(self) except -1
    @cython.locals(head=int64_t, tail=int64_t, start=int64_t, at=int64_t, sleepers=int64_t, spinner=int64_t)
    cpdef int64_t add(self, Py_ssize_t queue, bytes record) except? -1
    cpdef int64_t sync(self, int64_t reasons=*, bint only=*) except? -1
    cpdef list glances(self, int64_t tail)
    cpdef tuple report(self, int64_t position)

@cython.final
cdef class WorkerEnd(_Rings):
    cdef public object row
    cdef public int64_t reported
    cdef object _row, _credits, _work_nowait
    cdef tuple _only_queue
    cdef int64_t _generation, _index, _low, _workers

    @cython.locals(
        head=int64_t, tail=int64_t, start=int64_t, at=int64_t, position=int64_t, waiting=int64_t, reasons=int64_t,
        size=int64_t, bell=int64_t, record=bytes,
    )
    cpdef exchange(self, ticket, kind, bytes payload, bint claim=*, started=*)
    @cython.locals(head=int64_t, tail=int64_t)
    cpdef bint has_job(self) except -1
    cpdef bint is_retired(self) except -1
    cpdef int64_t awake(self) except? -1
