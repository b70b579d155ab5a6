"""Everything that differs between regression, binary and multiclass models.

Labels have shape [rows], and are class indices or numbers. Raw scores and predictions have shape
[rows], or [rows, S] for a multiclass model, which has S > 1 outputs.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fm_graph import FM
from fmchurn.model import metrics
from fmchurn.model.metrics import Array, Metrics, OneVsRest, compute_log_loss, compute_mean
from fmchurn.settings import Settings

type Predictor = Callable[[Any], Array]  # from a matrix [rows, n] to predictions

MAX_INDICATOR_COUNT = 8  # bounds the most frequent classes that guide the analysis of columns
MIN_LINK_PROBABILITY = 1e-6  # keeps the log-odds of a probability of 0 or 1 finite


class Task(ABC):
    """A label type's link, loss, metrics and baselines. The default is one output with no link."""

    loss_name: str  # the metric that is compared with the base rate's
    primary_metric: str  # the metric that is reported with a confidence interval
    secondary_metrics: tuple[str, ...] = ()  # stored, but omitted from summaries
    linear_model_name: str
    leakage_correlation: float  # a column with this correlation to the label indicates leakage
    bin_count_factor = 1  # multiplies the bin count: a numeric label resolves finer bins

    @abstractmethod
    def compute_losses(self, labels: Array, predictions: Array) -> Array:
        """Return each row's loss, shape [rows]."""

    @abstractmethod
    def compute_divergence(self, reference: Array, predictions: Array, labels: Array) -> float:
        """Return the mean Kullback-Leibler divergence of `predictions` from `reference`."""

    @abstractmethod
    def compute_metrics(
        self, labels: Array, predictions: Array, weights: Array | None = None
    ) -> Metrics:
        """Return all the task's metrics, by name."""

    @abstractmethod
    def compute_ci_half_width(
        self, labels: Array, predictions: Array, weights: Array, groups: Array
    ) -> float | None:
        """Return half of the 95% interval of `primary_metric`, clustered by `groups` [rows]."""

    @abstractmethod
    def fit_linear(self, x: Any, labels: Array, weights: Array) -> Predictor:
        """Return a linear baseline. scikit-learn is imported late, as scoring does not need it."""

    def apply_inverse_link(self, scores: Array) -> Array:
        """Return the predictions for raw scores."""
        return scores

    def apply_link(self, predictions: Array) -> Array:
        """Return the raw scores for predictions."""
        return predictions

    def select_summary_metrics(self, values: Metrics) -> Metrics:
        """Return `values` without the `secondary_metrics`."""
        return metrics.exclude_metrics(self.secondary_metrics, values)

    def compute_base_rate(self, labels: Array, weights: Array | None = None) -> Array:
        """Return the best constant prediction, shape [] or [S]."""
        return np.asarray(compute_mean(labels, weights))

    def compute_target_scale(self, labels: Array, weights: Array) -> tuple[float, float]:
        """Return the offset and the scale that standardize the labels for training."""
        return 0.0, 1.0

    def get_strata(self, labels: Array) -> Array:
        """Return masks [rows, strata]. Both sides of a split need rows of every stratum."""
        return np.ones((len(labels), 1), bool)

    def to_numeric_targets(self, labels: Array) -> Array:
        """Return the labels as columns that can be averaged, shape [rows, columns]."""
        return labels[:, None]

    def to_one_vs_rest(self, labels: Array, predictions: Array, index: int) -> tuple[Array, Array]:
        """Return the labels and the predictions of output `index`, both of shape [rows]."""
        return labels, predictions

    def compute_ranking_scores(self, scores: Array, index: int) -> Array:
        """Return values [...] in the order of output `index`'s predictions for scores [..., S]."""
        return scores[..., index]

    def convert_ranking_scores(self, ranking_scores: Array) -> Array:
        """Return the predictions for a result of `compute_ranking_scores`."""
        return self.apply_inverse_link(ranking_scores)

    def center_scores(self, scores: Array) -> Array:
        """Return raw scores [..., S] without the component that changes no prediction."""
        return scores

    def get_predicted_class(self, predictions: Array) -> Array:
        """Return the index of each row's highest output, shape [rows]."""
        return np.zeros(len(predictions), int)

    def get_output_columns(self, predictions: Array, classes: list[str]) -> dict[str, Array]:
        """Return the columns that `predict` writes. `prediction` holds class indices."""
        return {"score": predictions}


