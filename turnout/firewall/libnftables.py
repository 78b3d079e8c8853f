"""libnftables, in process: a set element costs a twentieth of what running `nft` does."""

import contextlib
import ctypes
import errno
import os
import socket
import struct

from turnout.core.errors import Failure
from turnout.firewall.netlink import NETFILTER, netfilter_socket
from turnout.firewall.nft_text import OWNED
from turnout.firewall.policy import FirewallError

_OUTPUT_JSON = 1 << 4
_REPLY_BYTES = 4096
_SPARE_DESCRIPTORS = 32  # it needs one, but the event loop goes on opening others meanwhile


class NftError(FirewallError):
    pass


class Nft:
    """One netlink socket. Tables with the owner flag last exactly as long as it does."""

    def __init__(self) -> None:
        try:
            library = ctypes.CDLL("libnftables.so.1")
        except OSError:
            raise Failure(
                "libnftables is missing. Install nftables (on Debian: `apt install nftables`)"
            ) from None
        _check_kernel()
        library.nft_ctx_new.restype = ctypes.c_void_p
        library.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
        library.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
        self._library = library
        self._context = ctypes.c_void_p(library.nft_ctx_new(0))
        self.port_id = os.getpid()
        self._descriptor = -1
        for descriptor in _inheritable_netfilter_sockets():
            self._descriptor = descriptor
            self.port_id = _bind(descriptor)
            os.set_inheritable(descriptor, False)  # a child would keep the live table alive
        library.nft_ctx_buffer_output(self._context)
        library.nft_ctx_buffer_error(self._context)

    def run(self, script: str, json: bool = False) -> str:
        """Applies the script as one transaction, and returns what it printed."""
        _check_descriptors()
        self._library.nft_ctx_output_set_flags(self._context, _OUTPUT_JSON if json else 0)
        failed = self._library.nft_run_cmd_from_buffer(self._context, script.encode())
        output: bytes = self._library.nft_ctx_get_output_buffer(self._context) or b""
        errors: bytes = self._library.nft_ctx_get_error_buffer(self._context) or b""
        # Only a failure makes the library drop its copy of every set, which can take megabytes.
        self._library.nft_run_cmd_from_buffer(self._context, b"?")
        self._library.nft_ctx_get_error_buffer(self._context)
        if failed:
            lines = errors.decode(errors="replace").splitlines()[:2]
            raise NftError("nftables: " + " in: ".join(line.strip()[:200] for line in lines))
        return output.decode(errors="replace")

    def require_owned_tables(self) -> None:
        """Changes nothing. The library has no call that tells its version."""
        try:
            self.check_table(OWNED)
        except NftError as error:
            if "unknown table option" in str(error):
                raise Failure(
                    "this nftables is too old: the gateway and the kill switch need 0.9.9 or later"
                ) from None

    def check_table(self, body: str) -> None:
        """Raises NftError if such a table would be refused. Changes nothing."""
        self._library.nft_ctx_set_dry_run(self._context, True)
        try:
            self.run(f"table inet turnout_probe {{ {body} }}")
        finally:
            self._library.nft_ctx_set_dry_run(self._context, False)

    def send(self, batch: bytes) -> None:
        """Applies netlink messages that ask for no reply, so that any reply is a refusal."""
        refusal = 0
        try:
            with socket.socket(fileno=os.dup(self._descriptor)) as channel:
                channel.send(batch)
                # The kernel has answered by now, and nothing may be left for the library to read.
                while True:
                    try:
                        reply = channel.recv(_REPLY_BYTES, socket.MSG_DONTWAIT)
                        refusal = refusal or -struct.unpack_from("=i", reply, 16)[0]
                    except BlockingIOError:
                        break
                    except OSError as error:
                        if (refusal := error.errno or 0) != errno.ENOBUFS:
                            raise
        except OSError as error:
            raise NftError(f"nftables: {error.strerror}") from None
        if refusal:
            raise NftError(f"nftables: {os.strerror(refusal)}")

    def close(self) -> None:
        self._descriptor = -1
        if self._context:
            self._library.nft_ctx_free(self._context)
            self._context = ctypes.c_void_p()


def _check_kernel() -> None:
    """libnftables ends the whole process when it cannot open its socket."""
    try:
        netfilter_socket().close()
    except OSError as error:
        raise Failure(f"this kernel has no nftables: {error.strerror}") from None


def _check_descriptors() -> None:
    """libnftables also ends the process when it gets no socket with which to look up a link."""
    try:
        with contextlib.ExitStack() as spares:
            for _ in range(_SPARE_DESCRIPTORS):
                spares.callback(os.close, os.eventfd(0))
    except OSError as error:
        raise FirewallError(f"nftables: {error.strerror}") from None


def _inheritable_netfilter_sockets() -> list[int]:
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if not os.get_inheritable(descriptor):
                continue
            each = socket.socket(fileno=descriptor)
            try:
                if (each.family, each.proto) == (socket.AF_NETLINK, NETFILTER):
                    found.append(descriptor)
            finally:
                each.detach()
    return found


def _bind(descriptor: int) -> int:
    """Gives the socket its netlink address now, and returns it."""
    with socket.socket(fileno=os.dup(descriptor)) as copy:
        if not copy.getsockname()[0]:
            copy.bind((0, 0))
        port_id: int = copy.getsockname()[0]
        return port_id
