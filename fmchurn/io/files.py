"""Resolve a file name, directory, glob, archive or pipe to the input files that it denotes.

Every file is either returned, known not to be data, or reported as an error.
"""

import filecmp
import glob
import gzip
import io
import mmap
import os
import re
import select
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import pyarrow as pa

from fmchurn.exceptions import DataError, InputError

PARQUET_SUFFIXES = (".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *PARQUET_SUFFIXES, *WORKBOOK_SUFFIXES)
LIBSVM_SUFFIXES = (".svm", ".libsvm", ".ffm", ".libffm")
GZIP_SUFFIXES = (".gz", ".gzip")  # streamed; other formats are decompressed to a temporary file
COMPRESSION_MODULES = {".bz2": "bz2", ".xz": "lzma", ".zst": "compression.zstd"}
PIPE_TIMEOUT_SECONDS = 5  # maximum wait for a writer to open a named pipe
# Hidden files, Excel's lock files, and the markers that Spark, Hadoop and macOS write.
MARKER_NAME = re.compile(
    r"\..*|~\$.*|__MACOSX|.*_\$folder\$|Thumbs\.db|desktop\.ini"
    r"|_(SUCCESS|temporary|logs|(common_|spark_)?metadata|(started|committed)_\w+)"
)
DOCUMENTATION_NAME = re.compile(
    r"(?i)(readme|licen[cs]e|notes?|changelog|manifest|schema|metadata)(\.(txt|json|xml))?"
    r"|.*\.(md|rst|pdf|html?|docx?|png|jpe?g|svg|log|py|ipynb|r|sh|sql|ya?ml|toml|crc|md5|sha256)"
)
# These formats retain files whose rows were deleted or updated. Each glob identifies a table root.
VERSIONED_TABLE_GLOBS = {
    "a Delta": "_delta_log",
    "a Hudi": ".hoodie",
    "an Iceberg": "metadata/*.metadata.json",
}


@dataclass(frozen=True)
class InputFile:
    """Input bytes that can be read any number of times."""

    name: str  # for messages; its suffix gives the format
    path: Path  # of the file, or of the archive, compressed file or pipe that it came from
    buffer: pa.Buffer | None = None  # the extracted bytes, in those three cases
    partition: dict[str, str] = field(default_factory=dict)  # from directories such as plan=gold/

    def __str__(self) -> str:
        return self.name

    @property
    def content(self) -> Path | pa.Buffer:
        return self.path if self.buffer is None else self.buffer

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.buffer is None else self.buffer.size

    @property
    def suffix(self) -> str:
        """The suffix of the data format, such as `.csv` for `rows.CSV.gz`."""
        path = Path(self.name.lower())
        if path.suffix in (*GZIP_SUFFIXES, *COMPRESSION_MODULES):
            path = path.with_suffix("")
        return ".parquet" if self._is_parquet else path.suffix

    @property
    def is_gzipped(self) -> bool:
        return self.name.lower().endswith(GZIP_SUFFIXES) and not self._is_parquet

    @cached_property
    def _is_parquet(self) -> bool:
        # Names are unreliable: Hive writes `000000_0`, and pandas `x.parquet.gzip`.
        with pa.input_stream(self.content, compression=None) as stream:
            return self.size > 8 and stream.read(4) == b"PAR1" == stream.read_at(4, self.size - 4)

    def estimate_uncompressed_size(self) -> float:
        """Return the size in bytes. For gzip, extrapolate it from the first 256 KiB."""
        if not self.is_gzipped:
            return self.size
        head = pa.input_stream(self.content, compression=None).read(1 << 18)
        decompressor = zlib.decompressobj(wbits=31)
        output_size = len(decompressor.decompress(head))
        return self.size * output_size / (len(head) - len(decompressor.unused_data))

    @contextmanager
    def open(self) -> Iterator[Any]:
        """Yield a seekable binary stream of the uncompressed bytes."""
        with io.BufferedReader(pa.input_stream(self.content, compression=None)) as stream:
            yield gzip.open(stream) if self.is_gzipped else stream  # noqa: SIM115


def resolve_input_files(pattern: str) -> list[InputFile]:
    """Return the data files of a file name, directory or glob, sorted. `-` is standard input."""
    if pattern == "-":
        stdin = getattr(sys.stdin, "buffer", None)
        return [_copy_stream("standard input", Path("/dev/stdin"), stdin)]
    paths = _list_data_paths(pattern)
    files = [replace(_load_file(path), partition=_parse_partition(path, pattern)) for path in paths]
    # Spark writes a zero-byte file for an empty part. Only a glob may mix formats.
    known = TABLE_SUFFIXES + LIBSVM_SUFFIXES
    by_format = {file.suffix if file.suffix in known else "": file for file in files if file.size}
    if len(by_format) > 1 and Path(pattern).is_dir():
        hint = "specify one file, or a glob such as '*.csv'"
        if "" in by_format:
            raise DataError(f"{by_format['']} has an unknown format; move it, or {hint}")
        raise DataError(f"{pattern} contains {' and '.join(sorted(by_format))} files; {hint}")
    return files


def exclude_test_files(
    files: Sequence[InputFile], test_files: Sequence[InputFile]
) -> list[InputFile]:
    """Return the `files` that are neither one of `test_files` nor a byte-for-byte copy of one."""
    return [
        file
        for file in files
        if not any(filecmp.cmp(file.path, test.path, shallow=False) for test in test_files)
    ]


@contextmanager
def translate_read_errors(file: InputFile | Path) -> Iterator[None]:
    """Convert any exception that a library raises for a corrupt file into a `DataError`."""
    try:
        yield
    except InputError, MemoryError, KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:  # a panic in a Rust library is not an `Exception`
        cause = f"{type(error).__name__}: {error}"[:200]
        raise DataError(f"{file} cannot be read ({cause}); save or copy it again") from error


def _list_data_paths(pattern: str) -> list[Path]:
    root = Path(pattern)
    if root.exists() and not root.is_dir():
        return [root]
    matches = [root] if root.exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not matches:
        raise DataError(f"{pattern}: no such file; check the name and the working directory")
    paths = [path for match in matches for path in _iter_files(match)]
    _reject_versioned_tables(paths)
    # Of several paths to one file, use that with the fewest links: it has the partition names.
    by_target: dict[Path, Path] = {}
    for path in sorted(paths, key=lambda path: sum(map(os.path.islink, [path, *path.parents]))):
        if not any(map(MARKER_NAME.fullmatch, _get_matched_names(path, pattern))):
            by_target.setdefault(path.resolve(), path)
    if not (paths := _exclude_documentation(sorted(by_target.values(), key=str))):
        raise DataError(f"{pattern} has no data files; specify a file")
    for path in paths:
        names = _get_matched_names(path.parent, pattern)
        if any(name.startswith("_") and "=" not in name for name in names):
            raise DataError(
                f"{path} is in a directory whose name starts with _, which Spark would skip; "
                "rename it if it is data, and otherwise move it"
            )
    return paths


def _iter_files(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follow symbolic links, except those that lead back to a directory in `ancestors`."""
    if not path.exists():
        raise DataError(f"{path} is a broken symbolic link; restore its target, or remove it")
    if not path.is_dir():
        yield path
    elif (target := path.resolve()) not in ancestors:
        for child in path.iterdir():
            if not MARKER_NAME.fullmatch(child.name):
                yield from _iter_files(child, (*ancestors, target))


def _reject_versioned_tables(paths: Sequence[Path]) -> None:
    for directory in sorted({parent for path in paths for parent in path.resolve().parents}):
        for table_format, marker in VERSIONED_TABLE_GLOBS.items():
            if next(directory.glob(marker), None):
                message = "whose files include superseded rows; export it as Parquet or CSV"
                raise DataError(f"{directory} is {table_format} table, {message}")


def _get_matched_names(path: Path, pattern: str) -> list[str]:
    """Return the components of `path` that are not literal components of `pattern`."""
    return [name for name in path.parts if name not in Path(pattern).parts]


def _exclude_documentation[P: PurePath](paths: list[P]) -> list[P]:
    """Return `paths` without README files and the like, unless no other path remains."""
    return [path for path in paths if not DOCUMENTATION_NAME.fullmatch(path.name)] or paths


def _parse_partition(path: Path, pattern: str) -> dict[str, str]:
    """Return the column values of the Hive-style `NAME=VALUE` directories below `pattern`."""
    names = _get_matched_names(path.parent, pattern)
    pairs = [unquote(name).split("=", 1) for name in names if "=" in name]
    return {name: value.replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}


def _load_file(path: Path) -> InputFile:
    if path.is_char_device():
        raise DataError(f"{path} is a device; specify a file or a pipe")
    if path.is_fifo():
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            select.select([pipe], [], [], PIPE_TIMEOUT_SECONDS)
            os.set_blocking(pipe.fileno(), True)  # if it has no writer by now, it reads as empty
            return _copy_stream(str(path), path, pipe)
    if module_name := COMPRESSION_MODULES.get(path.suffix.lower()):
        with translate_read_errors(path), import_module(module_name).open(path) as stream:
            return _copy_stream(str(path), path, stream)
    return _extract_zip(path) if path.suffix.lower() == ".zip" else InputFile(str(path), path)


def _extract_zip(path: Path) -> InputFile:
    with translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = {PurePosixPath(m.filename): m for m in archive.infolist() if not m.is_dir()}
        names = [name for name in members if not any(map(MARKER_NAME.fullmatch, name.parts))]
        if len(names := _exclude_documentation(names)) != 1:
            raise DataError(f"{path} contains {len(names)} files, expected 1; extract it first")
        with archive.open(members[names[0]]) as stream:
            return _copy_stream(f"{path}/{names[0]}", path, stream)


def _copy_stream(name: str, path: Path, stream: IO[bytes] | None) -> InputFile:
    """Copy to a memory-mapped anonymous file, which cannot outlive the process."""
    if stream is None or stream.isatty():
        raise DataError(f"nothing is piped to {name}; specify a file or a pipe")
    with tempfile.TemporaryFile() as file:
        shutil.copyfileobj(stream, file)
        file.flush()
        if not file.tell():
            raise DataError(f"{name} is empty; check that it is the right file")
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return InputFile(name, path, pa.py_buffer(memory))
