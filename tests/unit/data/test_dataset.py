"""Sparse batches, and the fields of libffm data."""

import numpy as np
import pytest

from fmchurn.data.dataset import NO_FIELD, Dataset, SparseBatch, find_feature_fields
from fmchurn.exceptions import DataError
from fmchurn.io.libsvm import parse_libsvm


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bool])
@pytest.mark.parametrize("value", [1, 2.5])
def test_to_matrix_returns_independent_copy_of_dtype(value, dtype):
    x = np.array([[0, value, 0], [1, 0, 1]])
    rows = SparseBatch.from_matrix(x)
    rows.to_matrix(dtype=dtype).data[:] = 0
    np.testing.assert_array_equal(
        rows.to_matrix(dtype=dtype).toarray(), x.astype(dtype), strict=True
    )


def test_take_and_filter_rows_select_same_rows():
    x = np.array([[0, 2, 0], [1, 0, 3], [0, 0, 0], [4, 0, 0]])
    rows = SparseBatch.from_matrix(x, labels=np.arange(4))
    for selected in (rows.take(np.array([1, 2])), rows.filter_rows(np.isin(range(4), [1, 2]))):
        np.testing.assert_array_equal(selected.to_matrix().toarray(), x[1:3])
        assert selected.labels.tolist() == [1, 2]


def test_find_feature_fields_marks_features_without_field():
    data = Dataset([parse_libsvm(b"1 3:0:1 5:2:1\n", has_fields=True), parse_libsvm(b"0 1:1\n")])
    assert find_feature_fields(data, 3, "rows.ffm").tolist() == [3, NO_FIELD, 5]


def test_find_feature_fields_rejects_numbering_within_each_field():
    data = Dataset([parse_libsvm(b"1 0:0:1 1:2:1\n0 0:1:1 1:0:1\n", has_fields=True)])
    with pytest.raises(DataError, match="rows.ffm: every field has an index 0"):
        find_feature_fields(data, 3, "rows.ffm")
