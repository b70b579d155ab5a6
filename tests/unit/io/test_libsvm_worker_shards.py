"""Dividing one libsvm file among workers."""

import gzip
from pathlib import Path

import numpy as np
import pytest

from fmchurn.io.files import resolve_input_files
from fmchurn.io.libsvm import read_libsvm


@pytest.mark.parametrize("seed", range(8))
def test_shards_of_one_file_hold_each_row_once(seed):
    rng = np.random.default_rng(seed)
    row_count, shard_count = int(rng.integers(20, 400)), int(rng.integers(2, 5))
    lines = (f"{i}" + " " * int(rng.integers(40) ** 2 / 20) + " 1:1\n" for i in range(row_count))
    path, text = Path("rows.svm" + ".gz" * (seed % 2)), "".join(lines).encode()
    path.write_bytes(gzip.compress(text) if seed % 2 else text)
    labels = [
        batch.labels
        for index in range(shard_count)
        for batch in read_libsvm(resolve_input_files(str(path)), shard=(index, shard_count))
    ]
    assert sorted(np.concatenate(labels)) == list(range(row_count))
