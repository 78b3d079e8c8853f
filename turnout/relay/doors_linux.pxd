from turnout.relay.connection_linux cimport Connection, Context
from turnout.relay.front_linux cimport Front


# An event of a door carries its index plus one, which is no pointer's value.
cdef bint watch_door(Front* front, int index, int epoll) noexcept nogil
cdef void unwatch_door(Front* front, int index, int epoll) noexcept nogil
cdef Connection* answer_door(Context* context, int index) noexcept nogil
