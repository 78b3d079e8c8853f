"""The TUN device. It and its routes vanish when the descriptor closes."""

import errno
import fcntl
import os
import struct

from turnout.core.errors import Failure

NAME = "turnout0"
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUNGETIFF = 0x800454D2
_IFF_TUN, _IFF_NO_PI, _IFF_VNET_HDR, _IFF_TUN_EXCL = 0x1, 0x1000, 0x4000, 0x8000
_CHECKSUMS_AND_TCP_SEGMENTATION = 0x1 | 0x2 | 0x4


def is_attached(descriptor: int) -> bool:
    """False once the link has been deleted."""
    try:
        fcntl.ioctl(descriptor, _TUNGETIFF, bytes(40))
    except OSError:
        return False
    return True


def open_device() -> int:
    try:
        descriptor = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        raise Failure(
            f"cannot open /dev/net/tun ({error.strerror}). Load the module with `modprobe tun`; "
            "in a container, pass the device in"
        ) from None
    flags = _IFF_TUN | _IFF_NO_PI | _IFF_VNET_HDR | _IFF_TUN_EXCL
    try:
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", NAME.encode(), flags))
        fcntl.ioctl(descriptor, _TUNSETOFFLOAD, _CHECKSUMS_AND_TCP_SEGMENTATION)
    except OSError as error:
        os.close(descriptor)
        if error.errno == errno.EBUSY:
            raise Failure(f"another Turnout already runs here: the link {NAME} exists") from None
        raise Failure(f"cannot create the TUN device {NAME}: {error.strerror}") from None
    return descriptor
