import errno
import os
import stat

import pytest

from mlx_cot.runtime.files import open_atomic, write_atomic


@pytest.fixture
def path(tmp_path):
    path = tmp_path / ("n" * 255)  # the maximum name length, which the temporary name must not extend
    path.write_bytes(b"old")
    return path


def test_replacement_is_visible_only_when_complete_and_keeps_permissions(path):
    path.chmod(0o640)
    with open_atomic(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o640)
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_exception_keeps_previous_content_and_removes_temporary_file(path, error):
    with pytest.raises(type(error)) as raised, open_atomic(path):
        raise error
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"old", [path])
    if isinstance(error, OSError):
        assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(path))


def test_errors_name_the_destination_unless_another_file_caused_them(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        write_atomic(tmp_path / "missing" / "output", b"")
    assert raised.value.filename == str(tmp_path / "missing" / "output")
    with pytest.raises(FileNotFoundError) as raised, open_atomic(tmp_path / "output"):
        (tmp_path / "input").read_bytes()
    assert raised.value.filename == str(tmp_path / "input")


def test_file_created_during_the_write_is_kept_without_overwrite(tmp_path):
    path = tmp_path / "output"
    with pytest.raises(FileExistsError), open_atomic(path, overwrite=False):
        path.write_bytes(b"other")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"other", [path])


@pytest.mark.parametrize(("follow_symlinks", "expected"), [(True, b"new"), (False, b"old")])
def test_symbolic_link_is_followed_or_replaced(path, follow_symlinks, expected):
    link = path.with_name("link")
    link.symlink_to(path)
    write_atomic(link, b"new", follow_symlinks=follow_symlinks)
    assert (link.read_bytes(), path.read_bytes(), link.is_symlink()) == (b"new", expected, follow_symlinks)


def test_write_protected_file_is_kept(path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with pytest.raises(PermissionError):
        write_atomic(path, b"new")
    assert path.read_bytes() == b"old"


def test_pipe_is_written_directly(tmp_path):
    path = tmp_path / "pipe"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomic(path, b"new")
        assert (reader.read(), path.is_fifo()) == (b"new", True)
