"""`fit` rejects data that would exceed memory."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import get_command_error


@pytest.fixture(autouse=True)
def skip_tensorflow_import(monkeypatch):
    monkeypatch.setattr("fmchurn.utils.tf_runtime._import_tensorflow", lambda: None)


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.parquet"])
def test_fit_rejects_large_table_from_first_block(name, monkeypatch):
    monkeypatch.setattr("fmchurn.io.csv.BLOCK_BYTES", 50_000)
    monkeypatch.setattr("fmchurn.utils.resources.get_total_memory", lambda: 1.21e9)
    table = pd.DataFrame({"a": np.arange(100_000) % 90 + 10, "label": np.arange(100_000) % 2})
    table.to_parquet(name) if "parquet" in name else table.to_csv(name, index=False)
    assert "100,000 rows of 2 columns need about 1.2 GB" in get_command_error("fit", name)


def test_fit_rejects_large_feature_count():
    Path("rows.svm").write_text("1 2000000000:1\n0 1:2\n")
    error = get_command_error("fit", "rows.svm")
    assert "2,000,000,001 " in error and "8 factors need about 576.0 GB" in error
