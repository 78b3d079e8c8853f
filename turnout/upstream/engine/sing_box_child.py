"""Finding sing-box, learning what its build has, and reading its output."""

import re
import shutil
from collections.abc import Collection, Mapping
from typing import Final

from turnout.core.errors import Failure
from turnout.engines import sing_box
from turnout.engines.common import Need, Version, minimum, sample_config, too_old
from turnout.nodes.model import Node
from turnout.upstream.engine.builds import Build, build_of, output_of
from turnout.upstream.engine.child import Engine
from turnout.upstream.programs import find_program, launcher_command


def sing_box_engine(search_path: str | None = None) -> Engine:
    """The program on `search_path`, which is PATH by default."""

    def program() -> str:
        name = "sing-box"
        if path := shutil.which(name, path=search_path) if search_path else find_program(name):
            return path
        raise Failure("sing-box is not installed: put `sing-box` on PATH")

    def shortcoming(node: Node) -> str | None:
        build = program_build(program())
        needs = sing_box.needs(sample_config(sing_box.child_config, node))
        return lack_of(build, needs, sing_box.required_tags(node))

    run = ("run", "--disable-color", "-c", "stdin")
    return Engine(
        name="sing-box",
        command=lambda: launcher_command("program", program(), *run),
        objection=sing_box.objection,
        shortcoming=shortcoming,
        child_config=sing_box.child_config,
        ready=re.compile(r"sing-box started"),
        complaint=re.compile(r"^FATAL|^panic|^fatal|^ERROR.*(x509|tls:|authentication)"),
        chatter=re.compile(rb"INFO"),
        bad_config_statuses=(1, 2),
    )


def program_build(path: str) -> Build | None:
    def ask() -> Build | None:
        output = output_of(launcher_command("program", path, "version"))
        if not (found := re.search(r"sing-box version (\S+)", output)):
            return None
        tags = re.findall(r"\w+", "".join(re.findall("(?m)^Tags:(.*)", output)))
        return Build(Version.parse(found[1]), frozenset(tags))

    return build_of(path, path, ask)


def lack_of(build: Build | None, needs: Collection[Need], tags: Mapping[str, str]) -> str | None:
    """Why the build will not do for these needs and `sing_box.required_tags`."""
    advice = f"install {minimum(needs)} or later"
    if build is None:
        return f"`sing-box version` fails: {advice}"
    if build.version is None:
        # The rest is safe, since one older than 1.12 refuses every config of ours.
        if features := sorted(need.feature for need in needs if need.feature):
            return f"this sing-box has no version to vouch for {', '.join(features)}: {advice}"
    elif lack := too_old(build.version, needs):
        return f"sing-box {build.version} {lack}"
    for tag, purpose in tags.items():
        if tag not in build.tags:
            return f"this sing-box lacks {tag}, which {purpose} needs: install a build with it"
    return None


SING_BOX: Final = sing_box_engine()
