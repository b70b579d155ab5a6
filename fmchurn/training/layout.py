"""Packing sparse rows into the fixed-shape arrays that a compiled loop takes.

Entries are stored in segments of length L, padded with id n and value 0. If rows differ in length,
each takes as many segments as it needs, so that a long row does not widen the others.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmchurn.data.dataset import Dataset, SparseBatch, allocate_aligned, concatenate_ranges
from fmchurn.settings import Settings

SEGMENT_COST = 2  # of adding a segment to its row, relative to the cost of one entry
MIN_DENSE_FRACTION = 0.5  # from this density, a matrix product is faster than lookups
MAX_GROUP_COLUMNS = 32  # in a feature cross; only columns that have one value can reach it
MAX_CHUNK_ENTRIES = 1 << 21  # bounds the number of steps in a chunk

# "ids" [segments, L] and "labels" [rows]. Where needed, "values" [segments, L], "weights" [rows],
# and "offsets" [rows + 1]: each row's first segment. Dense data has "x" [rows, n] and no segments.
type PackedRows = dict[str, np.ndarray]
# S steps of B rows in M segments. The keys are also the names of the graph's placeholders.
#   labels, weights   [S, B]
#   ids, values       [S, L, M]; dense data has "x" [S, B, n] instead
#   rows              [S, M]: each segment's row, if the rows are ragged
#   features          [S, U]: row-wise, each batch's unique features, which "ids" then indexes
type Chunk = dict[str, np.ndarray]


class FeatureCross(NamedTuple):
    """Groups of adjacent one-hot columns, each of which takes one lookup.

    Three fields of 6 values have 216 combinations. A step sums the weights of each combination
    once, and then every row needs one lookup instead of three.
    """

    groups: list[range]  # of columns
    min_ids: np.ndarray  # [L]: each column's lowest id
    sizes: np.ndarray  # [L]: the number of ids that each column spans
    members: np.ndarray  # [combinations, largest group]: each combination's ids, padded with n

    def encode_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return the indices into `members`, shape [rows, groups], of `ids`, shape [rows, L]."""
        dtype, offset = np.min_scalar_type(len(self.members)), 0
        digits = (ids - self.min_ids.astype(ids.dtype)).T.astype(dtype, order="C")
        codes = np.zeros((len(self.groups), len(ids)), dtype)
        for code, group in zip(codes, self.groups, strict=True):
            for column in group:
                code *= int(self.sizes[column])
                code += digits[column]
            code += offset
            offset += int(self.sizes[group].prod())
        return np.ascontiguousarray(codes.T)


def build_feature_cross(data: Dataset, feature_count: int, max_size: int) -> FeatureCross | None:
    """Return groups of at most `max_size` combinations, or None if they save too few lookups."""
    [length] = data.length_counts
    min_ids, max_ids = np.full(length, feature_count), np.zeros(length, int)
    for part in data:
        columns = np.ascontiguousarray(part.feature_indices.reshape(-1, length).T)
        min_ids = np.minimum(min_ids, columns.min(axis=1))
        max_ids = np.maximum(max_ids, columns.max(axis=1))
    sizes, starts, combination_count = max_ids - min_ids + 1, list[int](), max_size + 1
    for column, size in enumerate(sizes.tolist()):
        combination_count *= size
        if combination_count > max_size or column - starts[-1] == MAX_GROUP_COLUMNS:
            starts.append(column)
            combination_count = size
    if sizes.max() > max_size or len(starts) > length * 0.6:
        return None
    groups, members = [range(*bounds) for bounds in pairwise([*starts, length])], []
    for group in groups:
        ids = np.indices(sizes[group].tolist()).reshape(len(group), -1).T + min_ids[group]
        padding = max(map(len, groups)) - len(group)
        members.append(np.pad(ids, [(0, 0), (0, padding)], constant_values=feature_count))
    return FeatureCross(groups, min_ids, sizes, np.concatenate(members).astype(np.int32))


