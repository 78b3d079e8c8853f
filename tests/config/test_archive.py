import pytest

from turnout.config import archive as restoring
from turnout.config.archive import Archive, Named
from turnout.config.errors import ConfigError


def plan(folder, config="", files=None, state=None):
    archive = Archive(1, config.encode(), False, files or {}, state or {})
    return restoring.plan(archive, folder / "b", folder / "c/config.yaml", folder / "s", True)


@pytest.mark.parametrize("name", ["../x", "{}/x", "a/../../x", ".profile", "link/x", "a\\b"])
def test_no_name_leads_out_of_its_folder(tmp_path, name):
    name = name.format(tmp_path)
    for folder in "cs":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "link").symlink_to(tmp_path)
    with pytest.raises(ConfigError, match="may not be written"):
        plan(tmp_path, f"geoip: '{name}'", files={name: Named(b"", False)})
    with pytest.raises(ConfigError, match="may not be written"):
        plan(tmp_path, state={name: b""})


def test_what_is_no_part_of_a_backup_is_refused(tmp_path):
    for parts in ({"files": {"unnamed": Named(b"", False)}}, {"state": {"undo.json": b""}}):
        with pytest.raises(ConfigError, match="may not be written"):
            plan(tmp_path, **parts)
    with pytest.raises(ConfigError, match="b:2: "):
        plan(tmp_path, "version: 1\nmisspelt: 1\n")


def test_a_failure_puts_everything_back(tmp_path):
    (tmp_path / "c").mkdir()
    (config := tmp_path / "c/config.yaml").write_text("# mine\n")
    planned = plan(tmp_path, "geoip: g.dat\n", {"g.dat": Named(b"data", False)})
    with pytest.raises(RuntimeError), restoring.restored(planned, None, keep=True):
        assert config.read_text() == "geoip: g.dat\n"
        raise RuntimeError
    left = {path.name for path in config.parent.iterdir()} - {".turnout.lock"}  # Windows keeps it
    assert left == {config.name} and config.read_text() == "# mine\n"


def test_browsers_that_were_signed_in_are_not_signed_in_again(tmp_path):
    planned = plan(tmp_path, state={"web-sessions.json": b"{}", "favourites.json": b"{}"})
    assert [path.name for path in planned.entries] == ["favourites.json", "config.yaml"]
