"""App rules across a crash of the daemon."""

import shutil

from tests.lab.machine import need
from tests.lab.plan import Seen
from tests.waiting import eventually


def test_a_detached_program_stays_in_the_tunnel_after_a_crash(turnout, lab):
    site, folder = lab.site(), lab.folder
    turnout.serve("gateway", "app:launcher", mode="inclusive")

    def route(name):
        path = folder / name
        return Seen.parse(eventually(lambda: path.exists() and path.read_bytes(), name)).route

    fetch = f"curl -sm20 http://{site.v4}/"
    wait = "for i in $(seq 600); do [ -e go ] && break; sleep .1; done"
    for name in ("control", "launcher"):
        script = f"{fetch} >{name}.before; {wait}; {fetch} >{name}.after"
        shell = shutil.copy(need("dash"), folder / name)
        lab.host.run(shell, "-c", f"setsid -f sh -c '{script}' >/dev/null 2>&1")
    direct, tunnel = route("control.before"), route("launcher.before")
    assert direct != tunnel
    turnout.kill()
    turnout.start()
    (folder / "go").touch()
    assert (route("control.after"), route("launcher.after")) == (direct, tunnel)