@dataclass(frozen=True)
class Layout:
    """The packing of one dataset, and the default capacities of its batches."""

    feature_count: int
    batch_size: int
    segment_length: int
    segment_count: int  # in a batch
    has_values: bool
    is_dense: bool = False
    is_ragged: bool = False
    feature_cross: FeatureCross | None = None
    feature_capacity: int = 0  # the unique features in a batch; 0 unless updates are row-wise
    # [F]: each field's column of ids, if every row has the same. A cross's groups count as padded.
    field_columns: np.ndarray | None = None

    @property
    def lookup_count(self) -> int:
        """The number of lookups for each segment."""
        return len(self.feature_cross.groups) if self.feature_cross else self.segment_length

    @property
    def bytes_per_row(self) -> float:
        entry_bytes = np.min_scalar_type(self.feature_count).itemsize + 4 * self.has_values
        entry_bytes = 2 if self.feature_cross else 4 if self.is_dense else entry_bytes
        return self.segment_count / self.batch_size * self.lookup_count * entry_bytes + 4

    @property
    def steps_per_chunk(self) -> int:
        max_count = max(MAX_CHUNK_ENTRIES / (self.segment_count * self.lookup_count), 1)
        return max(count for count in (1, 2, 5, 10, 25, 50, 100) if count <= max_count)

    def pack_rows(self, rows: SparseBatch) -> PackedRows:
        """Return labeled rows in this layout."""
        n, length = self.feature_count, self.segment_length
        packed = {"labels": np.asarray(rows.labels)}
        if rows.weights is not None:
            packed["weights"] = rows.weights
        if self.is_dense:
            return packed | {"x": rows.to_matrix(n).toarray()}
        entries = {"ids": rows.feature_indices.astype(np.min_scalar_type(n), copy=False)}
        if self.has_values:
            entries["values"] = rows.values_or_ones
        if self.is_ragged:
            packed["offsets"] = offsets = np.append(0, (-(-rows.lengths // length)).cumsum())
            indices = concatenate_ranges(offsets[:-1] * length, rows.lengths)
            for name, array in entries.items():
                padding = n if name == "ids" else 0
                entries[name] = np.full(offsets[-1] * length, padding, array.dtype)
                entries[name][indices] = array
        packed |= {name: array.reshape(-1, length) for name, array in entries.items()}
        if self.feature_cross:
            packed["ids"] = self.feature_cross.encode_ids(packed["ids"])
        return packed

    def build_chunk(self, packed: PackedRows) -> Chunk:
        """Return the chunk of `packed`, whose row count is a multiple of `batch_size`."""
        size, row_count = self.batch_size, len(packed["labels"])
        names: list[str] = [name for name in ("labels", "weights", "x") if name in packed]
        chunk = {name: packed[name].reshape(-1, size, *packed[name].shape[1:]) for name in names}
        if self.is_dense:
            return chunk
        splits, capacity = np.arange(size, row_count, size), size
        if (offsets := packed.get("offsets")) is not None:
            splits = offsets[splits]
            capacity = _round_up_capacity(np.diff(offsets[::size]).max(), self.segment_count)
            rows = np.repeat(np.arange(row_count, dtype=np.int32) % size, np.diff(offsets))
            chunk["rows"] = _stack_batches(np.split(rows, splits), capacity, size)
        if "values" in packed:
            chunk["values"] = _stack_batches(np.split(packed["values"], splits), capacity, 0)
        chunk["ids"] = _stack_batches(np.split(packed["ids"], splits), capacity, self.feature_count)
        return chunk | self._factorize_ids(chunk["ids"]) if self.feature_capacity else chunk

    def unpack_batch(self, chunk: Chunk, index: int) -> SparseBatch:
        """Return the labeled rows of the batch `index` of a chunk from `build_chunk`."""
        arrays = {name: array[index] for name, array in chunk.items()}
        if self.is_dense:
            return SparseBatch.from_matrix(arrays["x"], arrays["labels"])
        ids = arrays["ids"].T  # [M, L]
        if self.feature_cross:
            ids = self.feature_cross.members[ids].reshape(len(ids), -1)
        elif self.feature_capacity:
            ids = arrays["features"][ids]
        is_entry, size = ids < self.feature_count, self.batch_size
        rows = arrays.get("rows", np.arange(size))
        lengths = np.bincount(rows, is_entry.sum(axis=1), size)[:size].astype(int)
        values = arrays["values"].T[is_entry] if self.has_values else None
        offsets = np.append(0, lengths.cumsum())
        return SparseBatch(offsets, ids[is_entry], values, self.feature_count, arrays["labels"])

    def _factorize_ids(self, ids: np.ndarray) -> Chunk:
        """Return each batch's unique features, and its `ids` as indices into them."""
        features, n = [], self.feature_count
        for batch in ids:
            ascending = np.sort(batch.astype(np.int32), axis=None)
            features.append(ascending.compress(np.append(True, ascending[1:] != ascending[:-1])))
        capacity = _round_up_capacity(max(map(len, features)), self.feature_capacity)
        capacity += capacity == n  # `Batch.gather_rows` takes a table of n rows for a full one
        local_ids = allocate_aligned(ids.shape, np.uint16 if capacity <= 1 << 16 else np.int32)
        index_map = np.empty(n + 1, local_ids.dtype)  # a batch reads only the entries that it wrote
        for batch, unique, output in zip(ids, features, local_ids, strict=True):
            index_map[unique] = np.arange(len(unique), dtype=local_ids.dtype)
            index_map.take(batch, out=output, mode="clip")
        return {"ids": local_ids, "features": _stack_batches(features, capacity, n)}


def choose_layout(data: Dataset, settings: Settings, batch_size: int) -> Layout:
    """Return the fastest layout of `data`, for batches of at most `batch_size` rows."""
    n, is_row_wise = settings.feature_size, settings.formulas.is_row_wise
    batch_size, length_counts = min(batch_size, data.row_count), data.length_counts
    length, has_values = _choose_segment_length(length_counts), not data.is_binary
    is_ragged = set(length_counts) != {length}
    can_cross = not (is_row_wise or has_values or is_ragged)
    if can_cross and (cross := build_feature_cross(data, n, min(batch_size // 8, 1024))):
        return Layout(n, batch_size, length, batch_size, has_values, feature_cross=cross)
    entry_count = sum(size * count for size, count in length_counts.items())
    if not is_row_wise and entry_count >= MIN_DENSE_FRACTION * data.row_count * n:
        return Layout(n, batch_size, n, batch_size, has_values, is_dense=True)
    count = _estimate_segment_count(length_counts, length, batch_size) if is_ragged else batch_size
    capacity = _estimate_feature_capacity(data, batch_size) if is_row_wise else 0
    return Layout(
        n, batch_size, length, count, has_values, is_ragged=is_ragged, feature_capacity=capacity
    )


def add_field_columns(layout: Layout, data: Dataset, feature_fields: np.ndarray) -> Layout:
    """Return `layout` with `field_columns`, if each of its columns holds a different field."""
    length, field_count = layout.segment_length, int(feature_fields.max()) + 1
    if layout.is_dense or layout.is_ragged or length != field_count:
        return layout
    fields = feature_fields.astype(np.min_scalar_type(field_count))
    first_row = fields[next(iter(data)).feature_indices[:length]]
    blocks = (fields.take(part.feature_indices).reshape(-1, length) for part in data)
    if len(set(first_row)) < field_count or any((rows != first_row).any() for rows in blocks):
        return layout
    columns = np.arange(length)
    if cross := layout.feature_cross:
        starts = cross.members.shape[1] * np.arange(len(cross.groups))
        columns = concatenate_ranges(starts, np.array(list(map(len, cross.groups))))
    return replace(layout, field_columns=columns[np.argsort(first_row)])


def take_packed_rows(packed: PackedRows, rows: np.ndarray) -> PackedRows:
    """Return the rows of `packed` at the indices `rows`."""
    subset, segments = {}, rows
    if "offsets" in packed:
        starts = packed["offsets"][rows]
        counts = packed["offsets"][rows + 1] - starts
        subset["offsets"] = np.append(0, counts.cumsum())
        segments = concatenate_ranges(starts, counts)
    for name in sorted(packed.keys() - subset.keys()):
        subset[name] = packed[name].take(segments if name in ("ids", "values") else rows, axis=0)
    return subset


def concatenate_packed(parts: Sequence[PackedRows]) -> PackedRows:
    """Return the rows of all `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    packed = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    if "offsets" in packed:
        counts = np.concatenate([np.diff(part["offsets"]) for part in parts])
        packed["offsets"] = np.append(0, counts.cumsum())
    return packed


def _choose_segment_length(length_counts: Counter[int]) -> int:
    lengths, frequencies = np.array(list(length_counts.items())).T
    max_length = max(int(lengths.max()), 1)
    sizes = [max_length, *range(1, min(max_length, 65))]
    return min(sizes, key=lambda size: frequencies @ -(-lengths // size) * (size + SEGMENT_COST))


def _estimate_segment_count(length_counts: Counter[int], length: int, batch_size: int) -> int:
    """Return a bound for nearly every batch, as padding is cheaper than recompiling."""
    row_lengths, frequencies = np.array(list(length_counts.items())).T
    counts = -(-row_lengths // length)
    mean = batch_size * np.average(counts, weights=frequencies)
    variance = batch_size * np.cov(counts, aweights=frequencies, bias=True)
    long_row_margin = min(counts.max(), mean / 8)
    return math.ceil(mean + 5 * math.sqrt(variance) + long_row_margin) or 1


def _estimate_feature_capacity(data: Dataset, batch_size: int) -> int:
    """Return a bound on the unique features of nearly every batch, plus one for the padding."""
    count = len(np.unique(data.sample(batch_size).sample(batch_size).feature_indices))
    return math.ceil(count + 8 * math.sqrt(count)) + 1


def _round_up_capacity(size: int, capacity: int) -> int:
    """Grow `capacity` geometrically until it holds `size`, as each shape is compiled separately."""
    while capacity < size:
        capacity += capacity // 3 + 1
    return capacity


def _stack_batches(batches: list[np.ndarray], capacity: int, padding: int) -> np.ndarray:
    """Return the batches, each padded and transposed, shape [len(batches), ..., capacity]."""
    stack = allocate_aligned((len(batches), *batches[0].shape[1:], capacity), batches[0].dtype)
    for target, batch in zip(stack, batches, strict=True):
        target.T[: len(batch)] = batch
        target.T[len(batch) :] = padding
    return stack
