"""Drift from the training data: each field's population stability index (PSI) over buckets, and
the anomalies that buckets hide."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.evaluation import buckets
from fmchurn.evaluation.buckets import Bucket, format_quantity
from fmchurn.model.metadata import FeatureMeans
from fmchurn.model.model import Model
from fmchurn.preprocessing.column_types import RARE_COUNT_THRESHOLD
from fmchurn.preprocessing.encoder import Field

MODERATE_PSI_THRESHOLD = 0.1  # the conventional lower bound of moderate drift
LARGE_PSI_THRESHOLD = 0.25  # the conventional lower bound of large drift
WARNING_PSI_THRESHOLD = 0.5  # `predict` warns if the PSI exceeds its noise level by this much
MIN_PSI_FRACTION = 1e-3  # floor on a bucket's fraction, which keeps its logarithm finite
MIN_CATEGORY_FRACTION = 0.01  # of the training rows; less frequent categories get one bucket
DRIFT_RANGE_COUNT = 10  # maximum number of ranges of a numeric field
RANGE_MARGIN = 0.25  # of the training range; a count such as tenure exceeds its maximum slightly
MIN_OUTSIDE_FRACTION = 0.005  # of the rows, beyond that margin


class FieldDrift(NamedTuple):
    """One field's PSI, and the bucket whose fraction of the rows increased most."""

    field_name: str
    psi: float
    noise_level: float  # the PSI that sampling error rarely exceeds at these row counts
    bucket_name: str
    training_fraction: float
    current_fraction: float
    is_oov_bucket: bool
    anomaly: str | None = None  # a phrase on a large change that the PSI does not show

    @property
    def has_drifted(self) -> bool:
        return bool(self.anomaly) or self.psi >= MODERATE_PSI_THRESHOLD + self.noise_level

    @property
    def is_extreme(self) -> bool:
        return self.psi >= WARNING_PSI_THRESHOLD + self.noise_level

    @property
    def severity(self) -> str:
        if not self.has_drifted:
            return "steady" if self.psi < MODERATE_PSI_THRESHOLD else "could be chance"
        is_large = self.anomaly or self.psi >= LARGE_PSI_THRESHOLD
        return "moved a lot" if is_large else "moved a little"

    def describe(self, rows: str = "rows") -> str:
        """Return a phrase such as "52% of rows are North, up from 25%"."""
        current, training, name = self.current_fraction, self.training_fraction, self.bucket_name
        return self.anomaly or f"{current:.0%} of {rows} are {name[:60]}, up from {training:.0%}"


