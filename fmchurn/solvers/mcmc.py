"""The MCMC solver: it runs the sampler's chains, and averages each chain's samples into one FM.

The final chain trains on all rows. The validation chain runs concurrently without the validation
rows, which then calibrate both models.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from fm_graph import WIDE_FEATURE_COUNT, Weights
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.exceptions import DivergenceError
from fmchurn.model.scoring import Scorer, uncenter_weights
from fmchurn.model.tasks import Task
from fmchurn.model_selection.plan import SplitPlan
from fmchurn.model_selection.training_data import EncodedSplit
from fmchurn.model_selection.weights import expand_counts
from fmchurn.settings import Hyperparameters, Settings
from fmchurn.solvers import sghmc
from fmchurn.solvers.base import QualityCheck, SolverResult, TargetScaler, standardize_targets
from fmchurn.solvers.prior import Prior, build_prior
from fmchurn.training.batching import Batches, build_batches
from fmchurn.training.layout import choose_layout
from fmchurn.training.steps import run_steps
from fmchurn.utils.resources import prefetch, require_memory
from fmchurn.utils.tf_runtime import compile_with_xla, use_eager_mode

MAX_USED_FEATURES = 1 << 17  # with more, a chain converges too slowly, and SGD is used
MAX_SHORT_ROW_LENGTH = 8  # a matrix whose rows are longer on average has a lower feature limit
MAX_UNCOMPACTED_FEATURES = 1024  # the unused columns of a wider matrix are removed for sampling
MAX_WEIGHT_COUNT = 1 << 20  # a chain with more weights gets fewer factors
MAX_WEIGHT_UPDATES = 1.5e9  # weights × steps; a chain with more gets fewer steps
WEIGHT_BUFFER_COUNT = 40  # a chain's memory in copies of its weights: temporaries and samples
BURN_IN_FRACTION = 0.3  # of the steps, which yield no samples
INTERVAL_COUNT = 60  # in a chain; each interval that ends after the burn-in yields a sample
STEP_SCALES = (1.0, 0.3, 0.1)  # multiply the step sizes of successive attempts
# In multiples of the rank: `PosteriorMean` truncates its factors from the first to the second.
MAX_BUFFERED_RANKS, TRUNCATED_RANKS = 8, 2
# The maximum validation rows for calibrating to the samples' predictions, and to the labels.
PREDICTION_SAMPLE_SIZE, LABEL_SAMPLE_SIZE = 2000, 20_000
CALIBRATION_PRIOR_SIZE = 500  # the effective rows at which labels and predictions weigh equally


def supports_mcmc(split: EncodedSplit) -> bool:
    """Return whether the training rows use few enough features for this solver."""
    rows = split.train
    # Each rare feature in a row adds sampling noise to its score, so long rows allow fewer.
    is_long = not split.encoder and len(rows.feature_indices) > MAX_SHORT_ROW_LENGTH * len(rows)
    return len(_find_used_features(rows)) <= (WIDE_FEATURE_COUNT if is_long else MAX_USED_FEATURES)


def fit_mcmc(
    plan: SplitPlan, on_progress: Callable[[float], None], get_check: Callable[[], QualityCheck]
) -> list[SolverResult]:
    """Return a model for each of `plan.training_sets`: the final one, then any validation model.

    After a divergence, the chains run again with a smaller step size for as long as that lowers
    the loss. `on_progress` receives the completed fraction of each attempt.
    """
    best_models, best_loss = list[SolverResult](), math.inf
    for step_scale in STEP_SCALES:
        try:
            models = _fit_models(plan, on_progress, step_scale)
        except DivergenceError:
            if step_scale == STEP_SCALES[-1] and not best_models:
                raise
            continue
        check = get_check()
        if not check.has_diverged(models):
            return models
        if (loss := check.compute_loss(models[0])) >= best_loss:
            break
        best_models, best_loss = models, loss
    return best_models


def _fit_models(
    plan: SplitPlan, on_progress: Callable[[float], None], step_scale: float
) -> list[SolverResult]:
    compactor, hyperparameters = build_compactor(plan.full_set), plan.hyperparameters
    training_sets = list(map(compactor.transform_rows, plan.training_sets))
    if plan.has_count_weights:
        training_sets = list(map(expand_counts, training_sets))
    config = choose_chain_config(training_sets, hyperparameters)
    subject = f"{plan.source}: {compactor.compact_count:,} features and their samples"
    require_memory(len(training_sets) * config.byte_count, subject, "fit fewer columns or classes")
    chains = list(_build_chains(plan, training_sets, config))
    rank = hyperparameters.values.get("fm_v_size", config.column_count)
    posteriors = [PosteriorMean(rank, chain.prior.importance) for chain in chains]
    split, task, predictions = plan.inner_split, plan.task, []
    validation = compactor.transform_rows(split.test.sample(LABEL_SAMPLE_SIZE)) if split else None
    subset = validation and validation.sample(PREDICTION_SAMPLE_SIZE)

    streams = [prefetch(chain.iter_samples(step_scale), lookahead=1) for chain in chains]
    for outputs in zip(*streams, strict=True):
        for posterior, (_, sample) in zip(posteriors, outputs, strict=True):
            if sample:
                posterior.add_sample(sample)
        step, sample = outputs[-1]
        if sample and subset:
            predictions.append(task.apply_inverse_link(chains[-1].compute_scores(sample, subset)))
        on_progress(step / config.step_count)

    means = [posterior.compute_weights() for posterior in posteriors]
    if validation and subset:
        # The mean score is overconfident compared with the mean of the samples' predictions.
        scores, targets = chains[-1].compute_scores(means[-1], subset), np.mean(predictions, axis=0)
        calibration = fit_calibration(scores, targets, np.asarray(subset.weights), task)
        means = list(map(calibration.transform_weights, means))
        # Only the final model is calibrated to the labels, as they evaluate the validation model.
        if not plan.has_time_feature:
            calibration = _fit_final_calibration(chains[-1], means[-1], validation, plan)
            means[0] = calibration.transform_weights(means[0])
    settings = hyperparameters.to_settings(feature_size=compactor.feature_count, fm_v_size=rank)
    models = []
    for chain, mean in zip(chains, means, strict=True):
        weights = chain.scaler.restore_weights(chain.convert_to_uncentered(mean))
        weights = compactor.expand_weights(weights)
        models.append(SolverResult(weights, settings, config.step_count, config.batch_size))
    return models


class ChainConfig(NamedTuple):
    column_count: int  # for each class: w and the factors
    batch_size: int
    step_count: int
    byte_count: int


def choose_chain_config(
    training_sets: Sequence[SparseBatch], hyperparameters: Hyperparameters
) -> ChainConfig:
    """Return the sizes that the chains on `training_sets` share. The first set has all rows."""
    rows, fixed = training_sets[0], hyperparameters.values
    row_count, min_row_count, n = len(rows), min(map(len, training_sets)), rows.feature_count
    score_count = math.prod(hyperparameters.to_settings(feature_size=1).class_axis)
    # Every step updates every weight, and the cost of a row's lookups grows with the classes.
    max_column_count = min(96 / score_count, MAX_WEIGHT_COUNT / (score_count * n))
    column_count = next((count for count in (32, 16) if count <= max_column_count), 8)
    if "fm_v_size" in fixed:
        column_count = min(column_count, 8 * math.ceil((fixed["fm_v_size"] + 1) / 8))

    weight_count = column_count * score_count * n
    default_steps = np.interp(math.log10(row_count), [2, 3.5, 4.5, 6], [1500, 3000, 4200, 2400])
    steps = min(float(default_steps), max(MAX_WEIGHT_UPDATES / weight_count, 1200))
    # Large batches allow larger steps on many rows, and amortize the cost of many features.
    size = max(1024, 48 * row_count / steps, n * row_count / max(len(rows.feature_indices), 1) / 2)
    if "epoches" in fixed:  # few epochs need small batches to make enough steps
        size = min(size, max(fixed["epoches"] * row_count / steps, 16))
    batch_size = fixed.get("batch_size") or 2 ** int(math.log2(min(size, min_row_count, 1 << 15)))
    batch_size = min(batch_size, min_row_count)
    if "epoches" in fixed:
        steps = fixed["epoches"] * (row_count // batch_size)
    else:
        steps = 10 * INTERVAL_COUNT * round(steps / INTERVAL_COUNT / 10)
    return ChainConfig(column_count, batch_size, int(steps), 4 * WEIGHT_BUFFER_COUNT * weight_count)


class Chain(NamedTuple):
    """The inputs of one Markov chain. Its samples are for centered rows and standardized labels."""

    settings: Settings
    scaler: TargetScaler
    prior: Prior
    batches: Batches
    effective_size: float  # the number of independent rows that is equivalent to its data
    step_count: int

    def iter_samples(self, step_scale: float) -> Iterator[tuple[int, Weights | None]]:
        """Run the chain, and yield (step, sample) at intervals. Samples in the burn-in are None."""
        settings, scaler, prior, batches, effective_size, step_count = self
        state, constants = sghmc.initialize_sampler(
            prior, settings, scaler.initial_bias, effective_size, step_count, step_scale
        )
        cross, interval = batches.layout.feature_cross, max(step_count // INTERVAL_COUNT, 1)
        members = tuple(map(tuple, cross.members.tolist())) if cross else None
        run_span = _compile_steps(members, **asdict(replace(settings, seed=0)))
        for chunk, span in batches.iter_spans(0, step_count, [interval]):
            with use_eager_mode():
                step, loss, _ = (x.numpy() for x in run_span(state, constants, chunk, span))
            if not np.isfinite(loss):
                message = f"the sampler diverged at step {step}; check the data for extreme values"
                raise DivergenceError(message)
            if step % interval == 0 or step == step_count:
                is_past_burn_in = step > BURN_IN_FRACTION * step_count
                yield step, sghmc.read_sample(state, settings) if is_past_burn_in else None

    def convert_to_uncentered(self, weights: Weights) -> Weights:
        """Return the equivalent of a sample's weights for rows that are not centered."""
        fm, means = self.settings.formulas, self.prior.means
        return weights if means is None else uncenter_weights(fm, weights, means)

    def compute_scores(self, weights: Weights, rows: SparseBatch) -> np.ndarray:
        """Return the raw scores of `rows` under a sample's weights, shape [rows] or [rows, C]."""
        scorer = Scorer(self.convert_to_uncentered(weights), self.settings.formulas)
        return scorer.compute_raw_scores(rows)


