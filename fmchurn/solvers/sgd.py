"""The SGD solver: train.py's optimizers, for fixed hyperparameters or data too wide for MCMC."""

import math
import threading
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fm_graph import FM, WIDE_FEATURE_COUNT, Batch, Tensor, Weights, tf
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.model.tasks import get_task
from fmchurn.model_selection.plan import SplitPlan
from fmchurn.settings import Hyperparameters, Settings
from fmchurn.solvers.base import SolverResult, compute_row_errors, standardize_targets
from fmchurn.training.batching import build_batches
from fmchurn.training.layout import Layout, choose_layout
from fmchurn.training.steps import CompiledSteps
from fmchurn.training.trainer import Trainer
from fmchurn.utils.resources import map_in_threads
from fmchurn.utils.tf_runtime import make_session_config

LEARNING_RATE, FINAL_RATE_FRACTION = 0.02, 0.02  # the initial rate, and the fraction it decays to
EPOCH_COUNT, STEP_COUNT_RANGE = 25, (800, 2000)  # the default length, clipped to this range
SELECTION_SAMPLE_SIZE = 100_000  # the maximum validation rows on which penalties are compared
INITIAL_FACTOR_SCALE = 0.02  # the standard deviation of the initial V
# The penalties on (w, V), relative to the summed loss so that they suit any row count.
DEFAULT_PENALTIES, STRONG_PENALTIES, WEAK_PENALTIES = (10, 24), (30, 216), (3, 8)
FED_PARAMETERS = ("learning_rate", "decaylearning_rate", "reg_param_w", "reg_param_v")

_build_lock = threading.Lock()  # `lru_cache` alone lets concurrent fits each build the same graph


def fit_sgd(plan: SplitPlan, on_progress: Callable[[float], None]) -> list[SolverResult]:
    """Return a model for each of `plan.training_sets`, reporting the first one's progress."""
    hyperparameters, training_sets = plan.hyperparameters, plan.training_sets
    all_rows, training_rows = training_sets[0], training_sets[-1]
    batch_size = hyperparameters.values.get("batch_size") or _choose_batch_size(len(training_rows))

    def train(rows: SparseBatch, penalties: tuple[int, int]) -> SolverResult:
        callback = on_progress if rows is all_rows else lambda _: None
        return _train_model(rows, hyperparameters, batch_size, penalties, callback)

    if hyperparameters.uses_sgd or not plan.inner_split:
        is_wide = all_rows.feature_count > WIDE_FEATURE_COUNT
        penalties = STRONG_PENALTIES if is_wide else DEFAULT_PENALTIES
        return list(map_in_threads(partial(train, penalties=penalties), training_sets))
    # The data is too wide for MCMC, so a search over three penalties replaces its learned scales.
    candidates = [STRONG_PENALTIES, DEFAULT_PENALTIES, WEAK_PENALTIES]
    validation = plan.inner_split.test.sample(SELECTION_SAMPLE_SIZE)
    models = list(map_in_threads(partial(train, training_rows), candidates))
    errors = (compute_row_errors(model, validation, plan.task) for model in models)
    best = int(np.argmin([np.average(values, weights=validation.weights) for values in errors]))
    return [train(all_rows, candidates[best]), models[best]]


def _choose_batch_size(row_count: int) -> int:
    row_counts, sizes = [1000, 2000, 5000, 200_000, 1_600_000], [256, 512, 1024, 1024, 8192]
    size = min(np.interp(row_count, row_counts, sizes), row_count)
    return row_count if row_count < 25 else 2 ** int(np.log2(size))


