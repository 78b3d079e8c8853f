"""What a desktop entry's icon may be, and what a root daemon refuses to read for a user."""

import os
import tempfile
from pathlib import Path

import pytest

from turnout.apps.icons import MAX_ICON_BYTES, Icons

USER = 61001
OPEN = '<svg xmlns="http://www.w3.org/2000/svg"'
SVG = f'{OPEN}><circle r="1"/></svg>'


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # pytest's own is closed to others
        os.chmod(name, 0o755)
        yield Path(name)


def written(path, text=SVG, mode=0o644):
    path.write_text(text)
    path.chmod(mode)
    return path


def is_served(path):
    return Icons(USER).read(str(path)) is not None


def test_a_user_is_given_only_what_they_could_read(folder):
    (closed := folder / "closed").mkdir(0o700)
    public, behind = written(folder / "public.svg"), written(closed / "behind.svg")
    private, shared = written(folder / "private.svg", mode=0o600), folder / "group.svg"
    written(shared, mode=0o640)
    links = {"good": "public.svg", "a": private, "b": behind, "c": "closed", "loop": "loop"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert is_served(public) and is_served(folder / "good")
    assert Icons(None).read(str(behind)).data == SVG.encode()
    for path in (private, shared, behind, "a", "b", "c/behind.svg", "closed/../good", "loop"):
        assert not is_served(folder / path), path
        assert not Icons(USER).has(str(folder / path)), path
    with behind.open() as held:
        assert not is_served(f"/proc/self/fd/{held.fileno()}")


def test_only_small_regular_files_are_read(folder):
    os.mkfifo(folder / "pipe.png", 0o666)
    large = written(folder / "large.svg", SVG + " " * MAX_ICON_BYTES)
    for path in (folder / "pipe.png", folder, large, "/dev/zero", f"{folder}/\0", "../public"):
        assert not is_served(path), path


@pytest.mark.parametrize(
    "text",
    [
        "password: secret",
        "<settings/>",
        f"{OPEN}>",
        f"{OPEN}><script>1</script></svg>",
        f'{OPEN} onload="1"/>',
        f'{OPEN}><a href="java&#9;script:1"/></svg>',
        f'{OPEN}><iframe xmlns="http://www.w3.org/1999/xhtml"/></svg>',
        f'<!DOCTYPE svg [<!ENTITY a "b">]>{SVG}',
        f'<?xml-stylesheet href="a.xsl"?>{SVG}',
        f'<?xml version="1.0" encoding="none"?>{SVG}',
    ],
)
def test_what_is_no_plain_picture_is_refused(folder, text):
    assert not is_served(written(folder / "icon.svg", text))
