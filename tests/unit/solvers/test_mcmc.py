"""The MCMC solver's averaging, calibration and retries, without running a chain."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.references import sigmoid

from fm_graph import Weights
from fmchurn.exceptions import DivergenceError
from fmchurn.model.tasks import BinaryTask
from fmchurn.solvers import mcmc

ROW_COUNT = 20_000


@pytest.mark.parametrize("class_axis", [(), (3,)])
def test_posterior_mean_averages_bias_linear_weights_and_pair_weights(class_axis):
    rng = np.random.default_rng(0)
    # All samples lie in one subspace of dimension 5, so truncation to rank 5 is lossless.
    basis, posterior = rng.normal(size=(12, *class_axis, 5)), mcmc.PosteriorMean(5, rng.random(12))
    samples = [basis @ rng.normal(size=(5, 3)) for _ in range(40)]
    for index, v in enumerate(samples):
        posterior.add_sample(Weights(np.full(class_axis, index), v[..., 0], v))
    b, w, v = posterior.compute_weights()
    actual, *pair_weights = (np.einsum("i...k,j...k->ij...", x, x) for x in [v, *samples])
    np.testing.assert_allclose(actual, np.mean(pair_weights, axis=0), atol=1e-3)
    np.testing.assert_allclose(w, np.mean(samples, axis=0)[..., 0])
    assert (b == 19.5).all()


def test_fit_calibration_recovers_factor_and_shift():
    scores = np.random.default_rng(0).normal(-1, 2, ROW_COUNT)
    targets = sigmoid(0.6 * scores + 0.2)
    calibration = mcmc.fit_calibration(scores, targets, np.ones(ROW_COUNT), BinaryTask())
    assert (calibration.factor, calibration.shift) == pytest.approx((0.6, 0.2), abs=1e-3)


@pytest.mark.parametrize(("size", "expected", "tolerance"), [(10, 1, 0.05), (ROW_COUNT, 0.5, 0.06)])
def test_label_calibration_follows_labels_by_effective_size(size, expected, tolerance):
    rng = np.random.default_rng(0)
    scores = rng.normal(-1, 2, ROW_COUNT)
    labels = rng.random(ROW_COUNT) < sigmoid(0.5 * scores)
    calibration = mcmc.fit_label_calibration(scores, labels, np.ones(ROW_COUNT), size, BinaryTask())
    assert calibration.factor == pytest.approx(expected, abs=tolerance)


def fit_with_losses(monkeypatch, losses):
    """Return the loss of the model that `fit_mcmc` selects, and the step scales that it tried.

    Each attempt has the next of `losses`. It has diverged if that is above 1, and raises if None.
    """
    step_scales = []

    def fit_models(plan, on_progress, step_scale):
        step_scales.append(step_scale)
        if (loss := losses[len(step_scales) - 1]) is None:
            raise DivergenceError("diverged")
        return [loss]

    monkeypatch.setattr(mcmc, "_fit_models", fit_models)
    check = SimpleNamespace(has_diverged=lambda models: models[0] > 1, compute_loss=float)
    [loss] = mcmc.fit_mcmc(None, None, lambda: check)
    return loss, step_scales


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([0.5], 0.5), ([None, 0.5], 0.5), ([4, 3, 2], 2), ([3, 4], 3), ([3, None, None], 3)],
)
def test_fit_mcmc_retries_with_smaller_steps_while_loss_decreases(losses, expected, monkeypatch):
    assert fit_with_losses(monkeypatch, losses) == (expected, [1, 0.3, 0.1][: len(losses)])


def test_fit_mcmc_raises_if_no_attempt_is_finite(monkeypatch):
    with pytest.raises(DivergenceError):
        fit_with_losses(monkeypatch, [None] * 3)
