"""The trainer: the state of an `FM` in one session, and its steps over a sequence of batches."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fm_graph import Weights, tf
from fmchurn.exceptions import DivergenceError
from fmchurn.training.batching import Batches
from fmchurn.training.steps import ACCUMULATOR_SIZES, Feed, Steps, expand_metric_counts
from fmchurn.utils.tf_runtime import Session, assign_variables

# Histograms and `tf.metrics.auc` raise these errors for values that are not finite.
NOT_FINITE_ERROR = re.compile(r"in summary histogram|predictions must be in")


class Trainer:
    """Trains an `FM` in a session, from another trainer's `state` or from its initializers."""

    def __init__(self, steps: Steps, session: Session, state: Any = None) -> None:
        self.steps, self.fm, self.session = steps, steps.fm, session
        self.updated_rows: np.ndarray | None = None  # if set, [n + 1] flags that `run` sets
        self.loss = np.float32("nan")  # of the last batch, before its update
        self._metric: Any = None  # if known
        self._summaries: Feed = {}
        self._pending_counts = np.zeros(ACCUMULATOR_SIZES[self.fm.metric_name])
        session.run(self.fm.rate.initializer)
        if state:
            self.state = state
        else:
            session.run(steps.initializer)

    @property
    def step(self) -> int:
        return int(self.session.run(self.fm.global_step))

    @property
    def weights(self) -> Weights:
        """The weights as arrays. Reading them raises DivergenceError unless they are finite."""
        weights = self.session.run(self.fm.weights)
        self._require_finite(weights)
        return weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        assign_variables(self.session, self.fm.weights, weights)

    @property
    def added_variables(self) -> dict[str, np.ndarray]:
        """The values of a subclass's variables, by name. Assigning sets those that are named."""
        variables = {variable.op.name: variable for variable in self.fm.added_variables}
        arrays = self.session.run(variables) if variables else {}
        self._require_finite(arrays.values())
        return arrays

    @added_variables.setter
    def added_variables(self, arrays: Mapping[str, np.ndarray]) -> None:
        if variables := [x for x in self.fm.added_variables if x.op.name in arrays]:
            assign_variables(self.session, variables, [arrays[x.op.name] for x in variables])

    @property
    def state(self) -> Any:
        """A checkpoint's arrays: each variable by its name, and the metric's pending counts."""
        variables = {variable.op.name: variable for variable in self.steps.variables}
        return self.session.run(variables) | {"tally": self._pending_counts}

    @state.setter
    def state(self, state: Any) -> None:
        values = [state[variable.op.name] for variable in self.steps.variables]
        assign_variables(self.session, self.steps.variables, values)
        self._pending_counts = state["tally"]

    def run(
        self,
        batches: Batches,
        last_step: int,
        intervals: Sequence[int] = (),
        extra_feed: Feed | None = None,
    ) -> Iterator[int]:
        """Train to `last_step`. Yield the step after each span of `Batches.iter_spans`."""
        self.session.run(self.fm.updater.initializer, extra_feed)
        layout = batches.layout
        for chunk, span in batches.iter_spans(self.step, last_step, intervals):
            try:
                result = self.steps.run_span(self.session, chunk, span, layout, extra_feed or {})
            except tf.errors.InvalidArgumentError as error:
                if NOT_FINITE_ERROR.search(error.message):
                    raise make_divergence_error(self.step + 1) from None
                raise
            step, self.loss, counts, self._metric, self._summaries = result
            if not np.isfinite(self.loss):
                raise make_divergence_error(step)
            self._pending_counts = self._pending_counts + counts
            if self.updated_rows is not None:
                start, stop = span[1:] - span[0]
                self.updated_rows[chunk["features"][start:stop].astype(np.intp)] = True
            yield int(step)

    def get_metric(self) -> np.float32:
        """Return the value of `FM.auc_score` over all batches so far."""
        if self._metric is None or self._pending_counts.any():
            self._update_metric(fetches=[])
        return self._metric

    def get_summary(self) -> bytes:
        """Return the value of `FM.summary_op`, a serialized Summary."""
        return self._summaries.get(self.fm.summary_op) or self._update_metric(self.fm.summary_op)

    def _require_finite(self, arrays: Iterable[np.ndarray]) -> None:
        if not all(np.isfinite(array).all() for array in arrays):
            raise make_divergence_error(self.step)

    def _update_metric(self, fetches: Any) -> Any:
        fm = self.fm
        labels, predictions, weights = expand_metric_counts(fm, self._pending_counts)
        feed = {fm.input_y: labels[:, None], fm.logit: predictions, fm.input_weight: weights}
        feed |= {fm.loss: self.loss, **self._summaries}
        self._metric, results = self.session.run([fm.auc_score[1], fetches], feed)
        self._pending_counts = np.zeros_like(self._pending_counts)
        return results


def make_divergence_error(step: int) -> DivergenceError:
    """Return the error for a loss or weights that are not finite at `step`."""
    return DivergenceError(
        f"training diverged at step {step}, so nothing was exported; "
        "decrease `learning_rate`, or rescale large feature values"
    )
