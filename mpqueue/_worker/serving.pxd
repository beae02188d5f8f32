cimport cython
from libc.stdint cimport int64_t
from .._channel cimport primitives
from .._channel.ring cimport WorkerEnd
from .idling cimport Idler
from .runner cimport Runner

cdef int64_t DECLARED, DONE, FIRST_JOB, NOT_YET, STARTED, _ADAPT_EVERY

@cython.locals(idler=Idler, claim=tuple, adapt_at=int64_t)
cpdef serve(WorkerEnd ring, Runner runner, results, sender, worker_state, plan, writers, heap)
