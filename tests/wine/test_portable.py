"""The unit tests that need no other system, run again by pytest on Windows Python."""

import shutil

from release.compiling import ROOT
from tests.wine.windows import PYTHON

OTHER_SYSTEMS = "linux", "darwin", "posix"
FOLDERS = "core", "config", "ext", "lists", "nodes", "storage"
FILES_LEFT_OUT = (
    # They need pytricia, scapy or sing-box.
    "core/test_prefixes.py",
    "ext/test_packets.py",
    "ext/test_translation.py",
    "lists/test_binary.py",
    "lists/test_operators.py",
    # They are about Unix's users.
    "config/test_store.py",
    "storage/test_paths.py",
    "storage/test_trust.py",
)
TESTS_LEFT_OUT = (
    # They expect Unix's file modes, links or wording of errors.
    "config/test_archive.py::test_no_name_leads_out_of_its_folder[link/x]",
    "config/test_node_files.py::test_an_added_file_is_copied_privately",
    "lists/test_geodata.py::test_errors_name_the_file_and_the_cause[None",
    "lists/test_loading.py::test_errors_name_the_file_and_the_cause[missing]",
    "storage/test_private.py::test_state_follows_the_configuration",
    # It compares with pytricia.
    "core/test_sets.py::test_the_radix_tree_agrees_with_pytricia",
    # Windows keeps a file for as long as it is mapped.
    "lists/test_loading.py::test_unused_entries_are_pruned",
    # It writes thousands of files, which is slow under Wine.
    "storage/test_private.py::test_every_cut_and_every_altered_byte_is_called_damage",
)
IMPORT = """
import importlib, sys
for name in sys.stdin.read().split():
    print(importlib.import_module(name).__file__)
"""


def portable_modules():
    for path in (ROOT / "turnout").rglob("*.py*"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        is_foreign = any(part.endswith((*OTHER_SYSTEMS, "__main__")) for part in parts)
        if path.suffix in (".py", ".pyx") and not is_foreign:
            yield ".".join(parts).removesuffix(".__init__")


def test_every_portable_module_imports(windows):
    names = sorted(portable_modules())
    files = windows.python(IMPORT, stdin="\n".join(names)).splitlines()
    assert len(files) == len(names) > 100
    assert all(r"\site-packages\turnout" in file for file in files)


def test_the_portable_unit_tests_pass(windows):
    # Away from the checkout, they can import only the installed wheel.
    shutil.copytree(ROOT / "tests", windows.drive / "tests", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", windows.drive)
    report = windows.run(
        *(PYTHON, "-m", "pytest", "-q", "--tb=short", "--timeout=0"),
        *(f"tests/{folder}" for folder in FOLDERS),
        *(f"--ignore=tests/{file}" for file in FILES_LEFT_OUT),
        *(f"--deselect=tests/{test}" for test in TESTS_LEFT_OUT),
        env={"CI": "true"},
        timeout=900,
    )
    assert " passed" in report
