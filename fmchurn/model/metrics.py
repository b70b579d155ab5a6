"""Exact metrics with row weights. Labels, predictions and weights all have shape [rows].

The tests compare them with `sklearn.metrics`, whose import takes longer than most scoring jobs.
"""

from collections.abc import Sequence

import numpy as np

type Array = np.ndarray
type Metrics = dict[str, float | None]  # None if undefined for the rows
type OneVsRest = tuple[float, Array, Array]  # weight in the mean AUC, positive mask, predictions

RANKING_METRICS = ("average_precision", "top_tenth_lift")
MIN_PROBABILITY = 1e-15  # bounds one row's log loss at 34.5


def compute_mean(values: Array, weights: Array | None) -> float:
    """Return the weighted mean, computed in float64."""
    return float(np.average(values.astype(np.float64), weights=weights))


def compute_log_loss(probabilities: Array) -> Array:
    """Return each row's log loss, from the probability that was predicted for its label."""
    return -np.log(np.maximum(probabilities, MIN_PROBABILITY))


def compute_ranked_totals(predictions: Array, *amounts: Array) -> list[Array]:
    """Return the distinct predictions, descending, and then each amount's sum at or above them."""
    order = np.argsort(-predictions)
    ranked = predictions[order]
    ends = np.append(ranked[1:] != ranked[:-1], True)
    return [ranked[ends], *(amount[order].cumsum(dtype=np.float64)[ends] for amount in amounts)]


def compute_auc(labels: Array, predictions: Array, weights: Array | None = None) -> float | None:
    """Return the area under the ROC curve, or None if there is only one class."""
    return _compute_roc_area(*_compute_roc_curve(labels, predictions, weights))


def compute_ranking_metrics(labels: Array, predictions: Array, weights: Array | None) -> Metrics:
    """Return the AUC and the `RANKING_METRICS`. Tied rows enter the top tenth in proportion."""
    positives, negatives = _compute_roc_curve(labels, predictions, weights)
    if not positives[-1]:
        return dict.fromkeys(["auc", *RANKING_METRICS])
    recall, selected = np.append(0, positives / positives[-1]), positives + negatives
    top_recall = np.interp(0.1, np.append(0, selected / selected[-1]), recall)
    return {
        "auc": _compute_roc_area(positives, negatives),
        "average_precision": float(np.diff(recall) @ (positives / selected)),
        "top_tenth_lift": float(10 * top_recall),
    }


def compute_threshold_metrics(actual: Array, predicted: Array, weights: Array | None) -> Metrics:
    """Return the accuracy, precision, recall and F1 of two boolean masks of positive rows."""
    masks = predicted & actual, predicted, actual
    hit_rate, predicted_rate, actual_rate = (compute_mean(mask, weights) for mask in masks)
    return {
        "accuracy": compute_mean(predicted == actual, weights),
        "precision": hit_rate and hit_rate / predicted_rate,
        "recall": hit_rate and hit_rate / actual_rate,
        "f1": hit_rate and 2 * hit_rate / (predicted_rate + actual_rate),
    }


def compute_ci_half_width(influences: Array, groups: Array) -> float:
    """Return two standard errors of a metric, from each row's influence, clustered by `groups`."""
    return 2 * float(np.linalg.norm(np.bincount(groups, influences)))


def compute_auc_half_width(classes: list[OneVsRest], weights: Array, groups: Array) -> float | None:
    """Return half of DeLong's 95% interval, clustered by `groups`; None if a class has no rows."""
    influences, min_half_width = np.zeros(len(weights)), 0.0
    for fraction, is_positive, predictions in classes:
        positives, negatives = weights @ is_positive, weights @ ~is_positive
        if not (positives and negatives):
            return None
        placements = _compute_placements(is_positive, predictions, weights)
        auc = (weights * is_positive) @ placements / positives
        class_weights = np.where(is_positive, positives, negatives)
        influences += fraction * weights / class_weights * (placements - auc)
        # A perfect ranking has a sample variance of 0, but one more group might be misranked.
        counts = [np.count_nonzero(np.bincount(groups, m)) for m in (is_positive, ~is_positive)]
        min_half_width += fraction / min(counts)
    return max(compute_ci_half_width(influences, groups), min_half_width)


def exclude_metrics(names: Sequence[str], metrics: Metrics) -> Metrics:
    """Return `metrics` without those in `names`."""
    return {name: value for name, value in metrics.items() if name not in names}


def format_metrics(metrics: Metrics) -> str:
    """Return a line such as `auc: 0.8123 log_loss: 0.4012`."""
    return " ".join(f"{name}: {_format_metric(name, value)}" for name, value in metrics.items())


def _format_metric(name: str, value: float | None) -> str:
    if value is None:
        return "n/a (one class)"
    return f"{value:.4g}" if name in ("rmse", "mae") and 0 < value < 0.01 else f"{value:.4f}"


def _compute_roc_curve(labels: Array, predictions: Array, weights: Array | None) -> list[Array]:
    """Return the weight of the true positives and of the false positives at each threshold."""
    weights = np.ones(len(labels)) if weights is None else weights
    return compute_ranked_totals(predictions, weights * labels, weights - weights * labels)[1:]


def _compute_roc_area(positives: Array, negatives: Array) -> float | None:
    if not (positives[-1] and negatives[-1]):
        return None
    area = np.trapezoid(np.append(0, positives), np.append(0, negatives))
    return float(area / (positives[-1] * negatives[-1]))


def _compute_placements(is_positive: Array, predictions: Array, weights: Array) -> Array:
    """Return the fraction of each row's pairs with the other class that are ranked correctly."""
    ranks = np.unique(predictions, return_inverse=True)[1]

    def compute_fraction_below(mask: Array) -> Array:
        totals = np.bincount(ranks, weights * mask)
        return ((totals.cumsum() - totals / 2) / totals.sum())[ranks]

    negatives_below, positives_below = map(compute_fraction_below, (~is_positive, is_positive))
    return np.where(is_positive, negatives_below, 1 - positives_below)
