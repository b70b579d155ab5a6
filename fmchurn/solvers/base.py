"""What both solvers share: their result, label standardization and the check against a baseline."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fm_graph import Weights
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.metrics import compute_ci_half_width, compute_mean
from fmchurn.model.scoring import Scorer
from fmchurn.model.tasks import Task
from fmchurn.model_selection.plan import SplitPlan
from fmchurn.settings import Settings

MIN_VALIDATION_ROWS = 30  # with fewer, the check uses training rows and the base rate
CHECK_SAMPLE_SIZE = 20_000  # the maximum number of rows that the check scores
# A loss is clearly worse if its excess is significant, and above both of these fractions.
MIN_EXCESS_OF_REFERENCE, MIN_EXCESS_OF_BASE_RATE = 0.1, 0.01


class SolverResult(NamedTuple):
    weights: Weights
    settings: Settings
    step_count: int
    batch_size: int


class TargetScaler(NamedTuple):
    """Solvers train on the labels (label − offset) / scale."""

    offset: float
    scale: float
    initial_bias: np.ndarray  # the score that predicts the base rate of those labels

    def restore_weights(self, weights: Weights) -> Weights:
        """Return the weights for the original labels, in float64 if those were scaled."""
        if (self.offset, self.scale) == (0, 1):
            return Weights(*(np.asarray(array, np.float32) for array in weights))
        b, w, v = (np.asarray(array, np.float64) for array in weights)
        return Weights(b * self.scale + self.offset, w * self.scale, v * self.scale**0.5)


def standardize_targets(rows: SparseBatch, task: Task) -> tuple[SparseBatch, TargetScaler]:
    """Return `rows` with standardized labels and weights of mean 1, and the labels' scaler."""
    labels, weights = np.asarray(rows.labels), np.asarray(rows.weights)
    offset, scale = task.compute_target_scale(labels, weights)
    labels, weights = (labels - offset) / scale, weights / weights.mean()
    scaler = TargetScaler(offset, scale, task.apply_link(task.compute_base_rate(labels, weights)))
    row_weights = None if (weights == 1).all() else weights.astype(np.float32)
    return replace(rows, labels=labels.astype(np.float32), weights=row_weights), scaler


@dataclass(frozen=True)
class QualityCheck:
    """Detects a model that is clearly worse than a baseline on `rows`, as a diverged one is."""

    task: Task
    rows: SparseBatch
    baseline_name: str
    baseline_errors: np.ndarray  # [rows]
    # Each model's errors by its `id`. The entry references the model, so no `id` is reused.
    _cache: dict[int, tuple[SolverResult, np.ndarray]] = field(default_factory=dict)

    def compute_loss(self, model: SolverResult) -> float:
        """Return the model's RMSE or log loss on `rows`."""
        return self._aggregate_errors(self._get_errors(model))

    def has_diverged(self, models: Sequence[SolverResult]) -> bool:
        """Return whether the final model, `models[0]`, is clearly worse than the baseline or than
        the validation model. Unlike those two, it was trained on `rows`."""
        errors, *references = *map(self._get_errors, models), self.baseline_errors
        return any(self._is_clearly_worse(errors, reference) for reference in references)

    def get_warnings(self, models: Sequence[SolverResult]) -> list[str]:
        """Return one warning if any of `models` is clearly worse than the baseline, else none."""
        for model in models:
            if self._is_clearly_worse(self._get_errors(model), self.baseline_errors):
                return [
                    f"the model is clearly worse than {self.baseline_name}: its "
                    f"{self.task.loss_name} is {self.compute_loss(model):.4g} against "
                    f"{self._aggregate_errors(self.baseline_errors):.4g}. Do not rely on its "
                    "scores; omit any hyperparameters, or increase `epoches`"
                ]
        return []

    def _is_clearly_worse(self, errors: np.ndarray, reference_errors: np.ndarray) -> bool:
        labels, weights = np.asarray(self.rows.labels), self.rows.weights_or_ones
        loss, reference_loss = map(self._aggregate_errors, (errors, reference_errors))
        base_rate_loss = self._aggregate_errors(_compute_base_rate_errors(self.rows, self.task))
        min_excess = MIN_EXCESS_OF_REFERENCE * reference_loss
        min_excess = max(min_excess, MIN_EXCESS_OF_BASE_RATE * base_rate_loss)
        # Constant labels have a base-rate loss of 0, which any MCMC model exceeds.
        if not np.ptp(labels) or loss - reference_loss <= min_excess:
            return False
        # With few rows, or with a few huge errors, a large excess may not be significant.
        differences = errors - reference_errors
        mean = compute_mean(differences, weights)
        influences = weights / weights.sum() * (differences - mean)
        is_significant = mean > compute_ci_half_width(influences, np.arange(len(labels)))
        return is_significant or loss > 2 * max(base_rate_loss, reference_loss)

    def _get_errors(self, model: SolverResult) -> np.ndarray:
        if id(model) not in self._cache:
            self._cache[id(model)] = model, compute_row_errors(model, self.rows, self.task)
        return self._cache[id(model)][1]

    def _aggregate_errors(self, errors: np.ndarray) -> float:
        mean = compute_mean(errors, self.rows.weights)
        return mean**0.5 if self.task.loss_name == "rmse" else mean


def build_quality_check(plan: SplitPlan, baseline: Future[np.ndarray] | None) -> QualityCheck:
    """Return the check. `baseline` is the linear model's predictions of `plan.inner_split.test`."""
    task, split = plan.task, plan.inner_split
    if not (split and baseline and len(split.test) >= MIN_VALIDATION_ROWS):
        rows = plan.full_set.train.sample(CHECK_SAMPLE_SIZE)
        return QualityCheck(task, rows, "the base rate", _compute_base_rate_errors(rows, task))
    rows = split.test.sample(CHECK_SAMPLE_SIZE)
    # `sample` is deterministic, so this selects the predictions of the same rows.
    predictions = replace(split.test, labels=baseline.result()).sample(CHECK_SAMPLE_SIZE).labels
    errors = task.compute_losses(np.asarray(rows.labels), np.asarray(predictions))
    return QualityCheck(task, rows, task.linear_model_name, errors)


def compute_row_errors(model: SolverResult, rows: SparseBatch, task: Task) -> np.ndarray:
    """Return the model's squared error or log loss on each row, shape [rows]."""
    predictions = Scorer(model.weights, model.settings.formulas).predict(rows)
    return task.compute_losses(np.asarray(rows.labels), predictions)


def _compute_base_rate_errors(rows: SparseBatch, task: Task) -> np.ndarray:
    labels = np.asarray(rows.labels)
    base_rate = task.compute_base_rate(labels, rows.weights_or_ones)
    return task.compute_losses(labels, np.broadcast_to(base_rate, (len(rows), *base_rate.shape)))
