from turnout.relay.connection_linux cimport Connection, Context
from turnout.relay.endpoints_linux cimport Endpoint
from turnout.relay.front_linux cimport Front


cdef Connection* begin_visit(
    Context* context, int fd, int entrance, const Endpoint* peer
) noexcept nogil
cdef void advance_visit(Connection* connection, Context* context) noexcept nogil
cdef void tell_news(Front* front) noexcept nogil
