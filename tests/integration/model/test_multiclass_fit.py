"""Multiclass models from `fit` and from the estimator."""

import html
import io
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss
from support.commands import SGD_FLAGS, run_command
from support.fitting import fit_random_weights
from support.graphs import score_exported_graphs
from support.synthetic import make_customers

import fmchurn

CLASSES = ["=<b>Left", "Paused", "stayed"]  # the first must be escaped in CSV and in HTML


def make_outcomes(row_count=1500, seed=0):
    """Return a table and its true probabilities. `Paused` depends on plan × region only."""
    table = make_customers(row_count, seed)[["customer", "plan", "region", "colour", "tenure"]]
    paused = 3.0 * ((table.plan == "Gold") == (table.region == "North")) - 2
    scores = np.column_stack([1.5 - table.tenure / 15, paused, np.zeros(row_count)])
    probabilities = softmax(scores, axis=1)
    uniform = np.random.default_rng(seed + 9).random(row_count)
    classes = (probabilities.cumsum(axis=1) > uniform[:, None]).argmax(axis=1)
    return table.assign(churn=np.array(CLASSES)[classes]), probabilities


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The model, and the output of `fit`."""
    directory, table = tmp_path_factory.mktemp("multiclass"), make_outcomes()[0]
    table.loc[::50, "churn"] = table.churn[::50].str.upper() + " "
    table.to_csv(path := directory / "t.csv", index=False)
    out = run_command("fit", path, "--label=churn", f"--export_dir={directory}/m", *SGD_FLAGS).out
    return fmchurn.load(directory / "m"), out


@pytest.fixture(scope="module")
def report(fitted):
    return (fitted[0].directory / "report.html").read_text()


@pytest.fixture(scope="module")
def array_data():
    """Columns of very different scales and offsets, and labels that depend on a product."""
    z = np.random.default_rng(0).normal(size=(900, 3))
    y = np.array(["b", "A", "c"])[np.argmax([z[:, 0] * z[:, 1], z[:, 2], -z[:, 2]], axis=0)]
    return z * [1, 50, 1e-3] + [0, 900, 1e6], y


@pytest.fixture(scope="module")
def classifier(array_data):
    x, y = array_data
    estimator = fmchurn.FMClassifier(fm_v_size=4, epoches=300, reg_param_w=1e-4, reg_param_v=1e-4)
    return estimator.fit(x[:700], y[:700])


def test_fit_merges_variants_of_each_class(fitted):
    assert f"3 classes: {', '.join(CLASSES)}" in fitted[1] and "warning" not in fitted[1]


def test_fit_outperforms_logistic_regression(fitted):
    metrics = fitted[0].metrics
    assert metrics["FM"]["log_loss"] < metrics["logistic regression"]["log_loss"] - 0.1


def test_fit_approaches_loss_of_true_probabilities(fitted):
    table, true_probabilities = make_outcomes(3000, seed=1)
    loss = log_loss(table.churn, fitted[0].predict(table))
    assert loss < log_loss(table.churn, true_probabilities) + 0.03


def test_predict_writes_escaped_class_and_probabilities(fitted):
    model, table = fitted[0], make_outcomes(3000, seed=1)[0]
    table.to_csv("new.csv", index=False)
    _, out, err = run_command("predict", "new.csv", f"--model={model.directory}")
    output, score_columns = pd.read_csv(io.StringIO(out)), [f"score_{name}" for name in CLASSES]
    assert list(output) == ["customer", "prediction", *score_columns]
    probabilities, escaped = output[score_columns].to_numpy(), ["'" + CLASSES[0], *CLASSES[1:]]
    assert (output.prediction == np.take(escaped, probabilities.argmax(axis=1))).all()
    np.testing.assert_allclose(model.predict(table), probabilities, atol=1e-7)
    assert f"log_loss: {log_loss(table.churn, probabilities.astype(np.float32)):.4f}" in err


def test_report_ranks_true_interaction_first(report):
    row = re.findall(r"<td[^>]*>(.*?)</td>", report.split('id="pairs"')[1].split("</tr>")[1])
    assert set(row[:2]) == {"plan", "region"} and row[-1].endswith("points for Paused")


def test_report_has_each_class_escaped(report):
    table = report.split('id="classes"')[1].split("</table>")[0]
    assert re.findall(r"<tr><td>(.*?)</td>", table) == list(map(html.escape, CLASSES))
    assert report.count("● Paused") == 4 and not re.search(r"<b>Left|\bnan", report)


@pytest.mark.parametrize(
    ("flags", "fragments"),
    [
        ([], ["4 classes", "Held out 60 rows"]),
        (["--test_file=one_class.csv"], ["auc: n/a"]),
        (["--positive_label=Paused"], ["positive: paused; negative:"]),
    ],
)
def test_fit_accepts_class_of_one_row(flags, fragments):
    table = make_outcomes(300)[0]
    table.loc[5, "churn"] = "moved"
    table.to_csv("t.csv", index=False)
    table[table.churn == "stayed"].to_csv("one_class.csv", index=False)
    out = fit_random_weights("t.csv", "--label=churn", *SGD_FLAGS[1:], *flags)
    assert all(fragment in out for fragment in fragments), out


def test_classifier_reaches_accuracy_floor_on_unscaled_columns(classifier, array_data):
    x, y = array_data
    assert classifier.score(x[700:], y[700:]) > 0.95


def test_classifier_keeps_probabilities_through_pickle(classifier, array_data):
    copy, x = pickle.loads(pickle.dumps(classifier)), array_data[0]
    np.testing.assert_array_equal(copy.predict_proba(x), classifier.predict_proba(x))


def test_classifier_exports_classes_and_probabilities(classifier, array_data):
    directory, x = classifier.export(), array_data[0]
    assert fmchurn.load(directory).classes == ["A", "b", "c"]
    for actual in score_exported_graphs(directory, x):
        np.testing.assert_allclose(actual, classifier.predict_proba(x), atol=1e-5)
