import os

import pytest

from turnout.storage.trust import untrusted


@pytest.fixture
def file(tmp_path):
    (tmp_path / "folder").mkdir(0o755)
    (tmp_path / "folder/file").touch(0o644)
    return tmp_path / "folder/file"


def test_only_what_others_can_write_is_named(file):
    assert untrusted([file, file.with_name("missing")]) == []
    file.chmod(0o664)
    assert untrusted([file]) == [f"{file} can be written by its group"]


def test_a_link_is_followed_through_its_folders(file, tmp_path):
    (tmp_path / "link").symlink_to("folder/../folder/file")
    file.parent.chmod(0o777)
    assert untrusted([tmp_path / "link"]) == [f"{file.parent} can be written by anyone"]


def test_a_sticky_folder_protects_only_what_exists_in_it(file):
    file.parent.chmod(0o1777)
    assert untrusted([file]) == []
    assert "others can create it" in untrusted([file.with_name("missing")])[0]
    assert untrusted([file, file.parent]) == [f"{file.parent} can be written by anyone"]


def test_a_loop_of_links_ends(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    assert "loop of links" in untrusted([tmp_path / "loop"])[0]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_owner_is_named(file):
    os.chown(file.parent, 4321, 0)
    assert untrusted([file]) == [f"{file.parent} belongs to user 4321, not to root"]