def _train_model(
    rows: SparseBatch,
    hyperparameters: Hyperparameters,
    batch_size: int,
    penalties: tuple[int, int],
    on_progress: Callable[[float], None],
) -> SolverResult:
    n, steps_per_epoch = rows.feature_count, max(len(rows) // batch_size, 1)
    step_count = int(np.clip(EPOCH_COUNT * steps_per_epoch, *STEP_COUNT_RANGE))
    step_count = max(step_count, 2 * steps_per_epoch)
    if n > WIDE_FEATURE_COUNT and penalties == STRONG_PENALTIES:  # rare features overfit early
        step_count = round(0.4 * step_count)
    if epoch_count := hyperparameters.values.get("epoches"):
        step_count = epoch_count * steps_per_epoch
    settings = _choose_settings(rows, hyperparameters, step_count, penalties)
    standardized, scaler = standardize_targets(rows, get_task(settings))

    # A rounded feature count and fed hyperparameters let similar fits share compiled code.
    padded_count = n if n > WIDE_FEATURE_COUNT else 128 * math.ceil(n / 128)
    penalty = float(settings.formulas.is_regularized)
    padded = replace(settings, feature_size=padded_count, reg_param_w=penalty, reg_param_v=penalty)
    data = Dataset([standardized])
    layout = choose_layout(data, padded, batch_size)
    [batches] = build_batches(data, layout, settings.seed)
    arguments = asdict(padded) | {"seed": 0, "learning_rate": 1.0, "decaylearning_rate": 1.0}
    with _build_lock:
        steps = _build_steps((layout.batch_size, layout.segment_length), **arguments)
    assert isinstance(steps.fm, ParameterizedFM)
    feed = {getattr(steps.fm, name): getattr(settings, name) for name in FED_PARAMETERS}
    if settings.formulas.is_row_wise:
        feed[steps.fm.penalty_weights] = _compute_inverse_inclusion_probability(rows, layout)

    with tf.Session(graph=steps.graph, config=make_session_config()) as session:
        trainer, is_used = Trainer(steps, session), data.find_used_features(padded_count)
        trainer.weights = _initialize_weights(scaler.initial_bias, is_used, settings)
        for step in trainer.run(batches, step_count, extra_feed=feed):
            on_progress(step / step_count)
        b, w, v = trainer.weights
    weights = scaler.restore_weights(Weights(b, w[:n], v[:n]))
    return SolverResult(weights, settings, step_count, layout.batch_size)


def _choose_settings(
    rows: SparseBatch, hyperparameters: Hyperparameters, step_count: int, penalties: tuple[int, int]
) -> Settings:
    # Weights above 1 count as duplicates of a row, and smaller ones as relative weights.
    row_count = max(rows.total_weight, len(rows))
    has_decay = hyperparameters.to_settings(feature_size=1).train_optimizer != "Ftrl"
    decay = max(FINAL_RATE_FRACTION ** (100 / step_count), 1e-30) if has_decay else None
    return hyperparameters.to_settings(
        feature_size=rows.feature_count,
        train_optimizer="LazyAdam" if rows.feature_count > WIDE_FEATURE_COUNT else "Adam",
        learning_rate=LEARNING_RATE,
        decaylearning_rate=decay,
        reg_param_w=penalties[0] / row_count,
        reg_param_v=penalties[1] / row_count,
    )


def _initialize_weights(bias: np.ndarray, is_used: np.ndarray, settings: Settings) -> Weights:
    rng, shape = np.random.default_rng(settings.seed), (*settings.class_axis, settings.fm_v_size)
    v = np.zeros((len(is_used), *shape), np.float32)
    v[is_used] = INITIAL_FACTOR_SCALE * rng.standard_normal((is_used.sum(), *shape), np.float32)
    return Weights(bias, np.zeros(v.shape[:-1]), v)


def _compute_inverse_inclusion_probability(rows: SparseBatch, layout: Layout) -> np.ndarray:
    """Return 1 / P(a batch has the feature), shape [n]."""
    counts = np.maximum(np.bincount(rows.feature_indices, minlength=layout.feature_count), 1)
    return (1 / (1 - (1 - counts / len(rows)) ** layout.batch_size)).astype(np.float32)


class ParameterizedFM(FM):
    """An `FM` whose `FED_PARAMETERS` and `penalty_weights`, shape [n], are placeholders."""

    def build(self) -> None:
        for name in FED_PARAMETERS:
            setattr(self, name, tf.placeholder_with_default(getattr(self, name), [], name))
        shape = [self.feature_size]
        self.penalty_weights = tf.placeholder_with_default(tf.ones(shape), shape, "weights")
        super().build()

    def compute_penalty(self, x: Batch, table: Tensor) -> Tensor:
        """Return the penalty. Row-wise, L2 covers only the batch's features, so they are weighted
        to make its expectation the full L2 penalty."""
        if x.feature_indices is None or self.reg_type != "l2_reg":
            return super().compute_penalty(x, table)
        weighted = x.gather_rows(self.penalty_weights) * tf.transpose(tf.square(table))
        return 0.5 * tf.reduce_sum(weighted)


@lru_cache(maxsize=16)
def _build_steps(batch_shape: tuple[int, int], **arguments: Any) -> CompiledSteps:
    """Return a graph, which holds no weights, so later fits can share it. `batch_shape` is in the
    cache key only to keep each graph small, as a new session loads all of it."""
    with tf.Graph().as_default():
        return CompiledSteps(ParameterizedFM(**arguments))
