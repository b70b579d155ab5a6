"""The reader of libsvm text, `LABEL INDEX:VALUE ...`, and of libffm's `FIELD:INDEX:VALUE`."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, repeat
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from scipy import sparse

from fmchurn.data.dataset import SparseBatch
from fmchurn.exceptions import DataError, InputError
from fmchurn.io.files import LIBSVM_SUFFIXES, TABLE_SUFFIXES, InputFile, translate_read_errors
from fmchurn.utils.resources import map_in_threads

BLOCK_BYTES = 4 << 20  # text that one thread parses at a time
HEAD_BYTES = 1 << 16  # leading text from which a file's format is inferred
MAX_INDEX = 2**31 - 2  # so that the feature count fits in int32
Validator = Callable[[SparseBatch], Any]  # raises `InputError` for rows that the caller rejects


def is_libsvm_file(file: InputFile) -> bool:
    """Return whether `file` is libsvm rather than a table, by its suffix or else its first row."""
    if file.suffix in TABLE_SUFFIXES + LIBSVM_SUFFIXES:
        return file.suffix in LIBSVM_SUFFIXES
    return bool(re.fullmatch(rb"[-+.\deE:]+(\s+\w+:\S+)+\s*", _read_head(file).split(b"\n")[0]))


def has_libsvm_labels(file: InputFile) -> bool:
    """Return whether the first row starts with a label rather than with an entry."""
    return not re.match(rb"\d+:", _read_head(file))


def read_libsvm(
    files: Sequence[InputFile],
    validate: Validator = len,
    *,
    is_labeled: bool = True,
    dtype: type = np.float32,
    shard: tuple[int, int] = (0, 1),
) -> Iterator[SparseBatch]:
    """Yield the rows block by block: shard i of n, for `shard=(i, n)`. Errors name the line."""

    def iter_jobs() -> Iterator[tuple[InputFile, bool, tuple[int, bytes]]]:
        for file in files:
            has_fields = bool(re.match(rb"[^:]*:[^\s:]*:", _read_head(file)))  # by the first entry
            yield from zip(repeat(file), repeat(has_fields), _iter_blocks(file, *shard))

    def parse_block(file: InputFile, has_fields: bool, block: tuple[int, bytes]) -> SparseBatch:
        def parse_text(text: bytes) -> SparseBatch:
            rows = parse_libsvm(text if is_labeled else _add_zero_labels(text), dtype, has_fields)
            validate(rows)
            return rows

        offset, text = block
        try:
            return parse_text(text)
        except InputError:
            line, error = _find_invalid_line(text.splitlines(keepends=True), parse_text)
            raise error.add_context(f"{file}, line {_count_lines(file, offset) + line}") from None

    if len(files) >= shard[1]:  # each shard gets entire files
        files, shard = files[shard[0] :: shard[1]], (0, 1)
    return map_in_threads(lambda job: parse_block(*job), iter_jobs())


def read_line_numbers(file: InputFile) -> np.ndarray:
    """Return each row's one-based line. A blank line is a row only in a file without labels."""
    skipped = (b"#", b"") if has_libsvm_labels(file) else (b"#",)
    lines = (line for _, text in _iter_blocks(file) for line in text.splitlines())
    is_row = (line.lstrip(b" \t" + BOM_UTF8)[:1] not in skipped for line in lines)
    return np.flatnonzero(np.fromiter(is_row, bool)) + 1


def make_index_validator(feature_count: int, hint: str) -> Validator:
    """Return a validator that rejects an index of `feature_count` or more, and suggests `hint`."""

    def validate_indices(rows: SparseBatch) -> None:
        if (max_index := rows.feature_count - 1) >= feature_count:
            raise DataError(f"index {max_index} is outside 0 to {feature_count - 1}; {hint}")

    return validate_indices


def parse_libsvm(text: bytes, dtype: type = np.float32, has_fields: bool = False) -> SparseBatch:
    """Return the rows of `text`, which consists of complete lines, with their indices sorted."""
    keys = ["field", "index"] if has_fields else ["index"]
    *fields, indices, values = _parse_tokens(text, keys, dtype)
    if not max(values.max(initial=0), -values.min(initial=0)) <= np.finfo(np.float32).max:
        raise DataError("a value is missing, nan, inf or beyond float32; correct or remove the row")
    is_entry, starts = indices >= 0, np.flatnonzero(indices < 0)  # each row starts with its label
    is_sorted = ((indices[1:] > indices[:-1]) | ~is_entry[1:]).all()
    labels, indices, values = values[starts], indices[is_entry], values[is_entry]
    offsets = np.append(starts - np.arange(len(starts)), len(indices)).astype(np.int32)
    feature_count = int(indices.max(initial=0)) + 1
    field_pairs = np.stack([indices, fields[0][is_entry]]) if has_fields else None
    if is_sorted and (values == 1).all():
        indices = indices.astype(np.min_scalar_type(feature_count))
        return SparseBatch(offsets, indices, None, feature_count, labels, fields=field_pairs)
    matrix = sparse.csr_array((values, indices, offsets), shape=(len(labels), feature_count))
    matrix.sort_indices()
    # Hashing can give two fields of a row the same index. Their values are then summed.
    if not (has_fields or matrix.has_canonical_format):
        raise DataError("an index is repeated; each index may occur only once in a row")
    return replace(SparseBatch.from_matrix(matrix, labels, dtype=dtype), fields=field_pairs)


