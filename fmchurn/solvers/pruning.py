"""Vocabulary pruning: a model does not store rare values, such as names, that have no effect."""

from dataclasses import replace
from typing import Any

import numpy as np

from fm_graph import Weights
from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.scoring import Scorer
from fmchurn.model_selection.plan import SplitPlan
from fmchurn.model_selection.training_data import EncodedSplit
from fmchurn.preprocessing.encoder import Encoder, Field
from fmchurn.solvers.base import SolverResult

# A field keeps its rare values only if the model's log-likelihood gains reach both minimums.
MIN_FIELD_GAIN = 8  # of the whole field, summed over all rows; pure noise seldom reaches it
MIN_RARE_VALUE_GAIN = 1e-3  # per row that has a rare value; about 0.1 in log-odds
GAIN_SAMPLE_SIZE = 1000  # the maximum rows from which a gain is estimated


def find_prunable_features(plan: SplitPlan, model: SolverResult) -> np.ndarray:
    """Return the indices of the rare features of each field that misses a minimum gain."""
    rows, encoder, task = plan.full_set.train, plan.full_set.encoder, plan.task
    if not (encoder and len(plan.full_set.rare_features)):
        return np.zeros(0, int)
    sample, effective_size = rows.sample(GAIN_SAMPLE_SIZE), plan.get_effective_sample_size(rows)
    scorer, prunable = Scorer(model.weights, model.settings.formulas), []

    def estimate_gain(batch: SparseBatch, features: Any, oov_index: int, centers: bool) -> float:
        is_ablated = np.isin(batch.feature_indices, features)
        indices = np.where(is_ablated, oov_index, batch.feature_indices)
        scores = scorer.compute_raw_scores(batch)
        ablated_scores = scorer.compute_raw_scores(replace(batch, feature_indices=indices))
        if centers:
            ablated_scores += (scores - ablated_scores).mean(axis=0)
        predictions, ablated = map(task.apply_inverse_link, (scores, ablated_scores))
        return task.compute_divergence(predictions, ablated, np.asarray(batch.labels))

    for field in encoder.fields:
        if len(rare := np.intersect1d(field.feature_indices, plan.full_set.rare_features)):
            field_gain = estimate_gain(sample, field.feature_indices, field.oov_index, centers=True)
            rare_rows = _sample_rows_with_features(rows, rare)
            rare_gain = estimate_gain(rare_rows, rare, field.oov_index, centers=False)
            if field_gain * effective_size < MIN_FIELD_GAIN or rare_gain < MIN_RARE_VALUE_GAIN:
                prunable += rare.tolist()
    return np.array(prunable, int)


def _sample_rows_with_features(rows: SparseBatch, features: np.ndarray) -> SparseBatch:
    is_selected = np.zeros(rows.feature_count, bool)
    is_selected[features] = True
    entry_indices = np.flatnonzero(is_selected[rows.feature_indices])
    row_indices = np.unique(rows.offsets.searchsorted(entry_indices, "right") - 1)
    return rows.take(np.random.default_rng(0).permutation(row_indices)[:GAIN_SAMPLE_SIZE])


def prune_vocabulary(
    split: EncodedSplit, model: SolverResult, features: np.ndarray
) -> tuple[EncodedSplit, SolverResult]:
    """Return the split and the model without `features`, which become out-of-vocabulary (OOV)."""
    if not (split.encoder and len(features)):
        return split, model
    encoder, is_kept = split.encoder, np.ones(split.train.feature_count, bool)
    is_kept[features] = False
    oov_indices = np.array([field.oov_index for field in encoder.fields])[encoder.feature_fields]
    index_map = (is_kept.cumsum() - 1)[np.where(is_kept, np.arange(len(is_kept)), oov_indices)]

    means, (b, w, v) = split.train.compute_feature_means(), model.weights
    fields = [_prune_field(field, is_kept, index_map, means) for field in encoder.fields]
    encoder = replace(encoder, fields=fields)
    train, test = (_map_rows(rows, index_map, encoder) for rows in (split.train, split.test))
    split = replace(split, train=train, test=test, encoder=encoder, rare_features=features[:0])
    settings = replace(model.settings, feature_size=int(is_kept.sum()))
    return split, model._replace(weights=Weights(b, w[is_kept], v[is_kept]), settings=settings)


def _prune_field(
    field: Field, is_kept: np.ndarray, index_map: np.ndarray, means: np.ndarray
) -> Field:
    indices = np.array(field.feature_indices)
    pruned_fraction = means[indices[~is_kept[indices]]].sum() / means[indices].sum()
    vocabulary = {key: int(index_map[i]) for key, i in field.vocabulary.items() if is_kept[i]}
    return replace(
        field,
        oov_index=int(index_map[field.oov_index]),
        vocabulary=vocabulary,
        display_names={key: name for key, name in field.display_names.items() if key in vocabulary},
        oov_fraction=(field.oov_fraction or 0) + float(pruned_fraction),
    )


def _map_rows(rows: SparseBatch, index_map: np.ndarray, encoder: Encoder) -> SparseBatch:
    indices = index_map.astype(rows.feature_indices.dtype)[rows.feature_indices]
    rows = replace(rows, feature_indices=indices, feature_count=int(index_map.max()) + 1)
    if not any(field.column_type in MULTI_VALUED_TYPES for field in encoder.fields):
        return rows
    # A multi-valued field may now have its OOV index more than once in a row.
    deduplicated = SparseBatch.from_matrix(rows.to_matrix(dtype=bool), dtype=bool)
    return replace(deduplicated, labels=rows.labels, weights=rows.weights)
