"""Replacing regular files atomically, and writing to special files."""

import os
import stat
import sys

import pytest

from fastsep.io.atomic_write import check_writable_path, open_atomically

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="requires POSIX files")


def write_bytes(path, content):
    check_writable_path(path)
    with open_atomically(path) as file:
        file.write(b"?" * len(content))
        file.seek(0)
        file.write(content)


def test_replacing_a_file_keeps_its_owner_mode_and_symbolic_links(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(0o640)
    os.utime(path, (0, 0))
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    (tmp_path / "link").symlink_to(path)
    write_bytes(tmp_path / "link", b"new")
    status = path.stat()
    assert path.read_bytes() == b"new"
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o640)
    assert status.st_mtime > 0
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_a_named_pipe_receives_the_content(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_bytes(tmp_path / "pipe", b"content")
        assert reader.read() == b"content"
    assert (tmp_path / "pipe").is_fifo()


def test_a_device_receives_the_content():
    master_descriptor, slave_descriptor = os.openpty()
    with open(master_descriptor, "rb", 0) as master, open(slave_descriptor, "rb", 0) as slave:
        write_bytes(os.ttyname(slave.fileno()), b"content")
        assert master.read(7) == b"content"


@pytest.mark.parametrize(("name", "cause"), [(".", "is a directory"), ("a/b", "does not exist"), ("a" * 300, "long")])
def test_an_invalid_path_is_refused_with_its_cause(name, cause, tmp_path):
    with pytest.raises(OSError, match=cause):
        check_writable_path(tmp_path / name)
    assert not os.listdir(tmp_path)
