"""The web app's TLS port: who reaches it, and what a pairing is worth."""

import contextlib
import hashlib
import http.client
import json
import socket
import ssl

import pytest

from tests.api.test_web import ends
from tests.lab.clients import ConnectClient
from tests.lab.plan import HOST, LAN_GATEWAY, LAN_HOST, ROUTER
from tests.waiting import eventually
from turnout.api.tls_acceptor import MAX_PER_ADDRESS
from turnout.api.web_pairings import MAX_GUESSES
from turnout.config.source import read_content
from turnout.config.store import ConfigStore

PORT = 7420


def dial(machine, address, port=PORT, source=None):
    made = machine.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    if source:
        made.bind((source, 0))
    made.connect((address, port))
    return made


class Phone:
    def __init__(self, machine, address=LAN_GATEWAY.v4, source=None, token=None):
        self.machine, self.address, self.source, self.token = machine, address, source, token

    def _ask(self, path, body=None):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPConnection(self.address, PORT)
        connection.sock = context.wrap_socket(dial(self.machine, self.address, source=self.source))
        self.fingerprint = hashlib.sha256(connection.sock.getpeercert(True)).digest().hex(":")
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, data, headers)
        return connection

    def send(self, path="/v1/outline", body=None):
        with contextlib.closing(self._ask(path, body)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read()

    def status(self, *request):
        return self.send(*request)[0]

    def pair(self, url):
        status, body = self.send("/v1/web/session", {"ticket": url.partition("#ticket=")[2]})
        assert status == 200, body
        self.token = json.loads(body)["token"]
        return self

    def stream(self):
        opened = self._ask("/v1/events").sock
        assert opened.recv(12) == b"HTTP/1.1 200"
        return opened

    def is_served(self):
        try:
            return self.status("/") == 200
        except (ConnectionError, ssl.SSLError):
            return False


def invitation(turnout):
    return json.loads(turnout("web", "--pair", "--json"))


def test_a_wildcard_serves_paired_devices_on_the_lan_and_nothing_else(turnout, lab):
    lab.internet.ip(*(f"route add {to} via {by}" for to, by in zip(LAN_GATEWAY, HOST, strict=True)))
    lab.host.ip("tuntap add tun7 mode tun", "address add 10.7.0.2/24 dev tun7", "link set tun7 up")
    lab.lan.ip("address add 192.168.50.3/24 dev eth0")
    turnout.serve("socks", nodes=[], mode="inclusive", web={"address": "::"})
    link = invitation(turnout)
    assert link["url"].startswith(f"https://{LAN_GATEWAY.v4}:{PORT}/#ticket=")
    phone = Phone(lab.lan)
    assert phone.status() == 401
    assert phone.pair(link["url"]).status() == phone.status("/v1/apps") == 200
    assert phone.fingerprint.upper() == link["fingerprint"]
    assert phone.status("/v1/web/session", {"ticket": link["url"].partition("=")[2]}) == 403
    assert phone.status("/v1/config") == phone.status("/v1/web", {}) == 403
    assert Phone(lab.lan, LAN_GATEWAY.v6, token=phone.token).status() == 200

    for address in (*HOST, *LAN_GATEWAY):
        # The control: the uplink does reach an ordinary listener at that address.
        control = lab.host.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        control.bind((address, PORT + 1))
        control.listen()
        dial(lab.internet, address, PORT + 1)
        with pytest.raises(ConnectionRefusedError):
            dial(lab.internet, address)
    assert not Phone(lab.host, "10.7.0.2").is_served()
    with pytest.raises(ConnectionRefusedError, match="403"):
        ConnectClient(lab.host).connect(LAN_GATEWAY.v4, PORT)

    local = turnout("web", "--print").strip()
    assert local.startswith(f"http://127.0.0.1:{PORT}/")
    guesser = Phone(lab.lan, source="192.168.50.3")
    guess = "/v1/web/session", {"ticket": local.partition("=")[2]}  # good on loopback alone
    assert [guesser.status(*guess) for _ in range(MAX_GUESSES + 1)] == [403] * MAX_GUESSES + [429]
    idle = [
        dial(lab.lan, LAN_GATEWAY.v4, source=guesser.source) for _ in range(MAX_PER_ADDRESS + 1)
    ]
    assert ends(idle[0])
    other = Phone(lab.lan).pair(json.loads(phone.send("/v1/web/pair", {})[1])["url"])

    turnout.stop()
    turnout.start()
    assert phone.status() == other.status() == 200
    assert phone.fingerprint.upper() == link["fingerprint"]
    assert phone.token not in (turnout.state / "web-pairings.json").read_text() + turnout.output
    stream = phone.stream()
    first = json.loads(other.send("/v1/web/pairings")[1])["devices"][0]
    assert LAN_HOST.v4 in turnout("web", "--pairings").partition(first["id"])[2].splitlines()[0]
    turnout("web", "--revoke", first["id"])
    assert ends(stream)
    assert (phone.status(), other.status()) == (401, 200)
    turnout("web", "--sign-out")
    assert other.status() == 401
    assert "Traceback" not in turnout.output


def test_a_paired_device_takes_back_a_rule_but_not_who_is_admitted(turnout, lab):
    turnout.serve("socks", nodes=[], mode="inclusive", web={"address": LAN_GATEWAY.v4})
    phone = Phone(lab.lan).pair(invitation(turnout)["url"])
    store = ConfigStore(turnout.config)
    wider = turnout.config.read_text().replace(LAN_GATEWAY.v4, "0.0.0.0")
    store.replace(read_content(store.path), wider.encode())
    turnout("reload")
    turnout("st", "add", "a.example")
    token = json.loads(phone.send("/v1/undo")[1])["token"]
    assert phone.status("/v1/undo", {"token": token}) == 200
    status, body = phone.send("/v1/undo", {"force": True})
    assert status != 200 and b"only root may change web.address" in body
    assert turnout.config.read_text() == wider


def test_a_late_address_and_a_link_that_is_the_uplink_too(turnout, lab):
    def configure(address, **settings):
        turnout.configure(nodes=[], mode="inclusive", web={"address": address}, **settings)

    configure("192.168.50.9")
    turnout.start()
    assert "does not have the address 192.168.50.9" in " ".join(turnout.status()["warnings"])
    lab.host.ip("address add 192.168.50.9/24 dev lan0")
    eventually(Phone(lab.lan, "192.168.50.9").is_served)

    lab.internet.ip("address add 192.0.2.7/24 dev isp0")
    neighbour, router, stranger = (
        Phone(lab.internet, HOST.v4, source) for source in ("192.0.2.7", ROUTER.v4, lab.site().v4)
    )
    configure(HOST.v4)
    turnout("reload")
    assert "name it in `gateway.lan`" in turnout.attempt("web", "--pair").stderr
    assert not neighbour.is_served() and not Phone(lab.lan, "192.168.50.9").is_served()

    configure(HOST.v4, gateway={"lan": ["eth0"]})
    turnout("reload")
    eventually(neighbour.is_served)
    assert not router.is_served() and not stranger.is_served()
    assert "Traceback" not in turnout.output
