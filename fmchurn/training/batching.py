"""Shuffled batches of rows that may not fit in memory, in chunks of many steps.

A step's rows and padding depend only on the data, the seed and the step, so logging intervals and
resuming do not change the weights.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from fmchurn.data.dataset import Dataset, DiskBackedList
from fmchurn.training.layout import Chunk, Layout, PackedRows, concatenate_packed, take_packed_rows
from fmchurn.utils.resources import map_in_threads, prefetch

BUCKET_BYTES = (48 << 20, 256 << 20)  # a shuffle bucket's default size, and its size for huge data
MIN_CACHED_BATCHES = 100  # per epoch; with fewer, reshuffling is fast and matters more


def build_batches(
    data: Dataset, layout: Layout, seed: int | None, replicas: int = 1
) -> list[Batches]:
    """Return the batches of each replica's shard. If `seed` is None, rows keep their order."""
    shards = shard_rows(data, layout, seed, replicas)
    # Building batches takes most of a core, which neither row-wise updates nor replicas can spare.
    is_large = data.row_count >= MIN_CACHED_BATCHES * layout.batch_size * replicas
    if is_large and (layout.feature_capacity or replicas > 1):
        return [_cache_batches(shard, layout, data.temporary_directory) for shard in shards]
    return [ReshuffledBatches(layout, sum(shard.sizes), shard) for shard in shards]


@dataclass(frozen=True)
class Batches(ABC):
    """The batches of an endless sequence of epochs."""

    layout: Layout
    row_count: int

    @abstractmethod
    def iter_chunks(self, first_step: int, last_step: int) -> Iterator[tuple[range, Chunk]]:
        """Yield (steps, chunk) for the chunks that cover `range(first_step, last_step)`."""

    def iter_spans(
        self, step: int, last_step: int, intervals: Sequence[int]
    ) -> Iterator[tuple[Chunk, np.ndarray]]:
        """Yield (chunk, [the chunk's first step, start, stop]) for consecutive spans of steps.
        A span stops at the end of its chunk, and at each multiple of any of `intervals`."""
        for steps, chunk in prefetch(self.iter_chunks(step, last_step), lookahead=2):
            end = min(steps.stop, last_step)
            while step < end:
                stop = get_next_yield_step(step, intervals, end)
                yield chunk, np.array([steps.start, step, stop], np.int32)
                step = stop


@dataclass(frozen=True)
class ReshuffledBatches(Batches):
    """The article's batches: each epoch shuffles the rows, and drops the last partial batch."""

    shard: ShuffleBuffer

    def iter_chunks(self, first_step: int, last_step: int) -> Iterator[tuple[range, Chunk]]:
        layout, chunk_steps = self.layout, self.layout.steps_per_chunk
        start = first_step - first_step % chunk_steps
        epoch_size = self.row_count - self.row_count % layout.batch_size
        rows = _iter_chunk_rows(self.shard, layout, epoch_size, range(start, last_step))
        for step, packed in zip(count(start, chunk_steps), rows):
            yield range(step, step + chunk_steps), layout.build_chunk(packed)


@dataclass(frozen=True)
class CachedBatches(Batches):
    """Chunks of rows that were shuffled once. Each epoch shuffles only the order of the chunks."""

    chunks: DiskBackedList[Chunk]
    steps_per_epoch: int
    seed: int | None

    def iter_chunks(self, first_step: int, last_step: int) -> Iterator[tuple[range, Chunk]]:
        chunk_steps, epoch_steps = self.layout.steps_per_chunk, self.steps_per_epoch
        for step in range(first_step - first_step % epoch_steps, last_step, epoch_steps):
            for index in get_permutation(len(self.chunks), self.seed, step):
                steps = range(step, step + min(chunk_steps, epoch_steps - index * chunk_steps))
                if first_step < steps.stop and step < last_step:
                    yield steps, self.chunks[index]
                step = steps.stop


def _cache_batches(shard: ShuffleBuffer, layout: Layout, directory: Path | None) -> CachedBatches:
    row_count, chunks = sum(shard.sizes), DiskBackedList[Chunk](directory)
    # Shuffling must not drop a row permanently, so rows of other batches complete the last one.
    epoch_size = row_count - row_count % layout.batch_size if shard.seed is None else row_count
    step_count = math.ceil(epoch_size / layout.batch_size)
    rows = _iter_chunk_rows(shard, layout, epoch_size, range(step_count))
    for chunk in map_in_threads(layout.build_chunk, rows):
        chunks.append(chunk)
    return CachedBatches(layout, row_count, chunks, step_count, shard.seed)


