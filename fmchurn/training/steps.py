"""Two ways to run the steps of an `FM`: the article's loop, and many steps compiled by XLA.

The compiled steps do not feed the streaming metric. They accumulate a few counts, which are then
fed as weighted pseudo-samples that give `tf.metrics` the same totals as the rows would.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fm_graph import FM, Tensor, tf
from fmchurn.data.dataset import SparseBatch
from fmchurn.model.equation import bind_model
from fmchurn.training.compiled_batch import DenseBatch, PackedBatch
from fmchurn.training.layout import Chunk, Layout
from fmchurn.utils.tf_runtime import Session, compile_with_xla, lock_graph

AUC_BUCKET_COUNT = 199  # the intervals between the 200 thresholds of `tf.metrics.auc`
ACCUMULATOR_SIZES = {"auc": 2 * AUC_BUCKET_COUNT, "accuracy": 2, "rmse": 2}  # by `FM.metric_name`

type Placeholders = dict[str, Tensor]
type Feed = Mapping[Tensor, Any]
# Given a model, a session and (x, y) batches, it yields (step, loss, metric, summary) for each.
type ArticleLoop = Callable[[FM, Session, Iterable[tuple]], Iterator[tuple]]


class SpanResult(NamedTuple):
    """The state after a span of steps. A loss that is not finite ends a span early."""

    step: int
    loss: np.float32  # of the last batch, before its update
    counts: Any = 0  # that `fm.auc_score` still lacks
    metric: np.float32 | None = None  # if it lacks none
    summaries: Feed = {}  # the values of the summary ops that needed the last batch


class Steps(ABC):
    """The training steps of an `FM` that has its own graph. Any number of sessions can run them."""

    def __init__(self, fm: FM) -> None:
        self.fm, self.graph = fm, fm.loss.graph
        with self.graph.as_default():
            variables = tf.global_variables()
            self.synchronized_variables = [x for x in variables if x is not fm.global_step]
            self.variables = variables + tf.local_variables()
            self.initializer = tf.variables_initializer(self.variables)
            if len(fm.summary_op.op.inputs) < len(tf.get_collection(tf.GraphKeys.SUMMARIES)):
                fm.summary_op = tf.summary.merge_all()  # a subclass added some after `FM.build`

    @abstractmethod
    def run_span(
        self, session: Session, chunk: Chunk, span: np.ndarray, layout: Layout, feed: Feed
    ) -> SpanResult:
        """Run a span from `Batches.iter_spans`. `feed` is for any placeholders of a subclass."""


class FedSteps(Steps):
    """One `session.run` for each batch, in `loop`."""

    def __init__(self, fm: FM, loop: ArticleLoop) -> None:
        super().__init__(fm)
        self._loop = loop

    def run_span(
        self, session: Session, chunk: Chunk, span: np.ndarray, layout: Layout, feed: Feed
    ) -> SpanResult:
        first_step, start, stop = span
        rows = (layout.unpack_batch(chunk, step - first_step) for step in range(start, stop))
        batches = (to_model_inputs(self.fm, batch) for batch in rows)
        for step, loss, metric, summary in self._loop(self.fm, session, batches):
            result = SpanResult(step, loss, 0, metric, {self.fm.summary_op: summary})
            if not np.isfinite(loss):
                break
        return result


class CompiledSteps(Steps):
    """Many steps in each `session.run`. A subclass's summaries run every `summary_every` steps."""

    def __init__(self, fm: FM, summary_every: int = 0) -> None:
        super().__init__(fm)
        names = [f"summaries/{name}" for name in ("loss", fm.metric_name, "FM_W", "FM_V")]
        self._added_summaries = [x for x in fm.summary_op.op.inputs if x.op.name not in names]
        self._summary_every = summary_every if self._added_summaries else 0
        self._loops: dict[tuple, tuple[Placeholders, Any]] = {}
        self._lock = threading.Lock()

    def run_span(
        self, session: Session, chunk: Chunk, span: np.ndarray, layout: Layout, feed: Feed
    ) -> SpanResult:
        fm, (inputs, outputs) = self.fm, self._get_loop(chunk, layout)
        feed = {inputs[name]: array for name, array in chunk.items()} | dict(feed)
        first_step, start, stop = span
        if not self._summary_every or stop % self._summary_every:
            return SpanResult(*session.run(outputs, feed | {inputs["range"]: span}))
        # As in the article's loop, those summaries see the last batch before its update.
        before = SpanResult(*session.run(outputs, feed | {inputs["range"]: span - (0, 0, 1)}))
        if not np.isfinite(before.loss):
            return before
        x, y = to_model_inputs(fm, layout.unpack_batch(chunk, stop - 1 - first_step))
        batch_feed = {fm.input_x: x, fm.input_y: y, fm.is_training: True}
        batch_feed[fm.auc_score[1]] = session.run(fm.auc_score[0])  # or it would add the batch
        values = session.run(self._added_summaries, batch_feed)
        last_span = first_step, stop - 1, stop
        step, loss, counts = session.run(outputs, feed | {inputs["range"]: last_span})
        summaries = dict(zip(self._added_summaries, values, strict=True))
        return SpanResult(step, loss, before.counts + counts, None, summaries)

    def _get_loop(self, chunk: Chunk, layout: Layout) -> tuple[Placeholders, Any]:
        """Return the placeholders for chunks of this shape, and the outputs of `run_steps`."""
        constants = layout.feature_cross and layout.feature_cross.members, layout.field_columns
        shapes = tuple((name, array.dtype, array.shape) for name, array in chunk.items())
        key = (shapes, *(None if array is None else array.tobytes() for array in constants))
        with self._lock:
            if key not in self._loops:
                with lock_graph(self.graph):  # or another session could load incomplete ops
                    self._loops[key] = self._build_loop(shapes, *constants)
        return self._loops[key]

    def _build_loop(self, shapes: tuple, members: Any, columns: Any) -> tuple[Placeholders, Any]:
        with self.graph.as_default(), tf.name_scope("compiled_steps"):
            inputs = {name: tf.placeholder(dtype, shape, name) for name, dtype, shape in shapes}
            span = tf.placeholder(tf.int32, [3], "range")
            fm, size = self.fm, ACCUMULATOR_SIZES[self.fm.metric_name]
            loop = compile_with_xla(lambda: run_steps(fm, inputs, span, members, columns, size))
            step, loss, counts = loop()
            return inputs | {"range": span}, (tf.assign(self.fm.global_step, step), loss, counts)


