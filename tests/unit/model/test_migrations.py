"""What users stored must open in every later release. Never regenerate tests/released."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from support.commands import read_command_csv
from support.paths import ROOT
from support.synthetic import write_model

import fmchurn
from fmchurn.model.serialization import verify_checksums

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")

RELEASED = ROOT / "tests" / "released"  # a9cc51d is format 2 with every key
MODEL_NAMES = sorted(str(path.parent.relative_to(RELEASED)) for path in RELEASED.rglob("model"))


def load_pickle(name):
    return pickle.loads((RELEASED / name / "estimators.pickle").read_bytes())


def assert_contains(actual, expected):
    """Assert that JSON `actual` has all that `expected` has. It may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_contains(*pair)
    else:
        assert actual == expected


@pytest.mark.parametrize(
    ("name", "table", "changed_columns"),
    [
        ("format_1", "synthetic.csv", []),
        # Durations, zones, infinity and an index column. A duration is now shown in days.
        ("format_1/typed", "synthetic.parquet", ["value_1", "value_2"]),
        ("format_2", "synthetic.csv", []),
        # `NA`, currencies, case-sensitive codes, two-digit years and CST.
        ("a9cc51d/binary", "../synthetic.csv", []),
        ("a9cc51d/multiclass", "../synthetic.csv", []),
        ("a9cc51d/regression", "../synthetic.csv", []),
        ("a9cc51d/periods", "synthetic.parquet", ["value_1"]),  # a Period is now shown as text
    ],
)
def test_released_model_keeps_scores_and_reasons(name, table, changed_columns):
    directory = RELEASED / name
    verify_checksums(directory / "model")
    flags = [f"--model={directory}/model", "--reasons=2"]
    actual = read_command_csv("predict", directory / table, *flags).drop(columns=changed_columns)
    expected = pd.read_csv(directory / "scores.csv").drop(columns=changed_columns)
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_released_model_keeps_its_files_content_through_pickle(name):
    source = RELEASED / name / "model"
    copy = write_model(pickle.loads(pickle.dumps(fmchurn.load(source))))
    actual, expected = (json.loads((path / "model.json").read_text()) for path in (copy, source))
    if expected.pop("format") == 1 and (negative := expected["labels"]["negative"]):
        expected["labels"]["negative"] = [negative]
    assert actual["trained_on"] == expected["trained_on"]
    assert_contains(actual, {k: v for k, v in expected.items() if not k.startswith("checksum")})
    with np.load(copy / "weights.npz") as arrays, np.load(source / "weights.npz") as stored_arrays:
        np.testing.assert_equal(dict(arrays), dict(stored_arrays))


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_pickled_classifier_keeps_probabilities(name):
    stored = load_pickle(name)
    actual = stored["classifier"].predict_proba(stored["x"])
    np.testing.assert_allclose(actual, stored["probabilities"], atol=1e-9)


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_pickled_regressor_keeps_predictions(name):
    stored = load_pickle(name)
    actual = stored["regressor"].predict(stored["x"])
    np.testing.assert_allclose(actual, stored["numbers"], rtol=1e-12)


@pytest.mark.parametrize("name", ["classifier", "regressor", "multiclass"])
def test_a9cc51d_estimator_keeps_predictions(name):
    """The DataFrame has lists of `np.str_` and of `Decimal`."""
    stored = load_pickle("a9cc51d")
    estimator, expected = stored[name]
    x = stored["x"] if name == "multiclass" else pd.DataFrame(stored["columns"])
    predict = estimator.predict if name == "regressor" else estimator.predict_proba
    np.testing.assert_allclose(predict(x), expected, atol=1e-9)