def _build_chains(
    plan: SplitPlan, training_sets: Sequence[SparseBatch], config: ChainConfig
) -> Iterator[Chain]:
    """Yield a chain for each set. All have the first one's layout, to share its compiled steps."""
    settings = plan.hyperparameters.to_settings(feature_size=training_sets[0].feature_count)
    settings, layout = replace(settings, fm_v_size=config.column_count), None
    for rows in training_sets:
        effective_size = min(plan.get_effective_sample_size(rows), len(rows))
        standardized, scaler = standardize_targets(rows, plan.task)
        prior, data = build_prior(standardized, plan.full_set.encoder), Dataset([standardized])
        layout = layout or choose_layout(data, settings, config.batch_size)
        [batches] = build_batches(data, layout, settings.seed)
        yield Chain(settings, scaler, prior, batches, effective_size, config.step_count)


@lru_cache(maxsize=16)
def _compile_steps(members: tuple | None, **arguments: Any) -> Callable[..., Any]:
    """Return the sampler's loop. It holds no weights, so all chains of a process can share it."""

    def run_span(state: Any, constants: sghmc.SamplerConstants, chunk: Any, span: Any) -> Any:
        sampler = sghmc.Sampler(Settings(**arguments), state, constants)
        return run_steps(sampler, chunk, span, np.array(members, np.int32) if members else None)

    return compile_with_xla(run_span)


