"""Keeps keys in the system's keyring, which may be absent, locked or unresponsive.

It is asked by a child, which can be ended if it hangs and takes its libraries' memory with it.
"""

import subprocess
import sys

from turnout.storage.sealing import Header, Key, SealError

SERVICE = "turnout"
_REFUSED = 3  # the child's status when its output is a reason


def fetch(header: Header, seconds: float) -> bytes:
    if not (found := _ask(header.key_id, b"", seconds)):
        raise SealError("this user's keyring does not hold it")
    return found


def store(key: Key, seconds: float) -> None:
    if _ask(key.header.key_id, text := key.export().strip(), seconds) != text:
        raise SealError("the keyring did not keep the key")


def probe(seconds: float) -> None:
    """Raises SealError if there is no keyring. It opens none, so that no dialogue appears."""
    _ask("", b"", seconds)


def _ask(name: str, new: bytes, seconds: float) -> bytes:
    command = [sys.executable, "-P", "-m", __name__, name]
    pipe = subprocess.PIPE
    child = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    try:
        output, _ = child.communicate(new, seconds)
    except subprocess.TimeoutExpired:
        raise SealError("the keyring does not answer") from None
    finally:
        # On Windows, closing the pipe waits for all who inherited it. So does `subprocess.run`.
        child.kill()
        child.wait()
        if sys.platform != "win32" and child.stdout:
            child.stdout.close()
    if child.returncode == _REFUSED:
        raise SealError(output.decode(errors="replace"))
    if child.returncode:
        raise SealError(f"the keyring failed with status {child.returncode}")
    return output


def _answer(name: str, new: str) -> tuple[int, str]:
    """Stores `new` if there is any, and reads back what the keyring holds."""
    try:
        import keyring

        backend = keyring.get_keyring()
        if backend.priority <= 0:  # the backends that fail, or forget what they are given
            return _REFUSED, "there is no system keyring here"
        if not name:
            return 0, ""
        if new:
            backend.set_password(SERVICE, name, new)
        return 0, backend.get_password(SERVICE, name) or ""
    except Exception as error:  # each backend has errors of its own, which may quote the key
        return _REFUSED, f"the keyring failed ({type(error).__name__})"


if __name__ == "__main__":
    status, text = _answer(sys.argv[1], sys.stdin.read())
    sys.stdout.write(text)
    sys.exit(status)