class DriftMonitor:
    """Accumulates the feature sums of scored rows, to compare with those of training."""

    def __init__(self, model: Model) -> None:
        self._model, encoder = model, model.encoder
        # The time and the calendar are expected to move.
        fields = [f for f in encoder.fields if not f.cycle] if encoder else []
        self._fields = [f for f in fields if encoder and f.name not in encoder.time_names]
        self._time_field = next((f for f in fields if f.knots and f not in self._fields), None)
        self._sums = np.zeros(encoder.feature_count if encoder else 0)
        self._row_count, self._input_row_count, self._outside_counts = 0, 0, Counter[str]()

    def add(self, rows: SparseBatch, columns: Sequence[Column] = ()) -> None:
        """Add encoded `rows`, which may be a sample of the encoder's input `columns`."""
        if not self._model.encoder:
            return
        self._sums += rows.compute_feature_sums(len(self._sums))
        self._row_count += len(rows)
        self._input_row_count += len(columns[0].value_indices) if columns else 0
        for field, column in zip(self._model.encoder.inputs, columns, strict=False):
            if field.max_value is not None:
                values, low, high = field.parse_column(column), field.knots[0], field.max_value
                distances = np.where(
                    np.isfinite(values), np.maximum(low - values, values - high), 0
                )
                self._outside_counts[field.name] += column.counts @ (
                    distances > RANGE_MARGIN * (high - low)
                )

    def compute_drifts(self) -> list[FieldDrift]:
        """Return the drift of every field: anomalies first, and then in descending order of PSI."""
        drifts = map(partial(self._compute_drift, self._select_reference()), self._fields)
        return sorted(drifts, key=lambda drift: (not drift.anomaly, -drift.psi))

    def get_notes(self) -> list[str]:
        """Return a line for each field with extreme drift. Unknown values have separate notes."""
        small = {field.name for field in self._fields if not field.is_high_cardinality}
        return [
            f"{drift.field_name} has moved far from training: {drift.describe()}; "
            "check its units and its source"
            for drift in self.compute_drifts()
            if drift.anomaly
            or (drift.is_extreme and drift.field_name in small and not drift.is_oov_bucket)
        ]

    def has_training_rows(self) -> bool:
        """Return whether the rows have the count and the feature means of the training rows."""
        means, row_count = self._get_training_means()
        if self._row_count != row_count or not self._sums.any():
            return False
        return np.allclose(self._sums / self._sums.sum(), means / means.sum(), 1e-4, 0)

    def _get_training_means(self) -> FeatureMeans:
        means = self._model.means.feature_means if self._model.means else self._sums
        return FeatureMeans(means[: len(self._sums)], self._model.training.row_count)

    def _select_reference(self) -> FeatureMeans:
        """Return the latest training periods, unless the rows' times resemble all of them more."""
        training, latest, field = (
            self._get_training_means(),
            self._model.latest_means,
            self._time_field,
        )
        if not (latest and field):
            return latest or training
        ranges = buckets.build_range_buckets(field, training.means, DRIFT_RANGE_COUNT)
        return min(
            latest, training, key=lambda sums: self._compare_buckets(sums, field, ranges).psi
        )

    def _compute_drift(self, reference: FeatureMeans, field: Field) -> FieldDrift:
        means, row_count = reference
        is_common = means >= max(MIN_CATEGORY_FRACTION, RARE_COUNT_THRESHOLD / row_count)
        field_buckets = buckets.build_buckets(field, means, is_common, DRIFT_RANGE_COUNT)
        drift = self._compare_buckets(reference, field, field_buckets)
        anomaly = self._describe_outside_values(field)
        if not (anomaly or (drift.is_extreme and not field.is_high_cardinality)):
            describe = self._describe_rescaling if field.knots else self._describe_collapse
            anomaly = describe(reference, field)
        return drift._replace(anomaly=anomaly)

    def _compare_buckets(
        self, reference: FeatureMeans, field: Field, field_buckets: Sequence[Bucket]
    ) -> FieldDrift:
        """Compare the distributions of the rows that are in one of `field_buckets`."""
        sums, count = np.stack([reference.means, self._sums]), len(field_buckets)
        totals = sums @ buckets.build_bucket_matrix(field_buckets, len(self._sums))
        fractions = totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300)
        training, current = np.maximum(fractions, MIN_PSI_FRACTION)
        psi = float((current - training) @ np.log(current / training))
        # Without drift, PSI / (1/n + 1/m) is approximately χ² with one degree of freedom per
        # bucket. The noise level is its mean plus four standard deviations.
        coverage = totals.sum(axis=1) / np.maximum(
            sums[:, field.feature_indices].sum(axis=1), 1e-300
        )
        row_counts = np.maximum(coverage * [reference.row_count, self._row_count], 1e-9)
        noise_level = (count + 4 * (2 * count) ** 0.5) * (1 / row_counts).sum()
        index = int(np.argmax(fractions[1] - fractions[0]))
        largest_increase = field_buckets[index].name, fractions[0, index], fractions[1, index]
        return FieldDrift(field.name, psi, noise_level, *largest_increase, index == count - 1)

    def _describe_outside_values(self, field: Field) -> str | None:
        count, fraction = self._outside_counts[field.name], 5 / self._model.training.row_count
        if count < max((MIN_OUTSIDE_FRACTION + fraction) * self._input_row_count, 5):
            return None
        low, high = (format_quantity(field, x or 0) for x in (field.knots[0], field.max_value))
        fraction = count / self._input_row_count
        return f"{fraction:.1%} of rows are far outside the training range of {low} to {high}"

    def _describe_rescaling(self, reference: FeatureMeans, field: Field) -> str | None:
        """Compare the other values of a number that mostly has one, such as 0."""
        means, mode = (
            reference.means.copy(),
            field.knot_indices[reference.means[field.knot_indices].argmax()],
        )
        if means[mode] <= means[field.knot_indices].sum() / 2:
            return None
        means[mode] = 0
        ranges = buckets.build_range_buckets(field, means, 4)
        ranges = [Bucket(name, [i for i in indices if i != mode]) for name, indices in ranges]
        ranges = [bucket for bucket in ranges if bucket.feature_indices]
        drift = self._compare_buckets(reference, field, ranges) if ranges else None
        return drift.describe("its uncommon values") if drift and drift.is_extreme else None

    def _describe_collapse(self, reference: FeatureMeans, field: Field) -> str | None:
        indices = list(field.get_categories().values())
        means, sums = reference.means[indices], self._sums[indices]
        if field.column_type != "category" or not (means.any() and sums.any()):
            return None
        known_count = self._row_count * sums.sum() / self._sums[field.feature_indices].sum()
        expected, actual = (
            (1 - (1 - means / means.sum()) ** known_count).sum(),
            np.count_nonzero(sums),
        )
        if expected < RARE_COUNT_THRESHOLD or actual > expected / 4:
            return None
        return f"only {actual:,} known values occur, where about {expected:,.0f} are expected"
