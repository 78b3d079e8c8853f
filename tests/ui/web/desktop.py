"""Applications that are installed in the lab alone."""

import shutil

from tests.lab.clients import REFUSED
from tests.lab.machine import need
from tests.lab.plan import Seen

ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 8 8"><circle cx="4" cy="4" r="4"/></svg>'
)


class Desktop:
    def __init__(self, lab):
        self._lab = lab
        self.share = lab.folder / "share"
        for folder in ("applications", "pixmaps", "bin"):
            (self.share / folder).mkdir(parents=True)

    def entry(self, app_id, name, category="Utility", icon=None):
        """A desktop entry alone. Returns where its program would be."""
        program = self.share / "bin" / app_id
        lines = ["[Desktop Entry]", "Type=Application", f"Name={name}", f"Exec={program}"]
        lines.append(f"Categories={category};")
        if icon:
            (self.share / "pixmaps" / f"{app_id}.svg").write_text(icon)
            lines.append(f"Icon={app_id}")
        (self.share / "applications" / f"{app_id}.desktop").write_text("\n".join(lines) + "\n")
        return program

    def install(self, app_id, name, category="Utility", icon=None):
        """An application whose program is a copy of curl."""
        return shutil.copy(need("curl"), self.entry(app_id, name, category, icon))

    def route(self, program, host):
        done = self._lab.host.attempt(program, "-sf", "-m", "5", f"http://{host}/")
        return Seen.parse(done.stdout.encode()).route if done.returncode == 0 else REFUSED