def to_model_inputs(fm: FM, batch: SparseBatch) -> tuple[Any, np.ndarray]:
    """Return the values for `fm.input_x` and `fm.input_y`."""
    x, y = batch.to_matrix(fm.feature_size), np.asarray(batch.labels)[:, None]
    if not fm.sparse:
        return x.toarray(), y
    return tf.SparseTensorValue(np.column_stack(x.tocoo().coords), x.data, x.shape), y


def run_steps(
    fm: FM,
    chunk: Placeholders,
    span: Tensor,
    members: np.ndarray | None,
    field_columns: np.ndarray | None = None,
    count_size: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a span from `Batches.iter_spans`, stopping early at a loss that is not finite.

    Return the next step, the last loss and the metric's counts, shape [count_size].
    `members` is `FeatureCross.members`, if the layout has one.
    """
    first_step, start, stop = tf.unstack(span)

    def run_step(step: Tensor, _: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Not array[...], whose index XLA would compile as a constant.
        arrays = {name: tf.gather(array, step - first_step) for name, array in chunk.items()}
        model, labels = bind_model(fm, True, step), arrays["labels"]
        row_weights = arrays.get("weights", tf.ones_like(labels))
        x = (
            DenseBatch(fm, arrays["x"])
            if "x" in arrays
            else PackedBatch(fm, arrays, members, field_columns)
        )
        weights = model.read_weights(x)
        scores = model.forward(x, weights)
        if isinstance(x, PackedBatch):
            scores = x.merge_products(scores)
        loss = model.compute_loss(x, weights, scores, labels, row_weights)
        if count_size:
            predictions = model.compute_predictions(scores)
            counts += _compute_metric_counts(fm, labels, predictions, row_weights)
        with tf.control_dependencies([model.apply_gradients(loss, x, weights, step)]):
            return step + 1, tf.identity(loss), counts

    def should_continue(step: Tensor, loss: Tensor, _: Tensor) -> Tensor:
        return (step < stop) & tf.is_finite(loss)

    return tf.while_loop(should_continue, run_step, (start, 0.0, tf.zeros(count_size)))


def _compute_metric_counts(fm: FM, labels: Tensor, predictions: Tensor, weights: Tensor) -> Tensor:
    if fm.metric_name == "rmse":  # the sum of squared errors, and the total weight
        squares = weights * tf.square(labels - predictions)
        return tf.stack([tf.reduce_sum(squares), tf.reduce_sum(weights)])
    if fm.metric_name == "accuracy":  # the weights of correct rows and of incorrect rows
        is_wrong = tf.not_equal(tf.argmax(predictions, 1), tf.cast(labels, tf.int64))
        return tf.unsorted_segment_sum(weights, tf.cast(is_wrong, tf.int32), 2)
    # The weight in each bucket of predictions, for negative rows and then for positive rows.
    buckets = tf.clip_by_value(tf.ceil(predictions * AUC_BUCKET_COUNT) - 1, 0, AUC_BUCKET_COUNT - 1)
    indices = tf.cast(labels * AUC_BUCKET_COUNT + buckets, tf.int32)
    return tf.unsorted_segment_sum(weights, indices, 2 * AUC_BUCKET_COUNT)


def expand_metric_counts(fm: FM, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, predictions and weights of pseudo-samples that have these counts."""
    if fm.metric_name == "rmse":
        return np.zeros(1), np.sqrt(counts[:1] / (counts[1] or 1)), counts[1:]
    if fm.metric_name == "accuracy":
        return np.zeros(2), np.eye(2, fm.num_classes), counts
    midpoints = (np.arange(AUC_BUCKET_COUNT) + 0.5) / AUC_BUCKET_COUNT
    return np.repeat([0, 1], AUC_BUCKET_COUNT), np.tile(midpoints, 2), counts
