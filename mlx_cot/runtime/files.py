"""File I/O: atomic writes of files and directories, and text and JSON readers whose errors name the file.

After an atomic write, the destination holds either its previous content or the complete new content.
"""

import errno
import io
import json
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from mlx_cot.errors import DataError

STANDARD_STREAM = Path("-")
_MAX_DIRECTORY_ATTEMPTS = 20


def write_atomic(path: Path, content: bytes, *, overwrite: bool = True, follow_symlinks: bool = True) -> None:
    """Write `content` to `path` with `open_atomic`."""
    with open_atomic(path, overwrite=overwrite, follow_symlinks=follow_symlinks) as file:
        file.write(content)


def write_files_atomic(chunks_by_path: Mapping[Path, Iterable[bytes]], *, overwrite: bool = True) -> None:
    """Write files that belong together. No destination changes until all content is on disk."""
    with ExitStack() as rollback, ExitStack() as pending_files:
        for path, chunks in chunks_by_path.items():
            file = pending_files.enter_context(open_atomic(path))
            file.writelines(chunks)
            _sync_file(file)
        if not overwrite:
            for path in chunks_by_path:
                _reserve_path(path, rollback)
        pending_files.close()
        rollback.pop_all()


@contextmanager
def open_atomic(path: Path, *, overwrite: bool = True, follow_symlinks: bool = True) -> Iterator[BinaryIO]:
    """Yield a binary temporary file that replaces `path` when the block exits without an exception.

    Other hard links keep the previous content. A device or a pipe, such as /dev/stdout, is written directly.

    Args:
        overwrite: If false, raise `FileExistsError` when `path` exists at the end of the block.
        follow_symlinks: If true, replace the target of a symbolic link, and keep its permission bits and its write
            protection. If false, replace the directory entry with a new file.
    """
    with attach_filename(path):
        if overwrite and path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        destination = Path(os.path.realpath(path)) if follow_symlinks and overwrite else path
        is_replacement = overwrite and follow_symlinks and destination.is_file()
        if is_replacement and not os.access(destination, os.W_OK):  # a rename would ignore the write protection
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        temporary_path = destination.with_name(_create_temporary_name())
        with attach_filename(path, temporary_path), ExitStack() as rollback:
            with temporary_path.open("x+b") as file:
                rollback.callback(temporary_path.unlink, missing_ok=True)
                if is_replacement and destination.stat().st_mode != temporary_path.stat().st_mode:
                    shutil.copymode(destination, temporary_path)
                yield file
                _sync_file(file)
            if not overwrite:
                _reserve_path(destination, rollback)
            temporary_path.replace(destination)
            rollback.pop_all()


@contextmanager
def open_staged(path: Path, overwrite: bool) -> Iterator[BinaryIO]:
    """Like `open_atomic`, for a long block: the temporary file has no name, so a killed process leaves nothing."""
    is_device = path.exists() and not path.is_file()
    with attach_filename(path), tempfile.TemporaryFile(dir=None if is_device else path.parent) as staged:
        yield staged
        staged.seek(0)
        with open_atomic(path, overwrite=overwrite) as file:
            shutil.copyfileobj(staged, file)


def validate_output_paths(paths: Sequence[Path], input_paths: Iterable[Path], overwrite: bool) -> None:
    """Raise unless each of `paths` can be written without losing data. "-" is standard output."""
    if len({path if path == STANDARD_STREAM else path.resolve() for path in paths}) < len(paths):
        raise ValueError("two outputs are the same path: use different paths")
    inputs = [path.expanduser() for path in input_paths if path.expanduser().exists()]
    for path in paths:
        if path == STANDARD_STREAM:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: pass a file path in an existing directory")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: choose another name, or add --overwrite")
        if path.exists() and any(map(path.samefile, inputs)):
            raise ValueError(f"{path} is an input file: choose another output path")


@contextmanager
def create_directory_atomic(directory: Path, temporary_name: str | None = None) -> Iterator[Path]:
    """Yield an empty temporary directory, then flush it to disk and rename it to `directory`.

    Args:
        directory: The destination, which must be absent or empty.
        temporary_name: A fixed name for the temporary sibling, so that the remains of a killed process are deleted.
            It requires a single writer. The default is a random name.
    """
    temporary_directory = directory.with_name(temporary_name or _create_temporary_name())
    delete_directory(temporary_directory)
    try:
        temporary_directory.mkdir()
        yield temporary_directory
        for path in (*temporary_directory.rglob("*"), temporary_directory):
            _sync_path(path)
        temporary_directory.rename(directory)
        _sync_path(directory.parent)
    finally:
        delete_directory(temporary_directory)


def delete_directory(path: Path) -> None:
    """Delete a directory tree if it exists. A symbolic link is deleted, not followed."""
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)


def delete_directory_atomic(directory: Path, temporary_name: str) -> None:
    """Rename `directory` to `temporary_name` and delete it, so that an interruption leaves nothing under its name."""
    delete_directory(directory.rename(directory.with_name(temporary_name)))


@contextmanager
def attach_filename(path: Path, temporary_path: Path | None = None) -> Iterator[None]:
    """Report `path` in a system error that has no filename, as from a failed `write`, or has `temporary_path`."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary_path and str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def read_text(path: Path, *, kind: str = "unreadable") -> str:
    """Return the content of a UTF-8 file without its byte order mark. On failure, raise a `DataError` of `kind`."""
    try:
        return decode_text(path.read_bytes(), str(path), kind=kind)
    except OSError as error:
        raise DataError(f"cannot be read as UTF-8 text: {error}", file=str(path), kind=kind) from error


def decode_text(content: bytes, name: str, *, kind: str) -> str:
    """Decode `content`, which was read from the file `name`, as `read_text` does."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise DataError(f"cannot be read as UTF-8 text: {error}", file=name, kind=kind) from error


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raises FileNotFoundError or ValueError."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path.parent} has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} ({error})") from error
    if not isinstance(fields, dict):
        raise ValueError(f"cannot read {path}: it does not hold a JSON object")
    return fields


def run_in_directory[Result](directory: Path, action: Callable[[], Result]) -> Result:
    """Create `directory` and call `action`. Retry if another process deletes the directory in between."""

    def run_once() -> Result:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)  # private, because it holds transcripts
        return action()

    for _ in range(_MAX_DIRECTORY_ATTEMPTS - 1):
        with suppress(FileNotFoundError, FileExistsError):  # mkdir raises the latter on a concurrent deletion
            return run_once()
    return run_once()


def _create_temporary_name() -> str:
    return f".partial-{secrets.token_hex(8)}"


def _sync_file(file: BinaryIO) -> None:
    file.flush()
    if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        os.fsync(file.fileno())


def _reserve_path(path: Path, rollback: ExitStack) -> None:
    """Create `path` exclusively, which also works on file systems without hard links."""
    path.touch(exist_ok=False)
    rollback.callback(path.unlink)


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