class RegressionTask(Task):
    loss_name = primary_metric = "rmse"
    linear_model_name = "ridge regression"
    leakage_correlation, bin_count_factor = 0.99, 2

    def compute_losses(self, labels: Array, predictions: Array) -> Array:
        return (labels - predictions.astype(np.float64)) ** 2

    def compute_divergence(self, reference: Array, predictions: Array, labels: Array) -> float:
        noise = self.compute_losses(labels, reference).mean()
        return self.compute_losses(reference, predictions).mean() / (2 * noise) if noise else 0.0

    def compute_metrics(
        self, labels: Array, predictions: Array, weights: Array | None = None
    ) -> Metrics:
        squares = self.compute_losses(labels, predictions)
        mse, mae = compute_mean(squares, weights), compute_mean(np.sqrt(squares), weights)
        return {"rmse": mse**0.5, "mae": mae}

    def compute_ci_half_width(
        self, labels: Array, predictions: Array, weights: Array, groups: Array
    ) -> float | None:
        squares = self.compute_losses(labels, predictions)
        mse = compute_mean(squares, weights)
        width = metrics.compute_ci_half_width(weights / weights.sum() * (squares - mse), groups)
        return width / (2 * mse**0.5) if width else None  # the delta method, from MSE to RMSE

    def fit_linear(self, x: Any, labels: Array, weights: Array) -> Predictor:
        from sklearn.linear_model import Ridge

        return Ridge().fit(x, labels, weights).predict

    def compute_target_scale(self, labels: Array, weights: Array) -> tuple[float, float]:
        mean = compute_mean(labels, weights)
        return mean, compute_mean((labels - mean) ** 2, weights) ** 0.5 or 1.0


class _ClassificationTask(Task):
    class_count: int
    loss_name, primary_metric, linear_model_name = "log_loss", "auc", "logistic regression"
    leakage_correlation = 0.84  # an R² of 0.7

    def compute_divergence(self, reference: Array, predictions: Array, labels: Array) -> float:
        if self.class_count == 2:
            reference, predictions = (np.column_stack([1 - p, p]) for p in (reference, predictions))
        excess_loss = compute_log_loss(predictions) - compute_log_loss(reference)
        return (reference * excess_loss).sum(axis=1).mean()

    def compute_ci_half_width(
        self, labels: Array, predictions: Array, weights: Array, groups: Array
    ) -> float | None:
        problems = self._split_one_vs_rest(labels, predictions, weights)
        return metrics.compute_auc_half_width(problems, weights, groups)

    def fit_linear(self, x: Any, labels: Array, weights: Array) -> Predictor:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(solver="newton-cg").fit(x, labels, weights)

        def predict(rows: Any) -> Array:
            probabilities = np.zeros((rows.shape[0], self.class_count))  # `labels` may lack a class
            probabilities[:, model.classes_.astype(int)] = model.predict_proba(rows)
            return probabilities if self.class_count > 2 else probabilities[:, 1]

        return predict

    def _split_one_vs_rest(self, labels: Array, predictions: Any, weights: Any) -> list[OneVsRest]:
        """Return the problem of each class that has rows, weighted by the class's frequency."""
        if self.class_count == 2:
            return [(1.0, labels > 0, predictions)]
        rates = self.compute_base_rate(labels, weights)
        return [(float(rates[c]), labels == c, predictions[:, c]) for c in np.flatnonzero(rates)]


