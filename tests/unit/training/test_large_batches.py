"""Batches of wide data, and of data that exceeds memory."""

from collections import Counter

import numpy as np

from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.io.libsvm import parse_libsvm
from fmchurn.settings import Settings
from fmchurn.training.batching import build_batches
from fmchurn.training.layout import choose_layout


def test_long_row_enlarges_only_its_own_chunk():
    text = "0 5:1 999999:1\n" * 20_000 + "1 " + " ".join(f"{i}:1" for i in range(5000))
    data = Dataset([parse_libsvm(text.encode())])
    layout = choose_layout(data, Settings(1_000_000, train_optimizer="Adagrad"), 3)
    [batches] = build_batches(data, layout, seed=None)
    shapes = Counter(
        (chunk["ids"].shape[1], chunk["features"].shape[1] > 20, chunk["ids"].shape[2] > 200)
        for _, chunk in batches.iter_chunks(0, 6667)
    )
    assert shapes == {(2, False, False): 66, (2, True, True): 1}


def test_sorted_rows_on_disk_are_shuffled_identically_from_any_step(monkeypatch):
    monkeypatch.setattr("fmchurn.data.dataset.MAX_IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("fmchurn.training.batching.BUCKET_BYTES", (3000, 3000))
    parts = np.arange(10_000).reshape(20, -1)
    data = Dataset(SparseBatch.from_matrix(np.ones((500, 1)), part) for part in parts)
    [batches] = build_batches(data, choose_layout(data, Settings(1), 90), seed=23)
    rows, resumed_rows = (
        np.concatenate([chunk["labels"] for _, chunk in batches.iter_chunks(first_step, 300)])
        for first_step in (0, 200)
    )
    assert [len(set(epoch)) for epoch in rows[:222].reshape(2, -1)] == [9990, 9990]
    assert (rows < 5000).mean(axis=1).std() < 1.2 * np.sqrt(0.25 / 90)  # as for random sampling
    np.testing.assert_array_equal(resumed_rows, rows[200:])
