"""How long an everyday command takes, from the start of its process to the end."""

import json
import site
import venv
from pathlib import Path

import turnout
from bench.arena import Arena
from bench.configs import Setup
from bench.footprint import MILLISECONDS
from bench.results import Result, Target
from bench.rules import some_rules
from bench.traffic import CONTROL_RULE, TURNOUT

BARE = "python -c pass"
COMMANDS = ("status", "st list")
RUNS_A_ROUND = 3

# It runs inside the namespace, so that entering that is not timed.
_TIMER = """
import json, subprocess, sys, time
for title, command in json.loads(sys.argv[1]):
    began = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    print(json.dumps([title, (time.perf_counter() - began) * 1000]))
"""


def commands(arena: Arena, result: Result) -> list[Target]:
    """A command's whole process, with a daemon running"""
    python = str(_plain_python(arena.folder / "plain"))
    program = [python, "-c", "from turnout.ui.cli.main import main; main()"]
    lines = [(BARE, [python, "-c", "pass"])]
    lines += [(command, [*program, *command.split()]) for command in COMMANDS]
    setup = Setup([*some_rules(99), CONTROL_RULE])
    with arena.lineup(result, setup, [TURNOUT], [BARE, *COMMANDS]) as lineup:
        for running in arena.rounds("commands", lineup):
            folder = running.host.folder
            places = f"TURNOUT_STATE={folder / 'state'}", f"TURNOUT_CONFIG={folder / 'config.yaml'}"
            plan = json.dumps(lines * RUNS_A_ROUND)
            for line in running.host.run("env", *places, python, "-c", _TIMER, plan).splitlines():
                title, took = json.loads(line)
                result.series(title, TURNOUT).samples.append({MILLISECONDS: took})
    bare = result.figure(BARE, MILLISECONDS)
    figures = {command: result.figure(command, MILLISECONDS) for command in COMMANDS}
    return [
        Target(f"`{command}`, to `{BARE}`", took / bare if took and bare else None, "≤", 8)
        for command, took in figures.items()
    ]


def _plain_python(folder: Path) -> Path:
    """Sees the same packages, but runs no `.pth` hook: an editable install's slows the bare run."""
    venv.create(folder, symlinks=True)
    paths = [str(Path(turnout.__file__).parents[1]), *site.getsitepackages()]
    (next(folder.glob("lib/*/site-packages")) / "paths.pth").write_text("\n".join(paths) + "\n")
    return folder / "bin" / "python"
