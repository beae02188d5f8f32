"""The compiled form of `primitives.py`, which says what each does."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.string cimport strcmp
from posix.unistd cimport getcwd

from .. import _compiled

cdef extern from "<pthread.h>":
    ctypedef struct pthread_mutex_t
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef object _interpreted = _compiled.interpreted


cdef shared_word* words(view) except NULL:
    cdef Py_buffer buffer
    PyObject_GetBuffer(view, &buffer, PyBUF_SIMPLE)  # It raises if the view has been released.
    cdef shared_word* first = <shared_word*>buffer.buf
    PyBuffer_Release(&buffer)
    return first


cdef let_others_run():
    _interpreted()


cdef class Mutex:
    cdef pthread_mutex_t* _mutex

    def __init__(self, size_t address):
        self._mutex = <pthread_mutex_t*>address

    def take(self):
        return pthread_mutex_trylock(self._mutex)

    def give(self):
        return pthread_mutex_unlock(self._mutex)


cdef class Directory:
    cpdef now(self):
        cdef char path[8192]
        if getcwd(path, sizeof(path)) == NULL:
            return None
        if self._last is None or strcmp(path, self._last):
            self._last = path
        return self._last
