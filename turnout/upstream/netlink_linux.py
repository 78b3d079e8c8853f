"""The kernel gives up a listing of links or routes when they change while it is read."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

ATTEMPTS = 10

Takes = ParamSpec("Takes")
Gives = TypeVar("Gives")


def was_interrupted(error: BaseException | None) -> bool:
    from pyroute2.netlink.exceptions import NetlinkDumpInterrupted

    while error is not None and not isinstance(error, NetlinkDumpInterrupted):
        error = error.__context__
    return error is not None


def rereading(work: Callable[Takes, Gives]) -> Callable[Takes, Gives]:
    """For a function that is safe to repeat: it begins again when a listing was interrupted."""

    @functools.wraps(work)
    def repeat(*arguments: Takes.args, **options: Takes.kwargs) -> Gives:
        for _ in range(ATTEMPTS - 1):
            try:
                return work(*arguments, **options)
            except Exception as error:
                if not was_interrupted(error):
                    raise
        return work(*arguments, **options)

    return repeat
