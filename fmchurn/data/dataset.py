"""Compact sparse rows, and datasets of them that may be larger than memory."""

import math
import pickle
import tempfile
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from scipy import sparse

from fmchurn.data.labels import MAX_CLASS_COUNT, LabelMapping, format_number
from fmchurn.exceptions import DataError
from fmchurn.utils.filesystem import TEMPORARY_DIRECTORY_LABEL, translate_disk_full_error

SAMPLE_ROW_COUNT = 5000  # default sample size, which suffices for model inspection
BLOCK_ENTRY_COUNT = 1 << 20  # approximate entries in a block of `SparseBatch.iter_blocks`
MAX_IN_MEMORY_BYTES = 64 << 20  # size above which a `DiskBackedList` moves to disk
NO_FIELD = -1  # the field of a feature that occurs in no libffm entry


@dataclass(frozen=True)
class SparseBatch:
    """CSR rows. Row r has entries offsets[r]:offsets[r + 1]; non-zero ones have unique indices."""

    offsets: np.ndarray  # [row_count + 1]
    feature_indices: np.ndarray  # [entry_count], in the smallest sufficient integer type
    values: np.ndarray | None  # [entry_count]; None when all are 1
    feature_count: int
    labels: np.ndarray | None = None  # [row_count]
    weights: np.ndarray | None = None  # [row_count]
    fields: np.ndarray | None = None  # [2, pair_count]: libffm's feature indices and their fields

    @classmethod
    def from_matrix(
        cls,
        matrix: Any,
        labels: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        dtype: type = np.float32,
    ) -> SparseBatch:
        """Return the rows of a dense array or a SciPy sparse matrix, converted to `dtype`."""
        matrix = sparse.csr_array(matrix, dtype=dtype, copy=True)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        indices = matrix.indices.astype(np.min_scalar_type(matrix.shape[1]))
        values = None if (matrix.data == 1).all() else matrix.data
        labels, weights = (a if a is None else a.astype(dtype) for a in (labels, weights))
        return cls(matrix.indptr, indices, values, matrix.shape[1], labels, weights)

    def to_matrix(
        self, feature_count: int | None = None, dtype: type = np.float32
    ) -> sparse.csr_array:
        """Return a copy as a matrix of shape [row_count, feature_count or self.feature_count]."""
        values: np.ndarray = self.values_or_ones.astype(dtype, copy=self.values is not None)
        arrays = (values, self.feature_indices.astype(self.offsets.dtype), self.offsets.copy())
        return sparse.csr_array(arrays, shape=(len(self), feature_count or self.feature_count))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    @property
    def weights_or_ones(self) -> np.ndarray:
        return np.ones(len(self)) if self.weights is None else self.weights

    @property
    def values_or_ones(self) -> np.ndarray:
        entry_count = len(self.feature_indices)
        return np.ones(entry_count, np.float32) if self.values is None else self.values

    def take(self, rows: np.ndarray) -> SparseBatch:
        """Return the rows at the indices `rows`, in that order."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return self._select_rows(rows, concatenate_ranges(starts, lengths), lengths)

    def filter_rows(self, mask: np.ndarray) -> SparseBatch:
        """Return the rows that `mask`, shape [row_count], selects, in less memory than `take`."""
        lengths = self.lengths
        return self._select_rows(mask, np.repeat(mask, lengths), lengths[mask])

    def _select_rows(self, rows: np.ndarray, entries: np.ndarray, sizes: np.ndarray) -> SparseBatch:
        offsets, indices = np.append(0, sizes.cumsum()), self.feature_indices[entries]
        values = None if self.values is None else self.values[entries]
        labels, weights = (a if a is None else a[rows] for a in (self.labels, self.weights))
        return SparseBatch(offsets, indices, values, self.feature_count, labels, weights)

    def iter_blocks(self) -> Iterator[SparseBatch]:
        """Yield all the rows, in blocks that are small enough to convert to matrices."""
        block_count = math.ceil((len(self.feature_indices) + len(self)) / BLOCK_ENTRY_COUNT)
        return map(self.take, np.array_split(np.arange(len(self)), min(block_count, len(self))))

    def sample(self, row_count: int = SAMPLE_ROW_COUNT) -> SparseBatch:
        """Return a random sample, with a fixed seed, of at most `row_count` rows."""
        return self.take(np.random.default_rng(0).permutation(len(self))[:row_count])

    def compute_feature_means(self, power: int = 1) -> np.ndarray:
        """Return each feature's weighted mean of value ** `power`, shape [feature_count]."""
        sums = (rows.compute_feature_sums(self.feature_count, power) for rows in self.iter_blocks())
        return sum(sums, np.zeros(self.feature_count)) / self.total_weight

    def compute_feature_sums(self, feature_count: int, power: int = 1) -> np.ndarray:
        """Return each feature's weighted sum of value ** `power`, shape [feature_count]."""
        terms = None if self.values is None else self.values**power
        if self.weights is not None:
            weights = np.repeat(self.weights.astype(np.float64), self.lengths)
            terms = weights if terms is None else weights * terms
        return np.bincount(self.feature_indices, terms, feature_count)[:feature_count]


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of each range(start, start + length), shape [sum(lengths)]."""
    indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def subtract_offset(x: Any, offset: np.ndarray | None) -> Any:
    """Return x [row_count, n] - offset [n]. A sparse `x` stays sparse where the offset is 0."""
    if offset is None:
        return x
    if not sparse.issparse(x):
        return x - offset
    return x - sparse.csr_array(np.ones((x.shape[0], 1))) @ sparse.csr_array(offset[None])


def allocate_aligned(shape: tuple[int, ...], dtype: npt.DTypeLike) -> np.ndarray:
    """Return an uninitialized array aligned to 64 bytes, which TensorFlow uses without a copy."""
    return np.ndarray(shape, dtype, pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize))


class DiskBackedList[T]:
    """An append-only list that spills to an anonymous file, which no other process can read."""

    def __init__(self, directory: Path | None = None) -> None:
        path = str(directory) if directory else None
        self._file = tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=path)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._location = path or TEMPORARY_DIRECTORY_LABEL
        self._extents: list[tuple[int, list[int]]] = []  # each item's offset and buffer sizes
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._extents)

    def __getitem__(self, index: int) -> T:
        offset, sizes = self._extents[index]
        buffers = [allocate_aligned((size,), np.uint8).data for size in sizes]
        with self._lock:
            self._file.seek(offset)
            for buffer in buffers:
                self._file.readinto(buffer)
        return pickle.loads(buffers[0], buffers=buffers[1:])

    def append(self, item: T) -> None:
        """Store a pickled copy of `item`."""
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(item, protocol=5, buffer_callback=arrays.append)
        buffers = [memoryview(pickled), *(array.raw() for array in arrays)]
        with self._lock, translate_disk_full_error(self._location):
            offset = self._file.seek(0, 2)
            self._extents.append((offset, [self._file.write(buffer) for buffer in buffers]))


class Dataset:
    """Batches of rows, and their statistics. Iteration encodes their labels if `labels` is set."""

    def __init__(self, batches: Iterable[SparseBatch], directory: Path | None = None) -> None:
        self.temporary_directory = directory
        self._batches: DiskBackedList[SparseBatch] = DiskBackedList(directory)
        self.labels: LabelMapping | None = None
        self.row_count = self.feature_count = self.checksum = 0
        self.is_binary = True  # whether every value is 1
        self.has_fields = False  # whether any row came from libffm
        self.length_counts: Counter[int] = Counter()  # entries in a row -> row count
        self.label_counts: Counter[str] = Counter()  # label as written -> row count
        for batch in filter(len, batches):
            self._batches.append(batch)
            self.row_count += len(batch)
            self.feature_count = max(self.feature_count, batch.feature_count)
            self.is_binary &= batch.values is None
            self.has_fields |= batch.fields is not None
            lengths, counts = np.unique(batch.lengths, return_counts=True)
            self.length_counts.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
            if batch.labels is not None and len(self.label_counts) < MAX_CLASS_COUNT:
                labels, counts = np.unique(batch.labels, return_counts=True)
                names = map(format_number, labels[:MAX_CLASS_COUNT])
                self.label_counts.update(dict(zip(names, counts.tolist(), strict=False)))
            for array in (batch.offsets, batch.feature_indices, batch.values, batch.labels):
                if array is not None:
                    self.checksum = zlib.crc32(np.ascontiguousarray(array).data, self.checksum)

    def __iter__(self) -> Iterator[SparseBatch]:
        for index in range(len(self._batches)):
            batch = self._batches[index]
            if self.labels and batch.labels is not None:
                batch = replace(batch, labels=self.labels.encode_numeric_labels(batch.labels))
            yield batch

    def get_targets(self) -> np.ndarray:
        """Return the encoded labels, shape [row_count]."""
        return np.concatenate([np.asarray(batch.labels) for batch in self])

    def sample(self, row_count: int = SAMPLE_ROW_COUNT) -> SparseBatch:
        """Return about `row_count` rows, without labels, drawn proportionally from each batch."""
        samples = (batch.sample(-(-row_count * len(batch) // self.row_count)) for batch in self)
        matrices = [sample.to_matrix(self.feature_count) for sample in samples]
        return SparseBatch.from_matrix(sparse.vstack(matrices))

    def find_used_features(self, feature_count: int) -> np.ndarray:
        """Return a mask, shape [feature_count], of the features that occur in any row."""
        is_used = np.zeros(feature_count, bool)
        for batch in self:
            is_used[batch.feature_indices.astype(np.intp)] = True  # other index types are slower
        return is_used

    def compute_feature_means(self, feature_count: int) -> np.ndarray:
        """Return each feature's mean value, shape [feature_count]."""
        sums = (batch.compute_feature_sums(feature_count) for batch in self)
        return sum(sums, np.zeros(feature_count)) / self.row_count


def find_feature_fields(data: Dataset, feature_count: int, source: str) -> np.ndarray:
    """Return each feature's libffm field, shape [feature_count]: the last, if hashes collide."""
    feature_fields = np.full(feature_count, NO_FIELD, np.int32)
    lowest_pairs: set[tuple[int, int]] = set()  # (index, field), for indices 0 and 1
    for batch in data:
        if batch.fields is not None:
            indices, fields = batch.fields
            feature_fields[indices] = fields
            lowest_pairs |= set(map(tuple, np.unique(batch.fields[:, indices <= 1], axis=1).T))
    field_count = len(np.unique(feature_fields[feature_fields != NO_FIELD]))
    for index, count in Counter(index for index, _ in lowest_pairs).items():
        if count >= max(field_count, 2):
            message = f"{source}: every field has an index {index}, so they would share weights"
            raise DataError(f"{message}; number the features across all fields, not within each")
    return feature_fields
