"""Model inspection over a sample of rows: importances, partial dependence and interactions.

In shapes, n is the number of features, F of fields, S of outputs and k of factors.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fm_graph import Weights
from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.dataset import SparseBatch
from fmchurn.evaluation.buckets import (
    MISSING_BUCKET_NAME,
    build_bucket_matrix,
    build_buckets,
    get_bin_centers,
)
from fmchurn.model.model import Model
from fmchurn.model.recommender import CandidateScorer
from fmchurn.model.scoring import Scorer, apply_weights
from fmchurn.model.shapley import Explainer, compute_training_means, reshape_by_output
from fmchurn.model.tasks import Task
from fmchurn.preprocessing.column_types import RARE_COUNT_THRESHOLD
from fmchurn.preprocessing.encoder import Field

MAX_FEATURES = 300  # the most frequent features that are inspected, in a model without fields
MAX_CATEGORIES = 10  # that are shown for one field
DEPENDENCE_SAMPLE_SIZE = 2000  # rows times outputs that are scored with each value of a field
TAIL_FRACTION = 0.01  # of the rows, which a curve omits at each end
MAX_INTERACTION_FIELDS = 40  # the most important fields, whose pairs are measured
MAX_INTERACTIONS = 8  # that are reported
MIN_INTERACTION_STRENGTH = 0.1  # relative to the strongest main effect or interaction
EXAMPLE_RANGE_COUNT = 4  # maximum number of ranges of a numeric field, in an interaction's example
MAX_BLOCK_ELEMENTS = 1 << 15  # rows times fields times outputs that are processed at once


class PartialDependence(NamedTuple):
    """The effect of one field's values on the mean prediction."""

    name: str
    field: Field | None
    category_effects: dict[str, np.ndarray]  # each of shape [S]
    curve: tuple[np.ndarray, np.ndarray] | None = None  # values [points], effects [points, S]
    is_presence_effect: bool = False  # compares a token with its absence, not with other values


class InteractionExample(NamedTuple):
    """The two buckets whose interaction raises a prediction most."""

    first_bucket: str
    second_bucket: str
    effect: float  # the mean over the rows that are in both
    output_index: int


class Interaction(NamedTuple):
    first_field: str
    second_field: str
    strength: float  # relative to the strongest main effect or interaction
    example: InteractionExample | None


class InteractionAnalysis(NamedTuple):
    interactions: list[Interaction]  # strongest first
    strength_matrix: dict[str, np.ndarray]  # the rows, by name, for the fields in `interactions`


