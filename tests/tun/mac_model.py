"""A model of the macOS programs that the gateway runs. Its state is a file, to outlive a crash."""

import json

from turnout.core.errors import Failure
from turnout.tun.system_darwin import Mac

DEVICES = {"Wi-Fi": "eth0", "USB 10/100 LAN (2)": "en5", "Some VPN": ""}
FRESH = {
    "boot": "first",
    "flushes": 0,
    "broken": [],
    "dns": {"Wi-Fi": [], "USB 10/100 LAN (2)": ["192.0.2.53", "2001:db8::53"], "Some VPN": []},
    "routes": [
        ["-inet", "default", "192.0.2.1", "UGScg", "eth0"],
        ["-inet", "127", "127.0.0.1", "UCS", "lo0"],
        ["-inet", "192.0.2", "link#4", "UCS", "eth0"],
        ["-inet6", "default", "fe80::1%eth0", "UGcg", "eth0"],
        ["-inet6", "2001:db8:a::/64", "link#4", "UC", "eth0"],
    ],
}


class ModelMac(Mac):
    def __init__(self, folder):
        self.lock_path, self._file = folder / "gateway.lock", folder / "mac.json"
        if not self._file.exists():
            self._file.write_text(json.dumps(FRESH))

    def __getitem__(self, key):
        return json.loads(self._file.read_text())[key]

    def __setitem__(self, key, value):
        draft = self._file.with_suffix(".new")
        draft.write_text(json.dumps(json.loads(self._file.read_text()) | {key: value}))
        draft.replace(self._file)

    def run(self, *command):
        match command:
            case ["netstat", "-rn"]:
                return self._table("-inet", "Internet") + self._table("-inet6", "Internet6")
            case ["netstat", "-an", "-p", "tcp"]:
                return "tcp4  0  0  *.22  *.*  LISTEN\n"
            case ["sysctl", "-n", "kern.bootsessionuuid"]:
                return self["boot"] + "\n"
            case ["route", "-q", "-n", verb, family, destination, *way]:
                self._route(verb, family, destination, way)
            case ["networksetup", "-listnetworkserviceorder"]:
                return "An asterisk (*) denotes that a network service is disabled.\n" + "".join(
                    f"({place}) {name}\n(Hardware Port: Port, Device: {DEVICES.get(name, '')})\n\n"
                    for place, name in zip("12*", self["dns"], strict=True)
                )
            case ["networksetup", "-getdnsservers", name]:
                return "\n".join(self["dns"][name] or [f"There aren't any DNS Servers on {name}."])
            case ["networksetup", "-setdnsservers", name, *servers]:
                if name in self["broken"]:
                    return "** Error: The parameters were not valid.\n"
                self["dns"] = self["dns"] | {name: [] if servers == ["Empty"] else servers}
            case ["ipconfig", "getpacket", "eth0"]:
                return "router (ip_mult): {192.0.2.1}\ndomain_name_server (ip_mult): {192.0.2.1}\n"
            case ["killall", "-HUP", "mDNSResponder"]:
                self["flushes"] += 1
            case ["dscacheutil", "-flushcache"] | ["ifconfig", *_]:
                pass
            case _:
                raise Failure(f"the model has no {command}")
        return ""

    def _table(self, family, title):
        rows = ["  ".join(row[1:]) for row in self["routes"] if row[0] == family]
        return "\n".join(["", f"{title}:", "Destination Gateway Flags Netif Expire", *rows, ""])

    def _route(self, verb, family, destination, way):
        """Like the real one, it succeeds whatever the kernel says."""
        scoped, direct = "-ifscope" in way, way[0] == "-interface"
        flags = "US" + "G" * (not direct) + "I" * scoped
        others = [
            row
            for row in self["routes"]
            if (*row[:2], "I" in row[3]) != (family, destination, scoped)
            or (scoped and row[4] != way[-1])
        ]
        if verb == "delete":
            self["routes"] = others
        elif others == self["routes"]:
            self["routes"] = [*others, [family, destination, way[direct], flags, way[-1]]]
