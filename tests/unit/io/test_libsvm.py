"""Parsing libsvm and libffm text."""

import gzip
import zipfile
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_svmlight_file

from fmchurn.exceptions import DataError, LabelError
from fmchurn.io import libsvm
from fmchurn.io.files import resolve_input_files

MALFORMED_LINES = [
    *["1 3", "3:1", "x 3:1", "1 :1", "1 -2:1", "1 1:2:3"],
    *["1 1.5:1", "1,0 2:1", "1 99999999999:1", "1 2147483647:1", "1 :"],
]
NON_FINITE_LINES = ["1 3:nan", "1 3:inf", "1 3:1e40", "nan 3:1", "1 3:"]


def read_arrays(pattern, *arguments):
    batches = list(libsvm.read_libsvm(resolve_input_files(pattern), *arguments))
    x = sparse.vstack([batch.to_matrix(50) for batch in batches])
    return x.toarray(), np.concatenate([batch.labels for batch in batches])


def generate_irregular_text(rng):
    lines = ["# a comment"]
    for _ in range(60):
        indices = np.sort(rng.choice(50, rng.integers(6), replace=False))
        values = ["1", "0", "-2.5", "1e-3", "+3E2", ".5", "7."]
        tokens = [rng.choice(["+1", "-1", "0", "2.5"]), *["qid:7"] * (rng.random() < 0.2)]
        tokens += [f"{i}:{rng.choice(values)}" for i in indices]
        line = rng.choice([" ", "\t", "   "]).join(tokens)
        lines.append(rng.choice(["", " ", "\t"]) + line + rng.choice(["", " ", " # 1:2"]))
        lines += [rng.choice(["", "  "])] * (rng.random() < 0.2)
    return rng.choice(["\n", "\r\n"]).join(lines) + rng.choice(["", "\n"])


@pytest.mark.parametrize("seed", range(20))
def test_read_libsvm_matches_scikit_learn(seed, monkeypatch):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", [16, 200, 1 << 20][seed % 3])
    text = generate_irregular_text(np.random.default_rng(seed)).encode()
    name = "rows.svm.gz" if seed % 2 else "rows.svm"
    Path(name).write_bytes(gzip.compress(text) if seed % 2 else text)
    expected_x, expected_y = load_svmlight_file(name, n_features=50, zero_based=True, dtype="f4")
    x, y = read_arrays(name)
    np.testing.assert_array_equal(x, expected_x.toarray())
    np.testing.assert_array_equal(y, expected_y)


def test_parse_libsvm_sorts_indices():
    rows = libsvm.parse_libsvm(b"1 5:2 1:3\n0 9:1 2:1\n")
    assert rows.feature_indices.tolist() == [1, 5, 2, 9]
    assert rows.values.tolist() == [3, 2, 1, 1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *((line, "LABEL INDEX:VALUE") for line in MALFORMED_LINES),
        *((line, "nan, inf") for line in NON_FINITE_LINES),
        *((line, "repeated") for line in ["1 3:1 3:1", "1 3:1 4:1 3:0"]),
    ],
)
def test_invalid_libsvm_line_is_reported(line, cause, monkeypatch):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", 100)
    Path("rows.svm").write_text("0 1:1\n\n" * 40 + line + "\n0 1:1\n" * 9)
    with pytest.raises(DataError, match=f"rows.svm, line 81: .*{cause}"):
        read_arrays("rows.svm")


def test_validator_error_keeps_its_type_and_gains_line():
    def reject_label(rows):
        if 7 in rows.labels:
            raise LabelError("7", "unknown label")

    Path("rows.svm").write_text("0 1:1\n1 1:1\n7 1:1\n0 1:1\n")
    with pytest.raises(LabelError, match="^rows.svm, line 3: unknown label$"):
        read_arrays("rows.svm", reject_label)


@pytest.mark.parametrize("row_count", [1000, 100_000], ids=["within_head", "after_head"])
def test_truncated_gzip_is_rejected(row_count):
    Path("rows.svm.gz").write_bytes(gzip.compress(b"0 1:1\n" * row_count)[:-12])
    with pytest.raises(DataError, match="rows.svm.gz cannot be read"):
        read_arrays("rows.svm.gz")


def test_zip_archive_is_read():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        archive.writestr("rows.svm", "1 3:2\n0 4:1\n")
    assert libsvm.is_libsvm_file(*resolve_input_files("rows.zip"))
    x, y = read_arrays("rows.zip")
    assert x[:, 3:5].tolist() == [[2, 0], [0, 1]] and y.tolist() == [1, 0]


def test_directory_of_gzip_files_is_read_in_order():
    Path("days").mkdir()
    for day in (1, 2):
        Path(f"days/{day}.svm.gz").write_bytes(gzip.compress(b"%d 3:1\n" % day * 2))
    assert read_arrays("days")[1].tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize("separator", [" ", "\t", ",", ", "])
def test_libffm_rows_equal_libsvm_rows(separator):
    text = "1 40:30:0.5 2:1:1 7:5:1\n0 7:4:1 40:31:2 2:0:1\n"
    Path("rows.txt").write_text(text.replace(" ", separator))
    Path("rows.svm").write_text("1 1:1 5:1 30:0.5\n0 0:1 4:1 31:2\n")
    assert libsvm.is_libsvm_file(*resolve_input_files("rows.txt"))
    np.testing.assert_equal(read_arrays("rows.txt"), read_arrays("rows.svm"))


def test_colliding_libffm_indices_are_summed():
    rows = libsvm.parse_libsvm(b"1 0:5:1 1:5:2 2:3:1\n", has_fields=True)
    assert (rows.feature_indices.tolist(), rows.values.tolist()) == ([3, 5], [1, 3])


@pytest.mark.parametrize("line", ["1 3:1", "1 :3:1", "1 -1:3:1", "1 a:3:1", "1 0::1", "1 0:1:2:3"])
def test_invalid_libffm_line_is_reported(line, monkeypatch):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", 100)
    Path("rows.ffm").write_text("0 0:1:1\n\n" * 40 + line + "\n0 0:1:1\n" * 9)
    with pytest.raises(DataError, match="rows.ffm, line 81: .*LABEL FIELD:INDEX:VALUE"):
        read_arrays("rows.ffm")
