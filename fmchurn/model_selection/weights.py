"""What sample weights mean for training: counts, extreme weights and the effective sample size.

The MCMC solver would overfit if it treated each unit of weight as an independent observation.
"""

from dataclasses import replace

import numpy as np

from fmchurn.data.dataset import SparseBatch
from fmchurn.model.tasks import Task
from fmchurn.model_selection.duplicates import hash_rows
from fmchurn.model_selection.keys import combine_keys, factorize_values

MAX_EXPANDED_ROWS = 200_000  # from `expand_counts`, before rounding up


def estimate_inverse_design_effect(batch: SparseBatch, group_ids: np.ndarray, task: Task) -> float:
    """Return the effective sample size per unit of sample weight, at most 1 / mean(weights).

    It decreases if labels correlate within `group_ids` [row_count], or if weights are uneven.
    """
    weights, y = np.asarray(batch.weights), task.to_numeric_targets(np.asarray(batch.labels))
    deviations = y - np.average(y, axis=0, weights=weights)
    deviations /= np.abs(deviations).max() or 1
    unit_variance = (weights @ deviations**2).sum()
    row_variance = (weights**2 @ deviations**2).sum()
    group_variance = sum((np.bincount(group_ids, weights * d) ** 2).sum() for d in deviations.T)
    # However labels correlate, a stratum is worth as many rows as it has groups.
    strata = task.get_strata(np.asarray(batch.labels))
    sizes = [
        mask.sum() / max(np.count_nonzero(np.bincount(group_ids, mask)), 1) for mask in strata.T
    ]
    group_variance = min(group_variance, (strata @ sizes * weights**2 @ deviations**2).sum())
    ratio = unit_variance / max(row_variance, group_variance) if row_variance else np.inf
    return float(min(ratio, 1 / weights.mean()))


def limit_weights(batch: SparseBatch, task: Task) -> np.ndarray:
    """Return the weights, limited to √n times the mean of a stratum of n rows (Ionides, 2008).

    Otherwise one heavy row would reduce the effective sample size of all the others.
    """
    weights, strata = np.asarray(batch.weights), task.get_strata(np.asarray(batch.labels))
    return np.minimum(weights, strata @ (weights @ strata / strata.sum(axis=0) ** 0.5))


def find_counts(batch: SparseBatch) -> np.ndarray | None:
    """Return the counts that the weights are proportional to, if the rows come from a GROUP BY
    over the features and the label; otherwise None."""
    weights = np.asarray(batch.weights)
    if (weights == 1).all():
        return None
    hashes = [hash_rows(block.to_matrix()) for block in batch.iter_blocks()]
    key = factorize_values(np.concatenate(hashes))
    labeled_key = combine_keys(key, factorize_values(np.asarray(batch.labels)))
    is_aggregate = (np.bincount(key)[key] > 1) & (np.bincount(labeled_key)[labeled_key] == 1)
    if weights[is_aggregate].sum() <= weights.sum() / 2:
        return None
    for unit in (1, np.diff(np.unique(weights), prepend=0).min()):
        counts = np.rint(weights / unit)
        if counts.min() > 0 and counts.max() < 1e9 and np.abs(weights / unit - counts).max() < 0.01:
            return counts
    return np.rint(weights / weights.min())  # a lower bound


def split_counts(batch: SparseBatch, test_fraction: float, seed: int) -> list[SparseBatch]:
    """Return a training and a test batch, by dividing each row's count between the two.

    Holding out a whole row would leave only the opposite label of its features in training.
    """
    weights, rng = np.asarray(batch.weights), np.random.default_rng(seed)
    test_counts = rng.binomial(weights.astype(np.int64), test_fraction).astype(float)
    parts = weights - test_counts, test_counts
    return [replace(batch, weights=counts).filter_rows(counts > 0) for counts in parts]


def expand_counts(batch: SparseBatch) -> SparseBatch:
    """Return the rows repeated by their counts. Large weights would make minibatches noisy."""
    weights = np.asarray(batch.weights)
    repeats = np.ceil(weights * min(MAX_EXPANDED_ROWS / batch.total_weight, 1)).astype(int)
    return replace(batch, weights=weights / repeats).take(np.repeat(np.arange(len(batch)), repeats))
