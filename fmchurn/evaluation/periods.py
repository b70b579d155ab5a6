"""The actual mean, the predicted mean and the primary metric of each period of labeled rows."""

import math
from typing import NamedTuple

import numpy as np

from fmchurn.evaluation.evaluate import EvaluationResult
from fmchurn.model.metrics import compute_mean

MAX_PERIODS = 36  # with more, the next longer unit is used


class PeriodMetrics(NamedTuple):
    name: str
    row_count: int
    actual_mean: float  # of the first reported class, for a multiclass model
    predicted_mean: float
    metric: float | None  # the AUC or the RMSE


def compute_period_metrics(result: EvaluationResult) -> list[PeriodMetrics]:
    """Return the metrics of each period in order; none if the rows have no times."""
    encoder, task = result.model.encoder, result.model.task
    if result.times is None or not (encoder and encoder.reference_time):
        return []
    rows = np.flatnonzero(np.isfinite(result.times))
    is_date = encoder.reference_time.column_type == "date" or encoder.reference_month
    starts = (_truncate_dates if is_date else _truncate_numbers)(result.times[rows])
    periods = []
    for start in np.unique(starts):
        selected = rows[starts == start]
        labels, predictions = result.labels[selected], result.predictions[selected]
        weights, output_index = result.weights[selected], result.output_indices[0]
        means = (
            compute_mean(x, weights) for x in task.to_one_vs_rest(labels, predictions, output_index)
        )
        metric = task.compute_metrics(labels, predictions, weights)[task.primary_metric]
        name = str(start) if is_date else f"{start:.12g}"
        periods.append(PeriodMetrics(name, len(selected), next(means), next(means), metric))
    return periods


def _truncate_dates(days: np.ndarray) -> np.ndarray:
    """Return the day, month or year of each time. Monthly snapshots are named by their month."""
    dates = np.floor(days).astype(np.int64).astype("M8[D]")
    day_count, month_count = (len(np.unique(dates.astype(unit))) for unit in ("M8[D]", "M8[M]"))
    if month_count < day_count <= MAX_PERIODS or (month_count == 1 and days.min() % 1):
        return dates
    return dates.astype("M8[M]" if month_count <= MAX_PERIODS else "M8[Y]")


def _truncate_numbers(numbers: np.ndarray) -> np.ndarray:
    if len(np.unique(numbers)) <= MAX_PERIODS:
        return numbers
    step = 10.0 ** math.ceil(math.log10(np.ptp(numbers) / MAX_PERIODS))
    return numbers // step * step
