"""The sampler: an FM whose step is stochastic-gradient Hamiltonian Monte Carlo (SGHMC).

It samples the bias b, the coefficients z in units of their scales, shape [n, K], and the terms h
of those scales. prior.py defines h and the shapes.
"""

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from fm_graph import Batch, Tensor, Weights, tf
from fmchurn.model.scoring import uncenter_weights
from fmchurn.settings import FMFormulas, Settings
from fmchurn.solvers import prior as priors
from fmchurn.training.compiled_batch import DenseBatch
from fmchurn.training.kernels import add_rows, take_rows
from fmchurn.utils.tf_runtime import use_eager_mode

FRICTION = 0.05  # the fraction of the momentum that a step removes
MAX_STEP_SIZE = 0.12  # in posterior standard deviations
MAX_DISPLACEMENT = 0.5  # of a coordinate in one step, in prior standard deviations
MAX_CURVATURE_PRODUCT = 1.0  # bounds ε²·λ in `limit_step_size`
MAX_TEMPERATURE = 30.0  # above this mean square momentum, the step size decreases further
MIN_RELATIVE_CURVATURE = 0.3  # of the log loss, as a fraction of its curvature at the mean rates
FIXED_SCALE_FRACTION = 0.05  # the initial fraction of the steps in which h is not sampled
# During this fraction of the steps, V's shared log-scale decreases while V's step size is limited.
# Otherwise correlated features keep V too large, and its step too small, for most of the chain.
V_SHRINK_RATE, V_SHRINK_FRACTION = 0.1, 0.15
DEGREES_OF_FREEDOM = 4  # of z's Student's t prior, whose heavy tails allow a discontinuous curve
OJA_RATE, RUNNING_MEAN_RATE = 0.05, 0.02  # the update rates of the eigenvector and of the means
NOISE_OFFSET_COUNT = 46337  # a prime whose square is an int32


class SamplerConstants(NamedTuple):
    """The read-only inputs of a chain's steps."""

    prior: priors.Prior
    effective_size: Tensor  # the number of independent rows that is equivalent to the data
    step_count: Tensor
    initial_log_scales: Tensor  # [D, K]
    depths: Tensor  # [D]
    noise: Tensor  # standard normal values. Slicing them is faster than drawing in each step
    step_scale: Tensor  # multiplies every step size; below 1 after a divergence


def initialize_sampler(
    prior: priors.Prior,
    settings: Settings,
    bias: np.ndarray,
    effective_size: float,
    step_count: int,
    step_scale: float,
) -> tuple[dict[str, Tensor], SamplerConstants]:
    """Return a chain's variables and constants, as eager tensors so that no step copies them."""
    rng, is_v = np.random.default_rng(settings.seed), priors.get_factor_mask(settings)
    z = 0.3 * rng.standard_normal((settings.feature_size, len(is_v)), np.float32) * is_v
    h = np.zeros((2, prior.field_count + 1, 2 + len(is_v)))
    state = {"b": bias, "z": z, "h": h}
    state |= {f"{name}/momentum": np.zeros_like(array) for name, array in state.items()}
    state["table"] = np.zeros_like(z)  # the last step's w and V, for centered rows
    state["eigenvector"] = np.full(z.shape, np.prod(z.shape) ** -0.5)
    # Running means. The projections are those of the gradient and the momentum on the eigenvector.
    state |= {"h/square": np.zeros_like(h), "curvature": 0 * is_v, "loss": np.ones(())}
    state["projection_squares"] = np.zeros((2, len(is_v)))
    noise = rng.standard_normal(max(z.size, h.size) + NOISE_OFFSET_COUNT, np.float32)
    log_scales, depths = priors.initialize_log_scales(prior, settings), np.arange(prior.depth_count)
    arrays = effective_size, step_count, log_scales, depths, noise, step_scale
    constants = SamplerConstants(prior, *(np.asarray(array, np.float32) for array in arrays))
    with use_eager_mode():
        variables = {key: tf.Variable(np.float32(state[key]), use_resource=True) for key in state}
        constants = tf.nest.map_structure(lambda x: x if x is None else tf.constant(x), constants)
    return variables, constants


def read_sample(state: dict[str, Tensor], settings: Settings) -> Weights:
    """Return the weights of the last step as arrays, for centered rows."""
    with use_eager_mode():
        return _unpack_weights(state["b"].numpy(), state["table"].numpy(), settings)


def _unpack_weights(b: Any, table: Any, settings: Settings) -> Weights:
    """Split an [n, K] array or tensor. V has zeros in w's column, to keep a vectorizable width."""
    w, v = table[:, :: settings.fm_v_size], table * priors.get_factor_mask(settings)
    reshape = np.reshape if isinstance(table, np.ndarray) else tf.reshape
    shape = [settings.feature_size, *settings.class_axis]
    return Weights(b, reshape(w, shape), reshape(v, [*shape, settings.fm_v_size]))


