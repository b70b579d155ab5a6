"""Columns that probably record the outcome, and so will be unknown when rows are scored."""

import numpy as np
from scipy import sparse, special

from fmchurn.model.metrics import compute_auc
from fmchurn.model.tasks import Task
from fmchurn.model_selection.training_data import EncodedSplit
from fmchurn.preprocessing.encoder import Field

SAMPLE_SIZE = 100_000  # rows, on each side of the split
MIN_LEAK_AUC = 0.975  # of a continuous column alone
MIN_PURE_FRACTION = 0.1  # of a class's rows, which values that occur with it alone must cover
MAX_EXCEPTION_RATIO = 0.01  # of the other classes' rows with such a value, relative to chance
MAX_P_VALUE = 1e-8  # it is small because every value of every column is tested


def detect_leaks(split: EncodedSplit, task: Task, inverse_design_effect: float) -> dict[str, str]:
    """Return a warning for each probable leak, by column name."""
    if not split.encoder:
        return {}
    train, test = split.train.sample(SAMPLE_SIZE), split.test.sample(SAMPLE_SIZE)
    labels = np.concatenate([np.asarray(batch.labels) for batch in (train, test)])
    y, test_y = np.split(task.to_numeric_targets(labels), [len(train)])  # [rows, outputs]
    x, test_x, weights = train.to_matrix(), test.to_matrix().tocsc(), np.asarray(train.weights)
    sums = x.T @ (weights[:, None] * (y - np.average(y, axis=0, weights=weights)))
    means = sums / (weights @ x + 1e-9)[:, None]  # each feature's target encoding
    is_classification, warnings = task.primary_metric == "auc", {}
    if is_classification:
        sizes = inverse_design_effect * np.append(weights, np.asarray(test.weights))
        rows = sparse.csr_array((sizes, (labels.astype(int), np.arange(len(labels)))))
        counts, totals = (rows @ sparse.vstack([x, test_x])).toarray(), rows.sum(axis=1)
    for field in split.encoder.fields:
        predictions = test_x[:, field.feature_indices] @ means[field.feature_indices]
        pairs, reason = list(zip(test_y.T, predictions.T, strict=True)), None
        correlation = max(_compute_correlation(*pair, test.weights) for pair in pairs)
        if correlation >= task.leakage_correlation:
            reason = f"alone nearly determines the label (correlation {correlation:.3f})"
        elif is_classification and _has_pure_values(field, counts, totals):
            reason = "has values that occur with one class only"
        elif is_classification and field.knots:
            # A category may have such an AUC by localizing a rare class, as a few of many ads do.
            auc = min(compute_auc(*pair, test.weights) or 0 for pair in pairs)
            reason = f"alone nearly ranks the labels (AUC {auc:.3f})" * (auc >= MIN_LEAK_AUC)
        if reason:
            warnings[field.name] = (
                f"column {field.name!r} {reason}, so it is probably a leak; if it is unknown at "
                "prediction time, fit again with `drop`"
            )
    return warnings


def _has_pure_values(field: Field, counts: np.ndarray, totals: np.ndarray) -> bool:
    """`counts` [classes, n] are the effective rows of each class that have each feature."""
    values = counts[:, field.feature_indices]
    # The column's presence: any value but the blank or, as with an amount of 0, the most frequent.
    absent = counts[:, field.vocabulary[""]] if "" in field.vocabulary else None
    absent = values[:, values.sum(axis=0).argmax()] if absent is None else absent
    values = np.column_stack([values, np.maximum(totals - absent, 0)])
    sizes = values.sum(axis=0)
    exceptions, expected = sizes - values, np.outer(1 - totals / totals.sum(), sizes)
    is_pure = exceptions <= MAX_EXCEPTION_RATIO * expected
    is_pure &= special.pdtr(np.maximum(exceptions, 0), expected) < MAX_P_VALUE
    is_large = (values * is_pure).max(axis=1) >= MIN_PURE_FRACTION * totals
    return bool(is_pure[:, -1].any() or (is_large & (totals > 0)).any())


def _compute_correlation(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> float:
    if not (np.ptp(x) and np.ptp(y)):
        return 0
    covariance = np.cov(x, y, aweights=weights)
    return covariance[0, 1] / np.sqrt(covariance.diagonal()).prod()