class PosteriorMean:
    """Averages the samples' b, w and V·Vᵀ, in which a score is linear, and truncates V to `rank`.

    `importance`, shape [n], weights each feature's factors in the truncation.
    """

    def __init__(self, rank: int, importance: np.ndarray) -> None:
        self._rank, self._row_scales = rank, np.sqrt(importance)[:, None]
        self._count, self._b, self._w = 0, np.zeros(()), np.zeros(())
        self._factors: list[np.ndarray] = []  # concatenated as U, U·Uᵀ is the sum of V·Vᵀ

    def add_sample(self, sample: Weights) -> None:
        """Add a sample to the sums."""
        self._count, self._b, self._w = self._count + 1, self._b + sample.b, self._w + sample.w
        self._factors.append(sample.v)
        rank = max(self._rank, sample.v.shape[-1])
        if sum(v.shape[-1] for v in self._factors) >= MAX_BUFFERED_RANKS * rank:
            self._factors = [self._truncate_factors(TRUNCATED_RANKS * rank)]

    def compute_weights(self) -> Weights:
        """Return the mean, with the factors in order of decreasing eigenvalue."""
        v = self._truncate_factors(self._rank) / np.float32(self._count**0.5)
        return Weights(self._b / self._count, self._w / self._count, v)

    def _truncate_factors(self, rank: int) -> np.ndarray:
        by_class = np.moveaxis(np.concatenate(self._factors, axis=-1), 0, -2)  # [..., n, factors]
        weighted = by_class * self._row_scales
        gram = (weighted.mT @ weighted).astype(np.float64)
        axes = np.linalg.eigh(gram).eigenvectors[..., ::-1][..., :rank].astype(np.float32)
        v = np.moveaxis(by_class @ axes, -2, 0)
        return np.pad(v, [(0, 0)] * (v.ndim - 1) + [(0, rank - v.shape[-1])])


