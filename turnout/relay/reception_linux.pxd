from turnout.relay.connection_linux cimport Connection
from turnout.relay.front_linux cimport Front


cdef class NativeReception:
    cdef Front* front
    cdef object loop, timer, classifier, start_workers, collect
    cdef list epolls
    cdef dict on_stalled  # by door
    cdef public object on_arrivals, on_handover

    cdef int welcome(self, int epoll) except -1
    cdef object arrival_of(self, Connection* connection, object link)
    cdef object handover_of(self, Connection* connection)
