"""Which class an exported classifier scores, and what its classes are called."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.commands import run_command

import fmchurn
from fmchurn.exceptions import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*(leak|no better than the base rate)")
PARAMETERS = {"fm_v_size": 2, "reg_param_w": 0.001, "reg_param_v": 0.001, "epoches": 100}


def fit_classifier(names, **parameters):
    """Write t.csv, in which `plan` determines the class, and return its classifier."""
    plans = np.arange(120) % len(names)
    table = pd.DataFrame({"plan": [f"p{plan}" for plan in plans], "label": np.take(names, plans)})
    table.to_csv("t.csv", index=False)
    return fmchurn.FMClassifier(**PARAMETERS, **parameters).fit(table[["plan"]], table.label)


@pytest.mark.parametrize("names", [["left", "stayed"], [1, 2]])
def test_export_requires_positive_label_for_unconventional_classes(names, plans):
    classifier = fit_classifier(names)
    with pytest.raises(InputError, match="positive_label"):
        classifier.export()
    assert not Path("FM_churn.pb").exists()


@pytest.mark.parametrize("names", [["Yes", "no"], [True, False], [1, -1]])
def test_export_scores_conventional_positive_class(names):
    model = fmchurn.load(fit_classifier(names).export())
    positive, negative = model.predict(pd.DataFrame({"plan": ["p0", "p1"]}))
    assert positive > 0.55 > 0.45 > negative


@pytest.mark.parametrize("names", [["NA", "EU"], ["A", "a"]])
def test_export_keeps_names_of_two_classes(names):
    model = fmchurn.load(fit_classifier(names, positive_label=names[0]).export())
    assert model.labels.classes == names
    assert "[120 labeled rows] auc: 1.0000" in run_command("predict", "t.csv").err


def test_blank_label_is_not_class_named_na():
    fit_classifier(["NA", "A", "a"]).export()
    Path("t.csv").write_text(Path("t.csv").read_text() + "p1,\n")
    assert "[120 labeled rows] accuracy: 1.0000" in run_command("predict", "t.csv").err
