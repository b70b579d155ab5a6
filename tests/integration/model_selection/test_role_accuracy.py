"""The accuracy of fits on tables whose columns are easy to misjudge.

tests/unit checks that their variants get the same plan, and benchmarks/roles.py fits those too.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error
from support.fitting import fit_table
from support.role_cases import REGRESSION, to_codes
from support.role_checks import CHECKS, run_check


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.generator.__name__)
def test_fit_reaches_expected_accuracy(check):
    assert check.low <= run_check(check, "original", fm_v_size=7) <= check.high


def test_split_by_time_does_not_flatten_final_model():
    """The validation model overestimates the later years' effects, as their trend reverses."""
    model, year = np.divmod(np.arange(8000), 20)
    table = pd.DataFrame({"model": to_codes("m", model), "year": 2000 + year})
    expected = np.where(year < 14, year, 42 - 2 * year) * (model % 2 * 2 - 1) / 5
    table["churn"] = np.random.default_rng(0).normal(expected, 0.3)
    fitted = fit_table(table, **REGRESSION, fm_v_size=7)
    assert fitted.validation.split.is_by_time
    assert root_mean_squared_error(expected, fitted.predict(table)) < 0.2
