r"""One Windows machine: a Wine prefix of its own, in a network namespace of its own.

    def test_something(windows):
        windows.configure("split_tunnel: {rules: ['app:Mail -> block']}")
        windows.start()                                 # `turnout run`, until it is ready
        windows.turnout("st", "add", "a.test")          # the output; `status=2` expects a failure
        windows.python("import winreg; print(1)")       # the output of Windows Python
        windows.run("reg", "query", r"HKCU\Software")   # any Windows program
        mail = windows.add_program("Mail.exe")          # Python under another name
        windows.run(mail, "-c", "print(1)")
        windows.kill()                                  # as the Task Manager would

The ports are the default ones. `windows.machine` is the namespace, which has only loopback: make
servers and clients inside `with windows.machine.entered()`. `windows.drive` is C: as Linux sees it.
A prefix takes seconds to start and so does each command, so let one test make many assertions.
The first use builds for a minute, with the dev extra's uv; TURNOUT_WINE_CACHE names the cache.
"""

import re
import shutil
import subprocess
import threading

from tests.waiting import eventually

# Only a failing test ever waits this long.
TIMEOUT = 180
PYTHON = r"C:\Python\python.exe"
TURNOUT = r"C:\Python\Scripts\turnout.exe"
# Debian's Wine has no preloader, so now and then a randomly placed heap takes an address that
# Windows needs, and the program exits with 1 before it starts.
WINE = "setarch", "--addr-no-randomize", "wine"
_NO_RESOLVERS = "dns: {direct: ['127.0.0.1:9'], tunnel: ['127.0.0.1:9']}\n"


class Windows:
    def __init__(self, machine, prefix):
        self.machine = machine
        self.drive = prefix / "drive_c"
        self.config = self.drive / "config.yaml"
        self.state = self.drive / "state"
        self.env = {
            "WINEPREFIX": str(prefix),
            "WINEDEBUG": "-all",
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
            "WINEPATH": r"C:\Python;C:\Python\Scripts",
            "TMPDIR": str(prefix.parent),
            "TURNOUT_CONFIG": r"C:\config.yaml",
            "TURNOUT_STATE": r"C:\state",
        }
        self.process = None
        self._lines = []
        self._readers = []

    def __enter__(self):
        self.boot()
        return self

    def __exit__(self, *_):
        self.shut_down()
        print(self.output)

    def boot(self):
        # Wine's own services would inherit the first program's pipes and hold them open.
        self._quietly("wineserver", "-p").check_returncode()
        self._quietly(*WINE, "cmd", "/c", "exit").check_returncode()

    def shut_down(self):
        """Ends every process of this prefix. Files and the registry stay for the next `boot`."""
        self._quietly("wineserver", "-k")
        self._quietly("wineserver", "-w")
        for reader in self._readers:
            reader.join(TIMEOUT)

    def _quietly(self, *argv):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        return subprocess.run(**self.machine.invocation(argv, self.env), **streams, timeout=600)

    def _invocation(self, argv, env):
        invocation = self.machine.invocation([*WINE, *argv], self.env | (env or {}))
        return invocation | {"cwd": self.drive, "encoding": "utf-8", "errors": "replace"}

    def attempt(self, *argv, env=None, stdin="", timeout=TIMEOUT):
        """Runs a Windows program to its end, whatever its exit status."""
        invocation = self._invocation(argv, env)
        return subprocess.run(**invocation, input=stdin, capture_output=True, timeout=timeout)

    def run(self, *argv, status=0, **options):
        """What a program prints, with its errors if it is expected to fail."""
        done = self.attempt(*argv, **options)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr if status else done.stdout

    def python(self, code, *argv, **options):
        return self.run(PYTHON, "-c", code, *argv, **options)

    def turnout(self, *argv, **options):
        return self.run(TURNOUT, *argv, **options)

    def add_program(self, name):
        """The path of a new copy of python.exe, which app rules know by that name."""
        (self.drive / "Apps").mkdir(exist_ok=True)
        shutil.copy(self.drive / "Python/python.exe", self.drive / "Apps" / name)
        return rf"C:\Apps\{name}"

    def configure(self, text=""):
        """Writes the config. Without a `dns` of its own, it gets resolvers that refuse."""
        resolvers = "" if re.search(r"^dns:", text, re.MULTILINE) else _NO_RESOLVERS
        self.config.write_text(f"{resolvers}{text}\n")

    @property
    def output(self):
        """All that the daemon, and whatever else was spawned, has printed."""
        return "".join(self._lines)

    def spawn(self, *argv, env=None):
        """Starts a program that ends with the prefix."""
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = subprocess.Popen(**self._invocation(argv, env), stdin=subprocess.DEVNULL, **piped)

        def read():
            with child.stdout:
                for line in child.stdout:
                    self._lines.append(line)
            child.wait()

        self._readers.append(reader := threading.Thread(target=read, daemon=True))
        reader.start()
        return child

    def start(self, *argv, env=None):
        earlier = len(self.output)
        # Without turnout.exe in between, `self.process` is the daemon itself.
        self.process = self.spawn(PYTHON, "-m", "turnout", "run", *argv, env=env)
        eventually(
            lambda: (
                self.process.poll() is not None or re.search(r"\bready\b", self.output[earlier:])
            ),
            "the daemon is ready",
            timeout=TIMEOUT,
            every=0.05,
        )
        assert self.process.poll() is None, self.output

    def kill(self):
        self.process.kill()
        self.process.wait(TIMEOUT)
