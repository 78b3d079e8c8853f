"""Splits a command line into words, and follows launchers to the program that it starts.

Nothing is evaluated, and no file is touched.
"""

import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from turnout.apps.discovery import launchers
from turnout.apps.discovery.scan import Broken

MAX_LINE = 8192

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

_QUOTED = r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\."""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s'"])+|(['"])""", re.DOTALL)
_SHELL_TOKEN = re.compile(
    rf"""\#[^\n]*|(?:\d*|&)[<>]+&?\s*[^\s;&|]+|(?P<operator>&&|\|\||[;&|\n()])"""
    rf"""|(?P<word>(?:{_QUOTED}|\$\([^()]*\)|`[^`]*`|[^\s'";&|()<>])+)""",
    re.DOTALL,
)
_QUOTING = re.compile(_QUOTED, re.DOTALL)
_ESCAPE_IN_QUOTES = re.compile(r"""\\([\\"$`])""")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})")

MAX_NESTING = 12

_STEAM_GAME = re.compile(r"steam://(?:rungameid|run|launch)/(\d+)|(?:^| )-applaunch (\d+)")
_WEB_APP = re.compile(r"--(app|app-id|ssb|application-mode)(=|$)")
_ADDRESS = re.compile(r"(?!steam:)([a-z][\w+.-]*://|lutris:|bottles:)")
_KEYWORDS = frozenset({"if", "then", "else", "elif", "do", "while", "until", "!", "{"})
_VALUED = frozenset({"-W", "-X", "-I", "-r", "--require", "-o", "-O", "--rcfile", "-p"})
_INLINE = frozenset({"-c", "-e", "-E", "--eval"})


def split(line: str) -> list[str]:
    """A desktop entry's command. Single quotes are outside the specification, but in use."""
    if len(line) > MAX_LINE:
        raise Broken(f"the command is longer than {MAX_LINE} characters")
    words = []
    for match in _WORD.finditer(line):
        if match[1]:
            raise Broken("a quote is not closed")
        words.append(_QUOTING.sub(_unquoted, match[0]))
    return words


def commands(script: str) -> list[tuple[str, list[str]]]:
    """Each simple command of a shell line, with the operator that stands before it."""
    found: list[tuple[str, list[str]]] = [("", [])]
    for token in _SHELL_TOKEN.finditer(script[:MAX_LINE]):
        if token["operator"]:
            found.append((token["operator"], []))
        elif token["word"]:
            found[-1][1].append(_QUOTING.sub(_unquoted, token["word"]))
    return [command for command in found if command[1]]


def expand(word: str, variables: Mapping[str, str]) -> str:
    """An unknown variable stays as it is written."""
    if word.startswith("~/"):
        word = "$HOME" + word[1:]
    return _VARIABLE.sub(lambda name: variables.get(name[1] or name[2], name[0]), word)[:MAX_LINE]


def _unquoted(match: re.Match[str]) -> str:
    text = match[0]
    if text[0] == "\\":
        return text[1].strip("\n")
    return text[1:-1] if text[0] == "'" else _ESCAPE_IN_QUOTES.sub(r"\1", text[1:-1])


@dataclass(frozen=True, slots=True)
class Target:
    kind: Literal["program", "script", "module", "wine", "flatpak", "snap", "steam"]
    value: str


@dataclass(slots=True)
class Context:
    """The variables and the working folder, which the line may change as it goes."""

    variables: dict[str, str] = field(default_factory=dict)
    folder: str = ""

    def assign(self, word: str) -> bool:
        if match := ASSIGNMENT.fullmatch(word):
            self.variables[match[1]] = self.expand(match[2])
        return match is not None

    def expand(self, word: str) -> str:
        return expand(word, self.variables)

    def enter(self, folder: str) -> None:
        self.folder = posixpath.join(self.folder, self.expand(folder))


def target_of(argv: list[str], context: Context, depth: int = 0) -> Target | None:
    """None when the line shows only a launcher."""
    while argv and context.assign(argv[0]):
        argv = argv[1:]
    if not argv or depth > MAX_NESTING:
        return None
    program, arguments = context.expand(argv[0]), argv[1:]
    name = launchers.base_name(program)
    if (inner := _wrapped(name, arguments, context)) is not None:
        return target_of(inner, context, depth + 1)
    if name in launchers.SHELLS:
        return _shell(arguments, context, depth)
    if game := _STEAM_GAME.search(" ".join(arguments)):
        return Target("steam", game[1] or game[2])
    if launchers.WINE.fullmatch(name):
        return _wine(arguments, context)
    if launchers.INTERPRETERS.fullmatch(name):
        return _interpreted(name, arguments, context)
    if name in ("flatpak", "snap"):
        return _packaged(name, arguments)
    if launchers.is_launcher(name) or not name or _is_shortcut(program, arguments):
        return None
    if program.startswith(("/snap/bin/", "/var/lib/snapd/snap/bin/")):
        return Target("snap", name.partition(".")[0])
    if program.endswith(f"/flatpak/exports/bin/{name}"):
        return Target("flatpak", name)
    return Target("wine" if name.lower().endswith(".exe") else "program", program)