class BinaryTask(_ClassificationTask):
    class_count = 2
    secondary_metrics = ("accuracy", "precision", "recall", "f1")  # misleading for rare positives

    def apply_inverse_link(self, scores: Array) -> Array:
        return np.exp(-np.logaddexp(0, -scores))  # scipy.special is slow to import

    def apply_link(self, predictions: Array) -> Array:
        clipped = np.clip(predictions, MIN_LINK_PROBABILITY, 1 - MIN_LINK_PROBABILITY)
        return np.log(clipped / (1 - clipped))

    def compute_losses(self, labels: Array, predictions: Array) -> Array:
        return compute_log_loss(np.where(labels > 0, predictions, 1 - predictions))

    def compute_metrics(
        self, labels: Array, predictions: Array, weights: Array | None = None
    ) -> Metrics:
        log_loss = compute_mean(self.compute_losses(labels, predictions), weights)
        ranking = metrics.compute_ranking_metrics(labels, predictions, weights)
        threshold = metrics.compute_threshold_metrics(labels > 0, predictions > 0.5, weights)
        return threshold | {"auc": ranking.pop("auc"), "log_loss": log_loss} | ranking

    def get_strata(self, labels: Array) -> Array:
        return np.column_stack([labels == 0, labels > 0])


@dataclass(frozen=True)
class MulticlassTask(_ClassificationTask):
    class_count: int

    def apply_inverse_link(self, scores: Array) -> Array:
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)

    def apply_link(self, predictions: Array) -> Array:
        return self.center_scores(np.log(np.maximum(predictions, MIN_LINK_PROBABILITY)))

    def compute_losses(self, labels: Array, predictions: Array) -> Array:
        return compute_log_loss(predictions[np.arange(len(labels)), labels.astype(int)])

    def compute_metrics(
        self, labels: Array, predictions: Array, weights: Array | None = None
    ) -> Metrics:
        problems = self._split_one_vs_rest(labels, predictions, weights)
        areas = [rate * (metrics.compute_auc(y, p, weights) or 0) for rate, y, p in problems]
        return {
            "accuracy": compute_mean(self.get_predicted_class(predictions) == labels, weights),
            "auc": sum(areas) if len(areas) > 1 else None,
            "log_loss": compute_mean(self.compute_losses(labels, predictions), weights),
        }

    def compute_base_rate(self, labels: Array, weights: Array | None = None) -> Array:
        counts = np.bincount(labels.astype(int), weights, self.class_count)
        return counts / counts.sum()

    def get_strata(self, labels: Array) -> Array:
        """Return the most frequent class and the rest, so that a rare class prevents no split."""
        is_majority = labels == self.compute_base_rate(labels).argmax()
        return np.column_stack([is_majority, ~is_majority])

    def to_numeric_targets(self, labels: Array) -> Array:
        classes = np.argsort(-self.compute_base_rate(labels), kind="stable")[:MAX_INDICATOR_COUNT]
        return (labels[:, None] == classes).astype(np.float64)

    def to_one_vs_rest(self, labels: Array, predictions: Array, index: int) -> tuple[Array, Array]:
        return labels == index, predictions[:, index]

    def compute_ranking_scores(self, scores: Array, index: int) -> Array:
        return self.apply_inverse_link(scores)[..., index]

    def convert_ranking_scores(self, ranking_scores: Array) -> Array:
        return ranking_scores

    def center_scores(self, scores: Array) -> Array:
        return scores - scores.mean(axis=-1, keepdims=True)

    def get_predicted_class(self, predictions: Array) -> Array:
        return predictions.argmax(axis=1)

    def get_output_columns(self, predictions: Array, classes: list[str]) -> dict[str, Array]:
        scores = {f"score_{name}": p for name, p in zip(classes, predictions.T, strict=True)}
        return {"prediction": self.get_predicted_class(predictions)} | scores


def get_task(settings: Settings | FM) -> Task:
    """Return the task that the loss and the class count imply."""
    if settings.loss_fuc == "Squared_error":
        return RegressionTask()
    return MulticlassTask(settings.num_classes) if settings.num_classes > 2 else BinaryTask()
