"""Reading and writing weights and libsvm files."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file


def read_exported_weights(version=1, directory="FM_churn.pb"):
    """Return the arrays (b, w, v) of an exported version."""
    with np.load(f"{directory}/{version}/weights.npz") as file:
        return file["b"], file["w"], file["v"]


def are_weights_equal(first, second):
    """Return whether two sequences of arrays are exactly equal."""
    return all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


def read_dense_libsvm(path, feature_count):
    """Return x [row_count, feature_count] and y [row_count], as scikit-learn parses them."""
    x, y = load_svmlight_file(str(path), n_features=feature_count, zero_based=True)
    return x.toarray().astype(np.float32), y.astype(np.float32)


def write_libsvm(path, x, y):
    """Write the dense array x [row_count, feature_count], with the labels y [row_count]."""
    lines = (
        " ".join([f"{label:g}", *(f"{i}:{row[i]:.9g}" for i in np.flatnonzero(row))])
        for row, label in zip(x, y, strict=True)
    )
    Path(path).write_text("\n".join(lines) + "\n")