class ShuffleBuffer:
    """Rows in buckets that each fit in memory. If `seed` is None, they keep their order."""

    def __init__(self, store: DiskBackedList, bucket_count: int, seed: int | None) -> None:
        self._store, self.seed, self.sizes = store, seed, [0] * bucket_count
        self._part_indices: list[list[int]] = [[] for _ in range(bucket_count)]

    def add_rows(self, bucket: int, packed: PackedRows) -> None:
        """Append `packed` to the bucket of that index."""
        self._part_indices[bucket].append(len(self._store))
        self.sizes[bucket] += len(packed["labels"])
        self._store.append(packed)

    def iter_buckets(self, epoch_size: int, offset: int) -> Iterator[tuple[PackedRows, np.ndarray]]:
        """Yield (bucket, row indices) endlessly, after the first `offset` rows. Each epoch takes
        `epoch_size` rows: it shuffles the order of the buckets, and the rows within each."""
        resident = self._load_bucket(0) if len(self.sizes) == 1 else None
        first_epoch, skip_count = divmod(offset, epoch_size)
        for epoch in count(first_epoch):
            remaining_count = epoch_size
            for bucket in get_permutation(len(self.sizes), self.seed, epoch, 0):
                size = min(self.sizes[bucket], remaining_count)
                remaining_count -= size
                if skip_count < size:
                    order = get_permutation(self.sizes[bucket], self.seed, epoch, bucket + 1)
                    yield resident or self._load_bucket(bucket), order[skip_count:size]
                skip_count = max(skip_count - size, 0)

    def _load_bucket(self, bucket: int) -> PackedRows:
        return concatenate_packed([self._store[index] for index in self._part_indices[bucket]])


def shard_rows(
    data: Dataset, layout: Layout, seed: int | None, shard_count: int
) -> list[ShuffleBuffer]:
    """Return equal shards. Rows go to random buckets, so each is unbiased even for sorted data."""
    shard_bytes = data.row_count * layout.bytes_per_row / shard_count
    bucket_count = math.ceil(shard_bytes / np.clip(shard_bytes / 64, *BUCKET_BYTES))
    store = DiskBackedList[PackedRows](data.temporary_directory)
    shards = [ShuffleBuffer(store, bucket_count, seed) for _ in range(shard_count)]
    rng, offset = np.random.default_rng(seed or 0), 0
    for part in data:
        packed, row_indices = layout.pack_rows(part), offset + np.arange(len(part))
        if seed is None:
            buckets = row_indices * bucket_count // data.row_count
        else:
            buckets = rng.integers(bucket_count, size=len(part))
        if shard_count > 1:
            buckets += rng.permutation(row_indices % shard_count) * bucket_count
        for bucket in np.flatnonzero(np.bincount(buckets)):
            rows = np.flatnonzero(buckets == bucket)
            subset = packed if len(rows) == len(part) else take_packed_rows(packed, rows)
            shards[bucket // bucket_count].add_rows(bucket % bucket_count, subset)
        offset += len(part)
    return shards


def get_permutation(size: int, seed: int | None, *key: int) -> np.ndarray:
    """Return the permutation that `seed` and `key` determine, or the identity if `seed` is None."""
    if seed is None:
        return np.arange(size)
    return np.random.default_rng([seed, *key]).permutation(size)


def get_next_yield_step(step: int, intervals: Sequence[int], end: int) -> int:
    """Return the first multiple of a nonzero interval after `step`, or `end` if that is earlier."""
    return min([end, *(step + interval - step % interval for interval in intervals if interval)])


def _iter_chunk_rows(
    shard: ShuffleBuffer, layout: Layout, epoch_size: int, steps: range
) -> Iterator[PackedRows]:
    buckets = shard.iter_buckets(epoch_size, steps.start * layout.batch_size)
    if len(shard.sizes) > 1:
        buckets = prefetch(buckets)
    bucket, rows = next(buckets)
    for _ in steps[:: layout.steps_per_chunk]:
        parts, missing_count = [], layout.steps_per_chunk * layout.batch_size
        while missing_count:
            if not len(rows):
                bucket, rows = next(buckets)
            parts.append(take_packed_rows(bucket, rows[:missing_count]))
            rows, missing_count = rows[missing_count:], max(missing_count - len(rows), 0)
        yield concatenate_packed(parts)
