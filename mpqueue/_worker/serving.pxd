cimport cython
from libc.stdint cimport int64_t
from .._channel cimport primitives
from .._channel.ring cimport WorkerEnd
from .idling cimport Idler
from .runner cimport Runner

cdef int64_t DONE, FIRST_JOB, NOT_YET, STARTED

@cython.locals(idler=Idler, claim=tuple)
cpdef serve(WorkerEnd ring, Runner runner, results, sender, codec, plan, writers)
