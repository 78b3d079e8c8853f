"""A model of macOS's pfctl and pf: a strict parser, and rules, tables, states, anchors and tokens.

Run as a program, it is pfctl, with the kernel in the file that its first argument names. It follows
xnu's order: states, then translation, then the last matching or first `quick` rule, and all of it
again on the new link after `route-to`. It leaves out TCP windows, timeouts and port translation.
After pf, `ip_input_check_interface` drops a packet for a utun's address that came by another link.
"""

import json
import os
import re
import sys
from ipaddress import ip_address, ip_network

STOCK = {
    "rules": ['scrub-anchor "com.apple/*" all fragment reassemble', 'anchor "com.apple/*" all'],
    "nat": ['nat-anchor "com.apple/*" all', 'rdr-anchor "com.apple/*" all'],
    "tables": {},
}
PROTOCOLS = {"1": "icmp", "2": "igmp", "58": "icmp6", "tcp": "tcp", "udp": "udp"}
ITEM = r"(?:\{ [^{}]+ \}|(?:[!<] )?[^ {}]+)"
MATCH = (
    rf"(?: (?P<family>inet6?))?(?: proto (?P<proto>{ITEM}))?"
    rf"(?: all| from (?P<source>{ITEM})(?: port (?P<sport>{ITEM}))?"
    rf" to (?P<destination>{ITEM})(?: port (?P<dport>{ITEM}))?)"
)
ON = r"(?: on (?P<link>[a-z]+\d+))?"
FILTER = (
    rf"(?P<action>pass|block return|block drop)(?: (?P<way>in|out))?(?P<quick> quick)?{ON}"
    rf"(?: route-to (?:(?P<bare_hop>\w+)|\((?P<hop>\w+) [0-9a-f:.]+\)))?{MATCH}"
    rf"(?: group (?P<group>\d+))?(?: flags (?P<flags>[SA]+/[SA]+))?"
    rf"(?: icmp6?-type (?P<kind>{ITEM}))?"
    r"(?: (?P<state>no state|keep state(?P<bound> \(if-bound\))?))?(?P<options> allow-opts)?"
    r'(?: tagged (?P<tagged>\w+))?(?: label "\w+")?'
)
NAT = rf"(?P<no>no )?nat{ON}{MATCH}(?: tag (?P<tag>\w+))?(?: -> (?P<to>[0-9a-f:.]+))?"
TABLE = r"table <(\w+)> persist(?: \{ ([0-9a-f:./ ]*) \})?"


class Refused(Exception):
    pass


def items(text):
    return text[2:-2].split() if text.startswith("{") else [text]


def parse(line):
    found = re.fullmatch(FILTER, line) or re.fullmatch(NAT, line)
    if found is None:
        raise Refused(f"syntax error: {line}")
    rule = found.groupdict()
    protocols = {PROTOCOLS[each] for each in items(rule["proto"])} if rule["proto"] else set()
    if (rule["sport"] or rule["dport"] or rule.get("group")) and not (
        protocols and protocols <= {"tcp", "udp"}
    ):
        raise Refused(f"ports and groups only apply to tcp/udp: {line}")
    if rule.get("kind") and not rule["family"]:
        raise Refused(f"must indicate address family with icmp-type: {line}")
    return rule | {"protocols": protocols}


