"""Scoring with a trainer's current weights: the test rows, and the probes of its model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fm_graph import FM, Batch, Tensor, tf
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.model.equation import (
    INPUT_NAMES,
    OUTPUT_NAMES,
    Equation,
    bind_model,
    build_equation,
    require_self_contained,
)
from fmchurn.model.graph_scorer import GraphScorer
from fmchurn.model.metrics import Metrics
from fmchurn.model.probes import TOLERANCE, Probes, can_reproduce_scores, make_probes
from fmchurn.model.scoring import Scorer, apply_weights
from fmchurn.model.tasks import get_task
from fmchurn.training.job import TrainingJob
from fmchurn.training.trainer import Trainer, make_divergence_error
from fmchurn.utils.resources import map_in_threads

CHECKED_ROW_COUNT = 256  # training rows on which the graph is compared with NumPy


class Evaluation(NamedTuple):
    """The model's results on the test rows at one step."""

    step: int
    loss: np.float32  # `FM.compute_loss`, with the test set as one batch
    metric_name: str
    metrics: Metrics
    labels: np.ndarray
    predictions: np.ndarray

    def format_metric(self) -> str:
        """Return the exact value of the metric that `FM` streams, as text."""
        value = self.metrics[self.metric_name]
        return "n/a (one class)" if value is None else str(np.float32(value))

    def to_summary(self) -> Any:
        """Return the loss and the metric as a `tf.Summary`."""
        summary, values = tf.Summary(), {"loss": self.loss} | self.metrics
        for name in ("loss", self.metric_name):
            if values[name] is not None:
                summary.value.add(tag=f"test/{name}", simple_value=values[name])
        return summary


class Evaluator:
    """Scores rows with the trainer's graph, or faster with NumPy if that gives the same scores."""

    def __init__(self, trainer: Trainer, job: TrainingJob) -> None:
        self._trainer, self._test, fm = trainer, job.inputs.test, trainer.fm
        self._formulas = job.settings.formulas
        self._sample = next(iter(job.inputs.train)).sample(CHECKED_ROW_COUNT)
        names, v_shape = INPUT_NAMES[:2] + OUTPUT_NAMES, tuple(fm.weights.v.shape.as_list())
        self._graph_scorer = GraphScorer(trainer.session, names, v_shape)
        with trainer.session.graph.as_default():
            self._equation = build_equation(fm)
            if self._test:
                self._labels = self._test.get_targets()
                self._inputs, self._loss = _build_loss(fm, self._test)

    def describe_equation(self) -> tuple[Equation | None, Probes]:
        """Return the equation unless it is the article's, and probes with the graph's scores."""
        weights = self._trainer.weights
        scorer, probes = Scorer(weights, self._formulas), make_probes(weights)
        raw_scores, predictions = self._graph_scorer.compute_outputs(probes.rows)
        is_article = self._is_equal_to_graph(scorer, probes.rows, raw_scores, predictions)
        is_article = is_article and self._select_scorer(scorer) is scorer
        equation = None if is_article else replace(self._equation, step=self._trainer.step)
        return equation, probes._replace(raw_scores=raw_scores)

    def evaluate_model(self) -> Evaluation:
        """Return the evaluation of the trainer's current weights on the test rows."""
        assert self._test
        fm = self._trainer.fm
        scorer = self._select_scorer(Scorer(self._trainer.weights, self._formulas))
        outputs = map_in_threads(scorer.compute_outputs, self._test)
        scores, predictions = map(np.concatenate, zip(*outputs, strict=True))
        feed = {self._inputs: (scores, self._labels)}
        step, loss = self._trainer.session.run([fm.global_step, self._loss], feed)
        if not np.isfinite(loss):
            raise make_divergence_error(step)
        metrics = get_task(fm).compute_metrics(self._labels, predictions)
        return Evaluation(int(step), loss, fm.metric_name, metrics, self._labels, predictions)

    def _select_scorer(self, scorer: Scorer) -> Scorer | GraphScorer:
        """Return `scorer` if it matches the graph on the sample, and else the graph's scorer."""
        outputs = self._graph_scorer.compute_outputs(self._sample)
        return (
            scorer
            if self._is_equal_to_graph(scorer, self._sample, *outputs)
            else self._graph_scorer
        )

    def _is_equal_to_graph(
        self, scorer: Scorer, rows: SparseBatch, raw_scores: np.ndarray, predictions: np.ndarray
    ) -> bool:
        """Return whether `scorer` gives `rows` these outputs of the graph."""
        expected = get_task(self._formulas).apply_inverse_link(raw_scores)
        return (
            self._trainer.fm.factor_count == self._formulas.factor_count
            and np.allclose(predictions, expected, TOLERANCE, TOLERANCE, equal_nan=True)
            and can_reproduce_scores(scorer, rows, raw_scores)
        )


def _build_loss(fm: FM, test: Dataset) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Return placeholders for the raw scores and the labels of `test`, and their loss."""
    with tf.name_scope("evaluation/"):
        scores, labels = tf.placeholder(tf.float32), tf.placeholder(tf.float32)
        model, x = bind_model(fm, False, fm.global_step), _DatasetBatch(fm, test)
        loss = model.compute_loss(x, model.read_weights(x), scores, labels, 1.0)
    require_self_contained(fm, loss, "evaluation")
    return (scores, labels), loss


class _DatasetBatch(Batch):
    """All rows of a dataset as one batch. Only the penalty reads it."""

    def __init__(self, fm: FM, dataset: Dataset) -> None:
        self.fm, self._dataset = fm, dataset
        if fm.is_row_wise:
            self.feature_indices = np.flatnonzero(dataset.find_used_features(fm.feature_size))

    def dot(self, table: Tensor, power: int = 1) -> Tensor:
        def compute_product(table: np.ndarray) -> np.ndarray:
            matrices = (batch.to_matrix(self.fm.feature_size) for batch in self._dataset)
            columns = slice(None) if self.feature_indices is None else self.feature_indices
            return np.concatenate([apply_weights(x[:, columns] ** power, table) for x in matrices])

        return tf.numpy_function(compute_product, [self.gather_rows(table)], tf.float32)
