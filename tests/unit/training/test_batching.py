"""The rows that each step gets. Every row's label is its index."""

import numpy as np
import pytest

from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.settings import Settings
from fmchurn.training.batching import CachedBatches, build_batches
from fmchurn.training.layout import choose_layout

BATCH_SIZE, SHARD_SIZE, STEPS_PER_EPOCH = 10, 3503, 351


def build_indexed_batches(row_count, seed, replica_count=1, optimizer="LazyAdam"):
    data = Dataset([SparseBatch.from_matrix(np.ones((row_count, 1)), np.arange(row_count))])
    layout = choose_layout(data, Settings(1, train_optimizer=optimizer), BATCH_SIZE)
    return build_batches(data, layout, seed, replica_count)


def read_row_indices(batches, first_step, last_step):
    """Return the rows of each step, shape [steps, BATCH_SIZE]."""
    spans = batches.iter_spans(first_step, last_step, [7])
    return np.concatenate([chunk["labels"][slice(*span[1:] - span[0])] for chunk, span in spans])


@pytest.fixture(scope="module", params=[1, 3])
def cached_shards(request):
    shards = build_indexed_batches(SHARD_SIZE * request.param, 23, request.param)
    assert all(isinstance(batches, CachedBatches) for batches in shards)
    return shards


def test_reshuffled_epochs_take_each_row_once_in_new_order():
    [batches] = build_indexed_batches(103, 23, optimizer="Adam")
    epochs = read_row_indices(batches, 0, 100).reshape(10, 100)
    assert all(len(set(rows)) == 100 for rows in epochs)
    assert len({tuple(rows) for rows in epochs}) == 10
    assert len(set(epochs.ravel())) == 103


def test_cached_shards_partition_all_rows(cached_shards):
    epochs = [read_row_indices(batches, 0, STEPS_PER_EPOCH) for batches in cached_shards]
    rows = np.concatenate(list(map(np.unique, epochs)))
    assert sorted(rows) == list(range(SHARD_SIZE * len(cached_shards)))


def test_cached_epochs_have_same_batches_in_new_order(cached_shards):
    for batches in cached_shards:
        rows = read_row_indices(batches, 0, 4 * STEPS_PER_EPOCH)
        first, *later = rows.reshape(4, STEPS_PER_EPOCH, BATCH_SIZE)
        assert all(set(map(tuple, epoch)) == set(map(tuple, first)) for epoch in later)
        assert len({epoch.tobytes() for epoch in later}) > 1


def test_cached_batches_are_uniform_samples(cached_shards):
    standard_error = SHARD_SIZE * len(cached_shards) / np.sqrt(12 * BATCH_SIZE)
    for batches in cached_shards:
        means = read_row_indices(batches, 0, STEPS_PER_EPOCH).mean(axis=1)
        assert means.std() < 1.2 * standard_error


def test_cached_batches_resume_from_any_step(cached_shards):
    for batches in cached_shards:
        expected = read_row_indices(batches, 0, 900)[555:]
        np.testing.assert_array_equal(read_row_indices(batches, 555, 900), expected)


def test_cached_batches_without_seed_keep_order_and_drop_partial_batch():
    [batches] = build_indexed_batches(SHARD_SIZE, seed=None)
    assert (read_row_indices(batches, 0, 700).reshape(2, -1) == np.arange(3500)).all()