class Kernel:
    def __init__(self, path):
        self.path = path
        fresh = {"anchors": {"": STOCK}, "states": [], "tokens": [], "issued": 0}
        fresh["max_states"] = 10_000
        if os.path.exists(path):
            with open(path) as file:
                fresh = json.load(file)
        self.data = json.loads(json.dumps(fresh))
        self.anchors, self.states = self.data["anchors"], self.data["states"]
        self.tokens = self.data["tokens"]

    def __enter__(self):
        self._before = json.dumps(self.data)
        return self

    def __exit__(self, error, *_):
        if error is None and (text := json.dumps(self.data)) != self._before:
            with open(f"{self.path}.new", "w") as file:
                file.write(text)
            os.replace(f"{self.path}.new", self.path)

    def pfctl(self, arguments, read):
        name = ""
        if arguments[0] == "-a":
            _, name, *arguments = arguments
        match arguments:
            case ["-E"]:
                self.data["issued"] += 1
                self.tokens.append(str(10**18 + self.data["issued"]))
                print(f"pf enabled\nToken : {self.tokens[-1]}", file=sys.stderr)
            case ["-X", token] if token in self.tokens:
                self.tokens.remove(token)
            case ["-s", "References"]:
                return ["TOKENS:", *(f"7 pfctl {token} 0 days 00:00:01" for token in self.tokens)]
            case ["-s", "states"]:
                return map(_shown, self.states)
            case ["-k", source, "-k", destination]:
                pair = ip_address(source), ip_address(destination)
                self.states[:] = [
                    each
                    for each in self.states
                    if (ip_address(each["source"]), ip_address(each["destination"])) != pair
                ]
            case ["-f", "-"]:
                self.load(name, read())
            case _ if name in self.anchors:
                return self._in_anchor(self.anchors[name], arguments, read)
            case _:
                raise Refused("Anchor or Ruleset does not exist")
        return []

    def _in_anchor(self, anchor, arguments, read):
        tables = anchor["tables"]
        match arguments:
            case ["-s", "rules" | "nat" | "Tables" as kind]:
                return anchor[kind.lower()]
            case ["-F", "Tables"]:
                tables.clear()
            case ["-t", table, "-T", "show"] if table in tables:
                return [f"   {entry}" for entry in tables[table]]
            case ["-t", table, "-T", "add" | "delete" as verb, "-f", "-"] if table in tables:
                held, given = set(tables[table]), {str(ip_address(e)) for e in read().split()}
                tables[table] = sorted(held | given if verb == "add" else held - given)
            case _:
                raise Refused(f"cannot do {arguments}")
        return []

    def load(self, name, text):
        tables = dict(self.anchors.get(name, STOCK)["tables"])
        anchor = {"rules": [], "nat": [], "tables": tables}
        for line in text.splitlines():
            if table := re.fullmatch(TABLE, line):
                given = table[2].split() if table[2] is not None else tables.get(table[1], [])
                if any(ip_network(entry).prefixlen == 0 for entry in given):
                    raise Refused("Invalid argument")
                tables[table[1]] = given
            elif "action" in parse(line):
                anchor["rules"].append(line)
            elif anchor["rules"]:
                raise Refused("Rules must be in order: translation, filtering")
            else:
                anchor["nat"].append(line)
        self.anchors[name] = anchor

    def send(self, link, source, destination, proto="udp", sport=50000, dport=4000, **more):
        """The link and the source that a packet ends up with, or None if it is dropped."""
        packet = {"way": "out", "flags": "S", "group": 20, "kind": None, "tag": None} | more
        packet |= {"link": link, "source": source, "destination": destination}
        return self._test(packet | {"proto": proto, "sport": sport, "dport": dport})

    def is_answered(self, link, source, *packet, **more):
        """Whether a socket with the address of the link that it is routed to gets a reply."""
        sent = self.send(link, source, *packet, **more)
        return sent is not None and (sent[0] == link or not link.startswith("utun"))

    def _test(self, packet):
        if not self.tokens:
            return packet["link"], packet["source"]
        for state in self.states:
            if state["link"] in ("ALL", packet["link"]) and _key(state) == _key(packet):
                if state["way"] != packet["way"]:
                    return packet["link"], packet["source"]
                return self._forward(packet | {"source": state["as"], "tag": state["tag"]}, state)
        sent = dict(packet)
        nat = next(self._matching("nat", packet), None) if packet["way"] == "out" else None
        if nat and not nat["no"]:
            sent |= {"source": nat["to"], "tag": nat["tag"]}
        rule = {"action": "pass", "state": "no state", "bound": None, "hop": None}
        for rule in self._matching("rules", sent):
            if rule["quick"]:
                break
        if rule["action"] != "pass" or (packet["proto"] == "igmp" and not rule.get("options")):
            return None
        state = packet | {"as": sent["source"], "tag": sent["tag"]}
        state["link"] = packet["link"] if rule["bound"] else "ALL"
        state["hop"] = rule["hop"] or rule.get("bare_hop")
        if rule["state"] != "no state" or sent != packet:
            if len(self.states) >= self.data["max_states"]:
                return None
            self.states.append(state)
        return self._forward(sent, state)

    def _forward(self, packet, state):
        if state["hop"] not in (None, packet["link"]):
            return self._test(packet | {"link": state["hop"]})
        return packet["link"], packet["source"]

    def _matching(self, kind, packet):
        if not any('anchor "com.apple/*"' in line for line in self.anchors[""][kind]):
            return
        for name in sorted(self.anchors):
            if name.startswith("com.apple/"):
                for rule in map(parse, self.anchors[name][kind]):
                    if _matches(rule, packet, self.anchors[name]["tables"]):
                        yield rule


def _key(flow):
    ends = [(flow["source"], flow["sport"]), (flow["destination"], flow["dport"])]
    return flow["proto"], ends if flow["way"] == "out" else ends[::-1]


def _shown(state):
    def end(host, port):
        return f"{host}[{port}]" if ":" in host else f"{host}:{port}"

    ends = [end(each, state["sport"]) for each in dict.fromkeys([state["source"], state["as"]])]
    ends.append(end(state["destination"], state["dport"]))
    path = " -> ".join(ends) if state["way"] == "out" else " <- ".join(ends[::-1])
    return f"{state['link']} {state['proto']} {path}       SINGLE:NO_TRAFFIC"


def _has_address(text, address, tables):
    if text in (None, "any"):
        return True
    if text.startswith("! "):
        return not _has_address(text[2:], address, tables)
    networks = tables.get(text[1:-1], []) if text.startswith("<") else items(text)
    return any(ip_address(address) in ip_network(network) for network in networks)


def _has_number(text, number):
    if text is None:
        return True
    return number < int(text[2:]) if text.startswith("< ") else str(number) in items(text)


def _matches(rule, packet, tables):
    keeps_state = rule.get("action") == "pass" and rule["state"] != "no state"
    wanted, _, mask = (rule.get("flags") or ("S/SA" if keeps_state else "/")).partition("/")
    return (
        rule.get("way") in (None, packet["way"])
        and rule["link"] in (None, packet["link"])
        and rule["family"] in (None, "inet6" if ":" in packet["destination"] else "inet")
        and (not rule["protocols"] or packet["proto"] in rule["protocols"])
        and all(_has_address(rule[end], packet[end], tables) for end in ("source", "destination"))
        and all(_has_number(rule.get(f), packet[f]) for f in ("sport", "dport", "group", "kind"))
        and (packet["proto"] != "tcp" or set(packet["flags"]) & set(mask) == set(wanted))
        and rule.get("tagged") in (None, packet["tag"])
    )


if __name__ == "__main__":
    print("No ALTQ support in kernel", file=sys.stderr)
    try:
        with Kernel(sys.argv[1]) as kernel:
            for row in kernel.pfctl(sys.argv[2:], sys.stdin.read):
                print(row)
    except Refused as refusal:
        sys.exit(f"pfctl: {refusal}")
