"""Keys in the system's keyring, which may be absent, locked or deaf."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from turnout.config.sealing import Header, Key, SealError

if TYPE_CHECKING:
    from keyring.backend import KeyringBackend

SERVICE = "turnout"

T = TypeVar("T")


def fetch(header: Header, seconds: float) -> bytes:
    found = _ask(lambda backend: backend.get_password(SERVICE, header.key_id), seconds)
    if found is None:
        raise SealError("this user's keyring does not hold it")
    return found.encode()


def store(key: Key, seconds: float) -> None:
    text = key.export().decode().strip()
    _ask(lambda backend: backend.set_password(SERVICE, key.header.key_id, text), seconds)
    if fetch(key.header, seconds) != text.encode():
        raise SealError("the keyring did not keep the key")


def _ask(question: "Callable[[KeyringBackend], T]", seconds: float) -> T:
    answer: Future[T] = Future()

    def work() -> None:
        try:
            import keyring

            backend = keyring.get_keyring()
            if backend.priority <= 0:  # the backends that fail, or forget what they are given
                raise SealError("there is no system keyring here")
            answer.set_result(question(backend))
        except SealError as error:
            answer.set_exception(error)
        except Exception as error:  # each backend has errors of its own, which may quote the key
            answer.set_exception(SealError(f"the keyring failed ({type(error).__name__})"))

    threading.Thread(target=work, daemon=True).start()
    try:
        return answer.result(seconds)
    except TimeoutError:
        raise SealError("the keyring does not answer") from None