def _add_zero_labels(text: bytes) -> bytes:
    """Prefix every line with a label. A blank line then becomes an all-zero row."""
    lines = text.removeprefix(BOM_UTF8).splitlines()
    return b"".join(b"0 %s\n" % line for line in lines if not line.lstrip().startswith(b"#"))


def _parse_tokens(text: bytes, keys: list[str], dtype: type) -> list[np.ndarray]:
    """Return an array, shape [token_count], for each of `keys` (-1 for a label) and the values.

    With one token per line and colons before each label, the text is a CSV that Arrow can parse.
    """
    form = f"LABEL {':'.join(keys).upper()}:VALUE ..."
    error = DataError(f"expected numbers in the form {form}, with indices from 0 to {MAX_INDEX}")
    text = b"\n" + _normalize_text(text).rstrip()
    marked = np.frombuffer(text.replace(b"\n", b"\n" + b":" * len(keys)), np.uint8)
    line_count = (len(marked) - len(text)) // len(keys)
    # Replace spaces with newlines. `bytes.translate` is slower, and does not release the GIL.
    data = marked - (marked == ord(" ")) * np.uint8(ord(" ") - ord("\n"))
    types = dict.fromkeys(keys, pa.int32()) | {"value": pa.from_numpy_dtype(dtype)}
    options = (
        pyarrow.csv.ReadOptions(column_names=[*types], use_threads=False, block_size=len(data)),
        pyarrow.csv.ParseOptions(delimiter=":", quote_char=False),
        pyarrow.csv.ConvertOptions(column_types=types, null_values=[""]),
    )
    try:
        table = pyarrow.csv.read_csv(pa.py_buffer(data), *options)
    except pa.ArrowInvalid:
        raise error from None
    if any(table[key].null_count != line_count for key in keys):
        raise error
    if table["value"].null_count:  # blank lines have neither an index nor a value
        table = table.filter(table["index"].is_valid().to_numpy() | table["value"].is_valid())
    arrays = [table[key].fill_null(-1).to_numpy() for key in keys]
    label_count = table["index"].null_count
    if any(np.count_nonzero(a < 0) != label_count or a.max(initial=0) > MAX_INDEX for a in arrays):
        raise error
    return [*arrays, table["value"].to_numpy()]


def _normalize_text(text: bytes) -> bytes:
    """Return `text` without comments, query IDs, tabs, commas, carriage returns and indentation."""
    text = text.removeprefix(BOM_UTF8)
    if b"\r" in text or b"\t" in text or b"," in text:
        text = text.translate(bytes.maketrans(b"\r\t,", b"\n  "))
    if b"#" in text:
        text = re.sub(rb"#.*", b"", text)
    if b"q" in text:
        text = re.sub(rb" qid:\d+(?!\S)", b"", text)
    return re.sub(rb"\n +", b"\n", text.lstrip())


def _read_head(file: InputFile) -> bytes:
    with translate_read_errors(file), file.open() as stream:
        return _normalize_text(stream.read(HEAD_BYTES))


def _iter_blocks(
    file: InputFile, shard_index: int = 0, shard_count: int = 1
) -> Iterator[tuple[int, bytes]]:
    """Yield (byte offset, complete lines). Shards are striped, so each samples the entire file."""
    size, file_size, offset = BLOCK_BYTES, file.size, 0
    if shard_count > 1:
        size = max(1, min(size, file_size // (64 * shard_count)))
    with translate_read_errors(file), file.open() as stream:
        for start in count(shard_index * size, shard_count * size):
            if start >= file_size and not file.is_gzipped:
                return
            if offset < start:  # skip other shards' stripes, up to the start of the next line
                offset = stream.seek(start - 1) + len(stream.readline())
            if offset >= start + size:  # one line covers the entire stripe
                continue
            if not (text := stream.read(start + size - offset)):
                return
            if not text.endswith(b"\n"):
                text += stream.readline()
            yield offset, text
            offset += len(text)


def _find_invalid_line(lines: list[bytes], parse: Callable[[bytes], Any]) -> tuple[int, InputError]:
    """Return the first one-based line that fails, and its error. Bisection needs no slow parser."""
    low, high = 0, len(lines)
    while True:
        middle = (low + high + 1) // 2
        try:
            parse(b"".join(lines[low:middle]))
            low = middle
        except InputError as error:
            if middle == low + 1:
                return middle, error
            high = middle


def _count_lines(file: InputFile, end_offset: int) -> int:
    with file.open() as stream:
        sizes = (min(BLOCK_BYTES, end_offset - i) for i in range(0, end_offset, BLOCK_BYTES))
        return sum(stream.read(size).count(b"\n") for size in sizes)