class AffineCalibration(NamedTuple):
    factor: float
    shift: np.ndarray  # [] or [C]

    def transform_weights(self, weights: Weights) -> Weights:
        """Return the weights whose scores are factor × score + shift."""
        b, w, v = weights
        return Weights(b * self.factor + self.shift, w * self.factor, v * self.factor**0.5)


def fit_calibration(
    scores: np.ndarray, targets: np.ndarray, weights: np.ndarray, task: Task
) -> AffineCalibration:
    """Return the calibration of `scores` that minimizes their loss on the soft labels `targets`."""
    weights, shape = weights / weights.sum(), scores.shape[1:]
    mean = weights @ scores
    centered, identity = scores - mean, np.append(1.0, np.zeros(mean.size))

    def compute_gradient(x: np.ndarray) -> np.ndarray:
        errors = task.apply_inverse_link(x[0] * centered + mean + x[1:].reshape(shape)) - targets
        factor_gradient = np.sum(weights @ (errors * centered)) / (centered.var() + 1e-12)
        # The last term selects the identity if the gradient is 0 everywhere.
        return np.append(factor_gradient, weights @ errors) + 1e-6 * (x - identity)

    bounds = [0] + [-np.inf] * mean.size, [2] + [np.inf] * mean.size
    root = least_squares(compute_gradient, identity, bounds=bounds, gtol=None).x
    return AffineCalibration(float(root[0]), (1 - root[0]) * mean + root[1:].reshape(shape))


def fit_label_calibration(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, effective_size: float, task: Task
) -> AffineCalibration:
    """Return the calibration to `labels`, shrunk toward the identity for a small `effective_size`.
    It ignores the mean residual, because the final chain was trained on these labels."""
    predictions = task.apply_inverse_link(scores)
    outcomes = labels[:, None] == np.arange(scores.shape[1]) if scores.ndim > 1 else labels
    residuals = outcomes - predictions
    residuals -= np.average(residuals, axis=0, weights=weights)
    fraction = effective_size / (effective_size + CALIBRATION_PRIOR_SIZE)
    return fit_calibration(scores, predictions + fraction * residuals, weights, task)


def _fit_final_calibration(
    chain: Chain, weights: Weights, rows: SparseBatch, plan: SplitPlan
) -> AffineCalibration:
    labels = (np.asarray(rows.labels) - chain.scaler.offset) / chain.scaler.scale
    scores, size = chain.compute_scores(weights, rows), plan.get_effective_sample_size(rows)
    return fit_label_calibration(scores, labels, np.asarray(rows.weights), size, plan.task)


class FeatureCompactor(NamedTuple):
    """Removes the unused features of a wide matrix, as each feature costs time in every step."""

    used_features: np.ndarray
    feature_count: int
    compact_count: int  # at least len(used_features)

    def transform_rows(self, rows: SparseBatch) -> SparseBatch:
        """Return `rows` with `compact_count` features."""
        if self.compact_count == self.feature_count:
            return rows
        index_map = np.zeros(self.feature_count, np.min_scalar_type(self.compact_count))
        index_map[self.used_features] = np.arange(len(self.used_features))
        indices = index_map[rows.feature_indices]
        return replace(rows, feature_indices=indices, feature_count=self.compact_count)

    def expand_weights(self, weights: Weights) -> Weights:
        """Return the weights of all `feature_count` features, with 0 for the unused ones."""
        if self.compact_count == self.feature_count:
            return weights
        used = self.used_features
        w, v = (np.zeros((self.feature_count, *x.shape[1:]), x.dtype) for x in weights[1:])
        w[used], v[used] = weights.w[: len(used)], weights.v[: len(used)]
        return Weights(weights.b, w, v)


def build_compactor(split: EncodedSplit) -> FeatureCompactor:
    """Return the compactor for `split.train`. For a table or a narrow matrix it is the identity."""
    n = split.train.feature_count
    if split.encoder or n <= MAX_UNCOMPACTED_FEATURES:
        return FeatureCompactor(np.arange(n), n, n)
    used = _find_used_features(split.train)
    # Each feature count is compiled separately, so counts are rounded up to a power of 1.1.
    rounded_count = math.ceil(1.1 ** math.ceil(math.log(max(len(used), 1), 1.1)))
    return FeatureCompactor(used, n, min(max(rounded_count, len(used)), n))


def _find_used_features(rows: SparseBatch) -> np.ndarray:
    is_used = np.zeros(rows.feature_count, bool)
    is_used[rows.feature_indices] = True
    return np.flatnonzero(is_used)