class Sampler(FMFormulas):
    """`FM`'s equation and loss, with weights that are computed from `state` and an SGHMC update."""

    def __init__(
        self, settings: Settings, state: dict[str, Tensor], constants: SamplerConstants
    ) -> None:
        super().__init__(**asdict(settings))
        self._settings, self._state, self._constants = settings, state, constants
        self._is_v = priors.get_factor_mask(settings)

    def read_weights(self, x: Batch) -> Weights:
        """Return the weights that b, z and h define, for rows that are not centered."""
        prior, _, _, initial_log_scales, depths, *_ = self._constants
        self._b, self._z, self._h = (self._state[name].read_value() for name in "bzh")
        self._scales = priors.compute_scales(self._h, initial_log_scales, depths, self._is_v)
        self._sigma = take_rows(self._scales, prior.groups) * prior.is_free[:, None]
        table = self._sigma * self._z
        if prior.hats:
            hat_terms = take_rows(table, prior.hats.peaks) * prior.hats.heights[:, None]
            table += add_rows(hat_terms, prior.hats.bins, self.feature_size)
        if prior.frequencies is not None:
            means = add_rows(table * prior.frequencies[:, None], prior.fields, prior.field_count)
            table -= take_rows(means, prior.fields) * prior.is_free[:, None]
        self._state["table"].assign(table)

        weights = _unpack_weights(self._b, table, self._settings)
        if prior.means is None:
            return weights
        return uncenter_weights(self, weights, prior.means, DenseBatch(self, -prior.means[None]))

    def compute_loss(
        self, x: Batch, weights: Weights, scores: Tensor, labels: Tensor, row_weights: Tensor
    ) -> Tensor:
        """Return `FM`'s loss, and record its second derivative with respect to each score."""
        loss = super().compute_loss(x, weights, scores, labels, row_weights)
        self._batch_size = labels.shape.as_list()[0]
        if self.loss_fuc == "Squared_error":
            curvatures = 2 * row_weights
        else:
            # Its expectation is half of a row's absolute error. The floor keeps steps small for
            # separable classes, where a large step would overshoot and gain energy.
            errors = tf.gradients(loss, scores)[0] * self._batch_size
            rates = tf.reduce_mean(self.compute_predictions(scores), axis=0)
            curvatures = tf.abs(errors) / 2 + MIN_RELATIVE_CURVATURE * rates * (1 - rates)
        self._score_curvatures = tf.reshape(curvatures, [self._batch_size, -1])  # [B, scores]
        return loss

    def apply_gradients(self, loss: Tensor, x: Batch, weights: Weights, step: Tensor) -> Tensor:
        """Return the op that makes one SGHMC step of b, z and h."""
        prior, effective_size, step_count, *_, step_scale = self._constants
        state, b, z, h = self._state, self._b, self._z, self._h
        t = tf.cast(step + 1, tf.float32)  # the step number, counted from 1
        is_shared, is_v_intercept = np.zeros((2, *h.shape.as_list()), np.float32)
        is_shared[:, -1, :2] = 1  # the terms of h for all fields, and for all of w or all of V
        is_v_intercept[0, -1, 1] = 1

        # The loss is a mean. The log-likelihood is a sum, divided by any noise variance.
        loss_scale = effective_size
        if self.loss_fuc == "Squared_error":
            loss_scale /= 2 * tf.stop_gradient(update_running_mean(state["loss"], loss, t)) + 1e-8
        energy = loss_scale * loss + priors.compute_scale_penalty(self._scales, prior, self._is_v)
        b_gradient, z_gradient, h_gradient = tf.gradients(energy, [b, z, h])
        h_gradient += h

        curvature = update_running_mean(state["curvature"], self._compute_curvature(x, weights), t)
        curvature *= loss_scale
        b_curvature = tf.reshape(curvature[:: self.fm_v_size], self.class_axis)
        z_curvature = prior.variance[:, None] * self._sigma**2 * curvature
        # Use a larger step for the shared log-scale terms only. A larger step for the per-field
        # terms drives the scales of their factors to 0.
        batch_fraction = self._batch_size / effective_size
        h_scale = tf.minimum(batch_fraction + MAX_STEP_SIZE**2 / FRICTION, 1) ** is_shared
        h_curvature = update_running_mean(state["h/square"], h_gradient**2, t) * h_scale

        # At this step size, the minibatch noise is at most half of the injected noise.
        max_size = tf.minimum(tf.sqrt(FRICTION * batch_fraction), MAX_STEP_SIZE)
        limit = limit_step_size(state, z_gradient * tf.rsqrt(1 + z_curvature), self._is_v, t)
        ratio = tf.minimum(limit / max_size, 1)  # [K]
        size = step_scale * max_size * tf.minimum(t / 20, 1)
        h_size = step_scale * MAX_STEP_SIZE
        h_size *= tf.cast(t > FIXED_SCALE_FRACTION * step_count, tf.float32)

        shrink_rate = V_SHRINK_RATE * tf.cast(t <= V_SHRINK_FRACTION * step_count, tf.float32)
        state["h"].assign_add(shrink_rate * tf.log(ratio[1]) * is_v_intercept)
        z_gradient += (DEGREES_OF_FREEDOM + 1) * z / (DEGREES_OF_FREEDOM + z * z)
        # The friction is proportional to the step size, or a limited chain would be overdamped.
        return tf.group(
            self._update("z", z_gradient, z_curvature, size * ratio, FRICTION * ratio, 3 * step),
            self._update("b", b_gradient, b_curvature, size, FRICTION, 3 * step + 1),
            self._update("h", h_gradient, h_curvature, h_size, FRICTION, 3 * step + 2),
        )

    def _compute_curvature(self, x: Batch, weights: Weights) -> Tensor:
        """Return the loss's mean second derivative for an active feature's weight, shape [K]."""
        size, n = self._batch_size, self.feature_size
        score_gradients = tf.reshape(x.dot(weights.v), [size, -1]) + (1 - self._is_v)
        terms = tf.repeat(self._score_curvatures, self.fm_v_size, axis=1) * score_gradients**2
        lengths = tf.ones([size])
        if self._constants.prior.means is not None:  # a feature is more likely to be in a long row
            lengths = x.dot(tf.ones([n]), power=2) + 1e-6
        return (lengths[None] @ terms)[0] / tf.reduce_sum(lengths)

    def _update(
        self,
        name: str,
        gradient: Tensor,
        curvature: Tensor,
        size: Tensor,
        friction: Tensor,
        noise_key: Tensor,
    ) -> Tensor:
        """Return the op that steps `state[name]` by `size` posterior standard deviations."""
        shape, momentum = gradient.shape.as_list(), self._state[f"{name}/momentum"]
        # Evenly spaced offsets would always pass one coordinate's noise to the same other one.
        modulus = NOISE_OFFSET_COUNT
        offset = tf.square(noise_key % modulus * 20011 % modulus) % modulus
        noise = tf.reshape(tf.slice(self._constants.noise, [offset], [math.prod(shape)]), shape)
        step_size = size * tf.rsqrt(1 + curvature)
        updated = (1 - friction) * momentum - step_size * gradient + tf.sqrt(2 * friction) * noise
        max_momentum = MAX_DISPLACEMENT / (step_size + 1e-30)
        updated = tf.minimum(tf.maximum(updated, -max_momentum), max_momentum)
        return tf.group(momentum.assign(updated), self._state[name].assign_add(step_size * updated))