class ModelInspector(NamedTuple):
    """A model and a sample of rows, both restricted to the inspected features."""

    task: Task
    scorer: Scorer
    fields: list[Field]  # empty without an encoder
    field_names: list[str]
    feature_names: dict[int, str]  # empty with an encoder
    feature_fields: np.ndarray  # [n]: the field index of each feature
    w: np.ndarray  # [n, S]
    v: np.ndarray  # [n, S, k]
    x: sparse.csr_array  # [rows, n]
    row_weights: np.ndarray  # [rows], summing to 1
    raw_scores: np.ndarray  # [rows, S], from all features
    feature_means: np.ndarray  # [n]
    is_common: np.ndarray  # [n]; a rare value is never shown, because it may identify a person
    importances: np.ndarray  # [F]

    def rank_fields(self, count: int) -> np.ndarray:
        """Return the indices of the `count` most important fields, in descending importance."""
        return np.argsort(-self.importances, kind="stable")[:count]

    def compute_dependences(self, field_count: int) -> list[PartialDependence]:
        """Return the partial dependence on the most important fields, omitting empty ones."""
        if not self.fields:
            is_binary = (self.x.data == 1).all()
            return [self._compute_presence_effects(None, self.feature_names)] if is_binary else []
        results = [self._compute_effects(self.fields[f]) for f in self.rank_fields(field_count)]
        return [result for result in results if result.category_effects or result.curve]

    def find_interactions(self) -> InteractionAnalysis:
        """Return the strongest pairs of fields. A pair adds ⟨u_f − ū_f, u_g − ū_g⟩ to the main
        effects, where u_f is the sum of field f's factors. A strength is a root mean square."""
        ranked = self.rank_fields(MAX_INTERACTION_FIELDS)
        names = [self.field_names[f] for f in ranked]
        strengths = np.sqrt(self._compute_mean_squares(ranked))
        strengths /= strengths.max() or 1
        pairs = sorted(combinations(range(len(ranked)), 2), key=lambda pair: -strengths[pair])
        pairs = [p for p in pairs[:MAX_INTERACTIONS] if strengths[p] >= MIN_INTERACTION_STRENGTH]
        indices, interactions = np.unique(np.array(pairs, int)), []
        options = self.feature_means, self.is_common, EXAMPLE_RANGE_COUNT
        involved = ranked[indices] if self.fields else []
        buckets = {f: build_buckets(self.fields[f], *options) for f in involved}
        for f, g in pairs:
            example = self._find_example(ranked[[f, g]], buckets) if buckets else None
            interactions.append(Interaction(names[f], names[g], strengths[f, g], example))
        np.fill_diagonal(strengths, 0)
        return InteractionAnalysis(interactions, {names[f]: strengths[f, indices] for f in indices})

    def _compute_effects(self, field: Field) -> PartialDependence:
        names = {index: name for name, index in field.get_categories().items()}
        if field.column_type in MULTI_VALUED_TYPES:
            return self._compute_presence_effects(field, names)
        if "" in field.vocabulary:
            names[field.vocabulary[""]] = MISSING_BUCKET_NAME
        observed = [index for index in field.feature_indices if self.feature_means[index] > 0]
        indices, effects = np.union1d(field.knot_indices, observed), np.zeros(self.w.shape)
        effects[indices] = self._compute_partial_dependence(indices)
        category_effects = self._select_categories(names, effects)
        fractions = self.feature_means[field.knot_indices]
        if len(fractions) < 2 or not fractions.any():
            return PartialDependence(field.display_name, field, category_effects)
        cumulative = (fractions := fractions / fractions.sum()).cumsum()
        is_shown = (cumulative > TAIL_FRACTION) & (cumulative - fractions < 1 - TAIL_FRACTION)
        is_shown |= is_shown.sum() < 2  # a nearly constant field keeps its tails
        curve = get_bin_centers(field)[is_shown], effects[field.knot_indices[is_shown]]
        return PartialDependence(field.display_name, field, category_effects, curve)

    def _compute_partial_dependence(self, indices: np.ndarray) -> np.ndarray:
        """Return the centered partial dependence on a field's features, shape [len(indices), S]."""
        count = max(DEPENDENCE_SAMPLE_SIZE // self.w.shape[1], RARE_COUNT_THRESHOLD)
        rows = np.random.default_rng(0).choice(len(self.row_weights), count, p=self.row_weights)
        context = sparse.csr_array(self.x[rows].multiply(~np.isin(range(len(self.w)), indices)))
        blocks = CandidateScorer(self.scorer, indices).iter_scores(context)
        sums = [self.task.apply_inverse_link(scores).sum(axis=0) for _, scores in blocks]
        means = np.sum(sums, axis=0) / count
        return means - np.average(means, axis=0, weights=self.feature_means[indices])

    def _compute_presence_effects(
        self, field: Field | None, names: dict[int, str]
    ) -> PartialDependence:
        """Return the mean that each binary feature adds to the predictions of its rows."""
        factor_sums, columns = apply_weights(self.x, self.v), self.x.tocsc()
        inverse_link, effects = self.task.apply_inverse_link, np.zeros(self.w.shape)
        for i in filter(self.is_common.__getitem__, names):
            rows = columns.indices[columns.indptr[i] : columns.indptr[i + 1]]
            term = self.w[i] + (self.v[i] * (factor_sums[rows] - self.v[i])).sum(axis=-1)
            scores = self.raw_scores[rows]
            change = inverse_link(scores) - inverse_link(scores - term)
            effects[i] = self.row_weights[rows] @ change / self.feature_means[i]
        name = field.name if field else "features"
        top_effects = self._select_categories(names, effects)
        return PartialDependence(name, field, top_effects, is_presence_effect=True)

    def _select_categories(self, names: dict[int, str], effects: np.ndarray) -> dict:
        """Return the effects that are largest relative to their rarity, highest first, by name."""
        magnitudes = np.abs(effects).max(axis=1) * np.sqrt(np.abs(self.feature_means))
        common = [index for index in names if self.is_common[index]]
        selected = sorted(common, key=lambda index: -magnitudes[index])[:MAX_CATEGORIES]
        return {names[i]: effects[i] for i in sorted(selected, key=lambda i: -effects[i, 0])}

    def _slice_field(self, field_index: int) -> tuple[np.ndarray, sparse.csr_array, np.ndarray]:
        """Return a field's feature indices, its columns of `x`, and ū, shape [S, k]."""
        indices = np.flatnonzero(self.feature_fields == field_index)
        mean_u = np.tensordot(self.feature_means[indices], self.v[indices], 1)
        return indices, self.x[:, indices], mean_u

    def _compute_mean_squares(self, field_indices: np.ndarray) -> np.ndarray:
        """Return each interaction's mean square, shape [F, F]; main effects are the diagonal."""
        fields, count = list(map(self._slice_field, field_indices)), len(field_indices)
        total_mean_u = np.sum([mean_u for *_, mean_u in fields], axis=0)
        block_size = max(MAX_BLOCK_ELEMENTS // (count * self.w.shape[1]), 1)
        mean_squares = np.zeros((count, count))
        for start in range(0, len(self.row_weights), block_size):
            rows = slice(start, start + block_size)
            u = np.stack([apply_weights(x[rows], self.v[i]) - mean for i, x, mean in fields], 2)
            terms = np.moveaxis(u @ u.transpose(0, 1, 3, 2), 1, -1)  # [rows, F, F, S]
            for f, (indices, x, mean_u) in enumerate(fields):
                linear = x[rows] @ self.w[indices] - self.feature_means[indices] @ self.w[indices]
                terms[:, f, f] = linear + (u[:, :, f] * (total_mean_u - mean_u)).sum(axis=-1)
            squares = self.task.center_scores(terms) ** 2
            mean_squares += np.tensordot(self.row_weights[rows], squares, 1).sum(-1)
        return mean_squares

    def _find_example(self, pair: np.ndarray, field_buckets: dict) -> InteractionExample | None:
        u = [apply_weights(x, self.v[i]) - mean for i, x, mean in map(self._slice_field, pair)]
        term, inverse_link = (u[0] * u[1]).sum(axis=-1), self.task.apply_inverse_link
        changes = inverse_link(self.raw_scores) - inverse_link(self.raw_scores - term)
        buckets = [field_buckets[f] for f in pair]
        left, right = (self.x @ build_bucket_matrix(b, len(self.w)) for b in buckets)

        def sum_by_buckets(row_values: np.ndarray) -> np.ndarray:
            return (left.T @ right.multiply(row_values[:, None])).toarray()

        fractions = np.maximum(sum_by_buckets(self.row_weights), 1e-300)
        effects = np.array([sum_by_buckets(self.row_weights * c) / fractions for c in changes.T])
        is_common = sum_by_buckets(np.ones(len(term))) >= RARE_COUNT_THRESHOLD
        ranking_scores = effects * np.sqrt(fractions) * is_common  # [S, buckets, buckets]
        if ranking_scores.max(initial=0) <= 0:
            return None
        s, i, j = map(int, np.unravel_index(ranking_scores.argmax(), ranking_scores.shape))
        return InteractionExample(buckets[0][i].name, buckets[1][j].name, effects[s, i, j], s)


def build_inspector(model: Model, rows: SparseBatch) -> ModelInspector:
    """Return an inspector of `rows`, from which `model.offset` is already subtracted."""
    (b, w, v), formulas = model.weights, model.settings.formulas
    x = rows.to_matrix(len(w), np.float64)
    raw_scores = Scorer(model.weights, formulas).compute_raw_scores(x).reshape(len(rows), -1)
    field_names, feature_fields, feature_names = model.field_names, model.feature_fields, {}
    indices = np.arange(len(feature_fields))
    if model.encoder:  # unlike an attribution, each cycle of a column is shown separately
        field_names = [field.display_name for field in model.encoder.fields]
        feature_fields = model.encoder.feature_fields
    else:
        counts = np.bincount(rows.feature_indices, minlength=1)
        has_fields = model.libffm_fields is not None and model.has_attributions
        count = max(np.count_nonzero(counts), 1) if has_fields else MAX_FEATURES
        indices = np.argsort(-counts, kind="stable")[:count]
        feature_names = dict(enumerate(f"slot {index}" for index in indices[:MAX_FEATURES]))
        feature_fields = feature_fields[indices] if has_fields else np.arange(len(indices))
        field_names = field_names if has_fields else list(feature_names.values())
    weights, x = Weights(b, w[indices], v[indices]), x[:, indices]
    row_weights = rows.weights_or_ones / rows.total_weight
    sample = SparseBatch.from_matrix(x, weights=row_weights, dtype=np.float64)
    means = compute_training_means([sample], weights, feature_fields)
    return ModelInspector(
        model.task,
        Scorer(weights, formulas),
        model.encoder.fields if model.encoder else [],
        field_names,
        feature_names,
        feature_fields,
        *reshape_by_output(weights, len(indices)),
        x,
        row_weights,
        raw_scores,
        means.feature_means,
        (x != 0).sum(axis=0) >= RARE_COUNT_THRESHOLD,
        Explainer(weights, model.task, feature_fields, means).compute_importances(sample),
    )
