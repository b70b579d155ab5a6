"""Atomic writes of files and directories, so that a killed process leaves no partial output."""

import errno
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import IO

from fmchurn.exceptions import DiskFullError, InputError, ResourceError

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
TEMPORARY_DIRECTORY_LABEL = "the temporary directory (TMPDIR)"
MAX_BUFFERED_OUTPUT_BYTES = 32 << 20  # larger output for a stream is buffered on disk
_partial_paths: set[Path] = set()


def expand_local_path(name: str | Path) -> str:
    """Return the path with `~` expanded. Reject a URL, which would be taken for a local path."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(name)):
        raise ResourceError(f"{name} is a URL; only local paths work, so copy or mount it first")
    return os.path.expanduser(name)


def find_writable_parent(directory: Path, hint: str, may_be_full: bool = False) -> Path:
    """Return the nearest existing directory at or above `directory`, after a test write to it."""
    parent = next(filter(os.path.lexists, [directory, *directory.absolute().parents]))
    try:
        with _create_partial_path(parent) as probe:
            probe.write_bytes(b"?")
    except OSError as error:
        if not (may_be_full and error.errno in DISK_FULL_ERRNOS):
            message = f"{directory}: cannot write there ({error.strerror}); {hint}"
            raise ResourceError(message) from None
    return parent


@contextmanager
def translate_disk_full_error(location: object) -> Iterator[None]:
    """Raise a `DiskFullError` that names `location`, in place of the OS's or TensorFlow's error."""
    try:
        yield
    except Exception as error:
        for cause in map(os.strerror, DISK_FULL_ERRNOS):
            if cause in str(error) and not isinstance(error, DiskFullError | InputError):
                message = f"{location}: cannot write there ({cause}); free some space"
                raise DiskFullError(message) from None
        raise


@contextmanager
def open_atomic(path: Path, *, sources: Sequence[Path] = ()) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` if the block succeeds. `path` must not be in `sources`."""
    hint = "specify another output file"
    if path.is_file() and any(source.exists() and path.samefile(source) for source in sources):
        raise ResourceError(f"{path} is also an input; {hint}")
    if path.is_dir():
        raise ResourceError(f"{path} is a directory; specify an output file")
    with translate_disk_full_error(path):
        if (descriptor := get_file_descriptor(path)) is not None:
            # Opening such a path again would truncate the file that it is redirected to.
            with open(descriptor, "wb", closefd=False) as stream, _buffer_output(stream) as file:
                yield file
        elif path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
            with open(path, "wb") as file:
                yield file
        else:
            path = path.resolve()
            find_writable_parent(path.parent, hint, may_be_full=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            with _create_partial_path(path.parent) as partial_path:
                with open(partial_path, "wb") as file:
                    if path.exists():
                        shutil.copymode(path, partial_path)  # a private file stays private
                    yield file
                partial_path.replace(path)


def open_output(name: str | None, sources: Sequence[Path]) -> AbstractContextManager[IO[bytes]]:
    """Open the file `name`, or standard output. Nothing is written unless the block succeeds."""
    return open_atomic(Path(name), sources=sources) if name else _buffer_output(sys.stdout.buffer)


def create_backup(path: Path) -> Path:
    """Copy the file to the first unused path of the form `NAME.1.bak`, and return that path."""
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup = next(candidate for candidate in candidates if not os.path.lexists(candidate))
    with open_atomic(backup) as file:
        shutil.copymode(path, file.name)
        file.write(path.read_bytes())
    return backup


def get_file_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` denotes, such as 1 for /dev/stdout, or None."""
    while path.exists():
        if path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def list_numbered_directories(parent: Path) -> list[Path]:
    """Return the children of `parent` whose names are integers, in ascending order."""
    children = parent.iterdir() if parent.is_dir() else []
    return sorted((c for c in children if c.name.isdecimal()), key=lambda c: int(c.name))


def create_numbered_directory(parent: Path, write_contents: Callable[[Path], object]) -> Path:
    """Write a hidden directory, rename it to the next unused number, and return its path."""
    with _create_partial_path(parent) as partial_path:
        partial_path.mkdir(parents=True)
        write_contents(partial_path)
        while True:
            existing = list_numbered_directories(parent)
            directory = parent / str(int(existing[-1].name) + 1 if existing else 1)
            try:
                return partial_path.rename(directory)
            except OSError:
                if not directory.exists():  # otherwise another process has just used this number
                    raise


def remove_partial_files() -> None:
    """Remove the output of all unfinished writes. Call it before exiting without cleanup."""
    for path in list(_partial_paths):
        _remove_partial_path(path)


@contextmanager
def _buffer_output(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.SpooledTemporaryFile(MAX_BUFFERED_OUTPUT_BYTES) as file:
        with translate_disk_full_error(TEMPORARY_DIRECTORY_LABEL):
            yield file
            file.seek(0)
        shutil.copyfileobj(file, stream)


@contextmanager
def _create_partial_path(directory: Path) -> Iterator[Path]:
    """Yield an unused hidden path, and afterwards remove anything that is still at it."""
    _partial_paths.add(path := directory / f".partial-{uuid.uuid4().hex}")
    try:
        yield path
    finally:
        _remove_partial_path(path)


def _remove_partial_path(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
    _partial_paths.discard(path)
