"""Windows' Internet settings, in the user's part of the registry."""

import contextlib
import ctypes
import struct
import sys

from turnout.control.messages import ProxyTarget
from turnout.core.addresses import show_endpoint
from turnout.system_proxy.store import Values

assert sys.platform == "win32"

import winreg  # noqa: E402

_SETTINGS = r"Software\Microsoft\Windows\CurrentVersion\Internet Settings"
_CONNECTIONS = _SETTINGS + r"\Connections"
_TEXTS = ("ProxyServer", "ProxyOverride", "AutoConfigURL")

# This binary value repeats the others, and alone holds "Automatically detect settings".
_RECORD = "DefaultConnectionSettings"
_HEAD = struct.Struct("<III")  # version, count of changes, flags; then the texts with their lengths
_VERSION = 0x46
_DIRECT, _PROXY, _SCRIPT, _DETECT = 1, 2, 4, 8

_OPTION_SETTINGS_CHANGED, _OPTION_REFRESH = 39, 37


class InternetSettings:
    switches = ("ProxyEnable",)
    addresses = ("ProxyServer",)

    def read(self) -> Values:
        found = {name: _get(_SETTINGS, name) for name in (*_TEXTS, "ProxyEnable")}
        values: Values = {name: None if each is None else str(each) for name, each in found.items()}
        head = _head()
        return values | {"detect": None if head is None else "on" if head[2] & _DETECT else "off"}

    def pointing_at(self, target: ProxyTarget) -> Values:
        return {
            # For every protocol. `socks=` would mean SOCKS4, whose clients look names up directly.
            "ProxyServer": show_endpoint(target.address, target.http_port),
            "ProxyOverride": "localhost;127.0.0.1;[::1]",
            "ProxyEnable": "1",
            "AutoConfigURL": None,  # a script and detection both come before the proxy
            "detect": "off",
        }

    def write(self, values: Values) -> None:
        whole = self.read() | values
        for name, value in values.items():
            if name == "ProxyEnable":
                _put(_SETTINGS, name, winreg.REG_DWORD, None if value is None else int(value))
            elif name in _TEXTS:
                _put(_SETTINGS, name, winreg.REG_SZ, value)
        _put(_CONNECTIONS, _RECORD, winreg.REG_BINARY, _record(whole) if whole["detect"] else None)
        for option in (_OPTION_SETTINGS_CHANGED, _OPTION_REFRESH):
            ctypes.WinDLL("wininet").InternetSetOptionW(None, option, None, 0)


def _head() -> tuple[int, ...] | None:
    record = _get(_CONNECTIONS, _RECORD)
    is_whole = isinstance(record, bytes) and len(record) >= _HEAD.size
    return _HEAD.unpack_from(record) if is_whole else None  # type: ignore[arg-type]


def _record(values: Values) -> bytes:
    flags = _DIRECT
    flags |= _PROXY if values["ProxyEnable"] not in (None, "0") else 0
    flags |= _SCRIPT if values["AutoConfigURL"] else 0
    flags |= _DETECT if values["detect"] == "on" else 0
    changes = head[1] if (head := _head()) else 0
    texts = [(values[name] or "").encode() for name in _TEXTS]
    body = b"".join(struct.pack("<I", len(text)) + text for text in texts)
    return _HEAD.pack(_VERSION, (changes + 1) % 2**32, flags) + body + bytes(32)


def _get(path: str, name: str) -> object:
    try:
        with winreg.OpenKey(winreg.HKEY_CURRENT_USER, path) as key:
            return winreg.QueryValueEx(key, name)[0]
    except FileNotFoundError:
        return None


def _put(path: str, name: str, kind: int, value: str | int | bytes | None) -> None:
    with winreg.CreateKey(winreg.HKEY_CURRENT_USER, path) as key:
        if value is None:
            with contextlib.suppress(FileNotFoundError):
                winreg.DeleteValue(key, name)
        else:
            winreg.SetValueEx(key, name, 0, kind, value)  # type: ignore[call-overload]