def _wrapped(name: str, arguments: list[str], context: Context) -> list[str] | None:
    """The command that a wrapper runs, or None if this is no wrapper."""
    if name in launchers.WRAPPERS:
        valued, positional = launchers.WRAPPERS[name]
        rest = _after_options(arguments, valued)
        options = arguments[: len(arguments) - len(rest)]
        if name == "env" and "-C" in options[:-1]:
            context.enter(options[options.index("-C") + 1])
        rest = _after_options(rest[positional:], valued)
        is_line = name.startswith(("gksu", "kdesu", "su-")) or (name == "env" and "-S" in options)
        return _as_command(rest) if is_line else rest
    if name in launchers.SANDBOXES:
        return arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    if name in launchers.TERMINALS:
        for index, word in enumerate(arguments[:-1]):
            if word in ("-e", "-x", "--", "--command", "--execute"):
                return _as_command(arguments[index + 1 :])
    return None


def _as_command(rest: list[str]) -> list[str]:
    return ["sh", "-c", rest[0]] if len(rest) == 1 else rest


def _after_options(arguments: list[str], valued: Collection[str] = ()) -> list[str]:
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in valued else 1
    return arguments[index:]


def _shell(arguments: list[str], context: Context, depth: int) -> Target | None:
    if not (rest := _after_options(arguments, _VALUED - {"-r", "-p"})):
        return None
    if not any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in arguments[: -len(rest)]):
        return Target("script", context.expand(rest[0]))
    context.variables.update((str(number), word) for number, word in enumerate(rest[1:]))
    chosen, fallback = None, None
    for operator, argv in commands(rest[0]):
        while argv and (argv[0] in _KEYWORDS or context.assign(argv[0])):
            argv = argv[1:]
        if not argv or operator == "|":
            continue
        if argv[0] == "cd" and argv[1:]:
            context.enter(argv[1])
        elif argv[0] == "export":
            for word in argv[1:]:
                context.assign(word)
        elif launchers.base_name(argv[0]) not in launchers.CHORES:
            if "$@" in argv:
                argv = argv[: argv.index("$@")] + rest[2:]
            # The last command is the point of the line; one after || only stands in for it.
            if operator == "||":
                fallback = argv
            else:
                chosen = argv
    return target_of(chosen or fallback or [], context, depth + 1)


def _wine(arguments: list[str], context: Context) -> Target | None:
    for word in arguments:
        if word.lower().endswith((".exe", ".lnk")) and not launchers.is_launcher(word):
            return Target("wine", context.expand(word))
    return None


def _interpreted(name: str, arguments: list[str], context: Context) -> Target | None:
    if name.startswith("java"):
        rest = arguments[arguments.index("-jar") + 1 :] if "-jar" in arguments else []
        rest = _after_options(rest)
    else:
        rest = _after_options(arguments, _VALUED)
        options = arguments[: len(arguments) - len(rest)]
        if not _INLINE.isdisjoint(options):
            return None
        if rest and "-m" in options and name.startswith("py"):
            return Target("module", rest[0])
    return Target("script", context.expand(rest[0])) if rest else None


def _packaged(manager: str, arguments: list[str]) -> Target | None:
    if "run" not in arguments:
        return None
    valued = ("--command", "--branch", "--arch", "--runtime", "--env", "--filesystem")
    rest = _after_options(arguments[arguments.index("run") + 1 :], valued)
    if not rest or _is_shortcut(rest[0], rest[1:]):
        return None
    if manager == "snap":
        return Target("snap", rest[0].partition(".")[0])
    return Target("flatpak", rest[0].removeprefix("app/").partition("/")[0])


def _is_shortcut(program: str, arguments: list[str]) -> bool:
    """Whether a browser or a game library is only asked to open one site or game."""
    if not launchers.OPENERS.search(launchers.base_name(program)):
        return False
    return any(_WEB_APP.match(word) or _ADDRESS.match(word) for word in arguments)
