"""The accuracy that a default fit must reach on each table of role_cases.py."""

from collections.abc import Callable
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

from support import role_cases as cases
from support.fitting import fit_table


class Check(NamedTuple):
    generator: Callable
    measure: Callable  # from the model, the rows to score and their scores
    low: float = -np.inf
    high: float = np.inf


def compute_rmse(model, table, scores):
    return root_mean_squared_error(table.churn, scores)


def compute_auc(model, table, scores):
    return roc_auc_score(table.churn, scores)


def get_printed_auc(model, table, scores):
    return model.metrics["FM"]["auc"]


def compute_printed_auc_error(model, table, scores):
    return get_printed_auc(model, table, scores) - compute_auc(model, table, scores)


def compute_auc_deficit(model, table, scores):
    return compute_auc(model, table, table.true_mean) - compute_auc(model, table, scores)


def compute_excess_log_loss(model, table, scores):
    return log_loss(table.churn, scores) - log_loss(table.churn, table.true_mean)


def compute_rate_ratio(model, table, scores):
    return scores.mean() / table.true_mean.mean()


CHECKS = [
    Check(cases.make_model_years, compute_rmse, high=700),
    Check(cases.make_contract_months, compute_auc_deficit, high=0.02),
    Check(cases.make_sales_ranks, compute_rmse, high=0.35),
    Check(cases.make_renewal_tenures, compute_auc, low=0.99),
    Check(cases.make_strong_category, compute_auc, low=0.96),
    Check(cases.make_sorted_tags, compute_auc, low=0.8),
    Check(cases.make_integer_users, compute_auc, low=0.76),  # `price` alone gives 0.70
    Check(cases.make_near_duplicates, get_printed_auc, high=0.65),
    Check(cases.make_oversampled, compute_rate_ratio, 0.85, 1.15),
    Check(cases.make_correlated_flags, compute_excess_log_loss, high=0.005),
    Check(cases.make_scaled_counts, compute_excess_log_loss, high=0.005),
    Check(cases.make_heavy_row, compute_auc_deficit, high=0.02),
    Check(cases.make_event_log, compute_printed_auc_error, -0.08, 0.08),
    Check(cases.make_hourly_events, compute_auc, low=0.7),
    Check(cases.make_seasonal_panel, compute_rate_ratio, 0.75, 1.25),
    Check(cases.make_year_month_panel, compute_rate_ratio, 0.75, 1.25),
]


def run_check(check, variant, **parameters):
    """Fit a variant of the check's table in the working directory, and return its measure."""
    train, test, names = cases.make_variant(variant, check.generator)
    parameters |= cases.REGRESSION if check.measure is compute_rmse else {}
    parameters |= {"weight_column": names["rows"]} if "rows" in names else {}
    model = fit_table(train, **parameters)
    with catch_warnings(action="ignore"):  # of unseen values
        return check.measure(model, test, model.predict(test))


def check_generated_table(table):
    """Return the predictive columns that a fit excluded, and if its interval has the fresh AUC."""
    model = fit_table(table.train)
    with catch_warnings(action="ignore"):
        error = compute_printed_auc_error(model, table.fresh, model.predict(table.fresh))
    kept = {field.name for field in model.encoder.fields if not field.cycle}
    return set(table.predictive_columns) - kept, abs(error) <= model.validation.split.ci_half_width
