"""Validation against the baselines, and warnings about data that would make metrics mislead."""

from collections.abc import Callable, Sequence
from typing import NamedTuple
from warnings import catch_warnings

import numpy as np
from scipy import sparse

from fmchurn.model.metadata import SplitInfo, ValidationInfo
from fmchurn.model.metrics import compute_ci_half_width
from fmchurn.model.scoring import Scorer
from fmchurn.model.tasks import Task
from fmchurn.model_selection.training_data import EncodedSplit, ValidationSet

MIN_OUTLIER_RATIO = 20  # of an outlier's distance from the median to any other label's
BASELINE_PENALTIES = (100.0, 20.0, 4.0, 0.8, 0.16)  # tried in order until the loss rises
BASELINE_SAMPLE_SIZE = 100_000  # training rows, or one per feature if that is more
BASELINE_KNOT_COUNT = 12  # per binned column: a linear model cannot smooth over many bins


class ValidationResult(NamedTuple):
    """A model's metrics and warnings, and the rows that they were computed on."""

    info: ValidationInfo
    warnings: Sequence[str]
    arrays: tuple[np.ndarray, np.ndarray, np.ndarray]  # labels, predictions and sample weights
    times: np.ndarray | None  # of those rows


def validate_model(
    scorer: Scorer, validation_set: ValidationSet, linear_predictions: np.ndarray, task: Task
) -> ValidationResult:
    """Evaluate a model, the base rate and the linear baseline on `validation_set`."""
    train, test = validation_set.split.train, validation_set.split.test
    labels, weights = np.asarray(test.labels), np.asarray(test.weights)
    predictions = np.concatenate(list(map(scorer.predict, test.iter_blocks())))
    base_rate = task.compute_base_rate(np.asarray(train.labels), train.weights)
    base_rate = np.broadcast_to(base_rate, predictions.shape)
    metrics, base_rate_metrics, linear_metrics = (
        task.compute_metrics(labels, values, weights)
        for values in (predictions, base_rate, linear_predictions)
    )
    group_ids, is_by_time = validation_set.group_ids, validation_set.is_by_time
    half_width = task.compute_ci_half_width(labels, predictions, weights, group_ids)
    # A split by time predicts the metric of later rows, which have their own sampling error.
    stored_width = half_width * 2**0.5 if half_width and is_by_time else half_width
    group_count = int(group_ids.max()) + 1
    split = SplitInfo(validation_set.description, len(test), group_count, is_by_time, stored_width)
    info = ValidationInfo(metrics, base_rate_metrics, linear_metrics, split)

    auc, reason = metrics.get("auc"), info.describe_base_rate_deficit(task)
    if auc is not None and half_width is not None and auc - half_width <= 0.5:
        reason = f"its AUC of {auc:.2f} ± {half_width:.2f} is not significantly above 0.5"
    elif not reason and "auc" not in metrics:
        gains = task.compute_losses(labels, base_rate) - task.compute_losses(labels, predictions)
        gain = np.average(gains, weights=weights)
        if gain <= compute_ci_half_width(weights / weights.sum() * (gains - gain), group_ids):
            reason = "its loss is not significantly lower"
    warning = f"the model is no better than the base rate: {reason}. Do not act on its scores"
    arrays = labels, predictions, weights
    return ValidationResult(info, [warning] if reason else [], arrays, validation_set.times)


def predict_linear_baseline(split: EncodedSplit, task: Task) -> np.ndarray:
    """Return logistic or ridge regression's predictions for `split.test`, at its best penalty."""
    from sklearn.exceptions import ConvergenceWarning

    sample_size = max(BASELINE_SAMPLE_SIZE, split.train.feature_count)
    sample = np.random.default_rng(0).permutation(len(split.train))[:sample_size]
    row_per_stratum = task.get_strata(np.asarray(split.train.labels)).argmax(axis=0)
    train, basis = split.train.take(np.union1d(sample, row_per_stratum)), _build_knot_basis(split)
    x, labels = train.to_matrix(dtype=np.float64) @ basis, np.asarray(train.labels)
    weights = np.asarray(train.weights) / min(train.total_weight / len(train), 1)
    best_predictions, best_loss = np.zeros(0), np.inf
    for penalty in BASELINE_PENALTIES:
        with catch_warnings(category=ConvergenceWarning, action="ignore"):
            # Smaller weights act as a larger penalty, whose argument differs between releases.
            predict = task.fit_linear(x, labels, weights / penalty)
        blocks = (block.to_matrix(dtype=np.float64) @ basis for block in split.test.iter_blocks())
        predictions = np.concatenate(list(map(predict, blocks)))
        losses = task.compute_losses(np.asarray(split.test.labels), predictions)
        if (loss := np.average(losses, weights=split.test.weights)) >= best_loss:
            break
        best_predictions, best_loss = predictions, loss
    return best_predictions


def _build_knot_basis(split: EncodedSplit) -> sparse.csr_array:
    """Return a square matrix that interpolates each bin between two knots, and keeps the rest."""
    features = np.arange(split.train.feature_count)
    positions = features.astype(float)
    for field in split.encoder.fields if split.encoder else []:
        if field.is_binned and len(bins := field.knot_indices) > BASELINE_KNOT_COUNT:
            positions[bins] = bins[0] + np.linspace(0, BASELINE_KNOT_COUNT - 1, len(bins))
    knots = np.r_[np.floor(positions), np.ceil(positions)].astype(int)
    weights = np.r_[1 - positions % 1, positions % 1]
    return sparse.csr_array((weights, (np.r_[features, features], knots)), (len(features),) * 2)


def detect_target_outliers(targets: np.ndarray, locate_row: Callable[[int], str]) -> list[str]:
    """Return a warning if up to 5% of the labels are far from all others, as 999999 may be."""
    distances = np.abs(targets - np.median(targets))
    ranked = np.sort(distances[distances > 0])[::-1]
    max_count = max(min(len(ranked) // 20 + 1, len(ranked) - 10), 0)
    gaps = np.flatnonzero(ranked[:max_count] > MIN_OUTLIER_RATIO * ranked[1 : max_count + 1])
    if not len(gaps):
        return []
    is_outlier, row = distances >= ranked[gaps[-1]], int(distances.argmax())
    inliers, count = targets[~is_outlier], is_outlier.sum()
    others = f" (and {count - 1:,} more)" if count > 1 else ""
    return [
        f"{locate_row(row)}: the label {targets[row]:.10g}{others} is an extreme outlier; the rest "
        f"range from {inliers.min():.10g} to {inliers.max():.10g}. It distorts the model and its "
        "metrics, so correct or remove it if it is an error"
    ]