def limit_step_size(
    state: dict[str, Tensor], gradient: Tensor, is_v: np.ndarray, step_count: Tensor
) -> Tensor:
    """Update `state`, and return each column's stability limit on the step size, shape [K].

    The diagonal preconditioner ignores correlation between features, which sums their curvatures.
    A step size ε is stable only if ε²·λ < 4, where λ is the preconditioned Hessian's largest
    eigenvalue. Oja's rule tracks its eigenvector, the first principal component of `gradient` (z's
    preconditioned gradient, shape [n, K]). Along it, λ is the mean square gradient divided by the
    mean square momentum. w and V are two blocks, each with its own eigenvector and step size.
    """
    eigenvector, momentum = state["eigenvector"].read_value(), state["z/momentum"].read_value()
    is_same_block = (is_v[:, None] == is_v).astype(np.float32)
    ones = tf.ones([1, gradient.shape[0]])  # a matrix product is faster than XLA's column reduction
    sums = [ones @ (eigenvector * vector) for vector in (gradient, momentum, eigenvector)]
    dots = tf.concat(sums, 0) @ is_same_block  # [3, K]
    inverse_norm = tf.rsqrt(dots[2])
    projections = dots[:2] * inverse_norm
    squares = update_running_mean(state["projection_squares"], projections**2, step_count)
    gradient_square, temperature = tf.unstack(squares + 1e-20)
    oja_update = gradient * (OJA_RATE * projections[0] / gradient_square)
    state["eigenvector"].assign(eigenvector * inverse_norm + oja_update)
    # The chain starts with zero momentum, so the injected noise's temperature of 1 is added.
    eigenvalue = gradient_square / (tf.minimum(temperature, MAX_TEMPERATURE) + 1)
    return tf.sqrt(MAX_CURVATURE_PRODUCT / eigenvalue)


def update_running_mean(mean: Tensor, value: Tensor, step_count: Tensor) -> Tensor:
    """Add `value` to the variable `mean`, an exponential moving average, and return it."""
    rate = tf.maximum(RUNNING_MEAN_RATE, 1 / step_count)
    return mean.assign_add(rate * (value - mean)).read_value()
