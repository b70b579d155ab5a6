"""Both loops against NumPy, for each layout of the data."""

from dataclasses import asdict

import numpy as np
import pytest
from support.references import compute_gradients

import fm_graph
import train
from fm_graph import FM, tf
from fmchurn.data.dataset import Dataset, SparseBatch
from fmchurn.settings import Settings
from fmchurn.training.batching import build_batches
from fmchurn.training.layout import choose_layout
from fmchurn.training.steps import CompiledSteps, FedSteps
from fmchurn.training.trainer import Trainer
from fmchurn.utils.tf_runtime import make_session_config


def make_one_hot(rng):
    return np.hstack([np.eye(size)[rng.integers(size, size=512)] for size in (2, 3, 2, 4, 2, 3)])


def make_ragged(rng):
    x = rng.normal(size=(512, 40)) * (rng.random((512, 40)) < rng.random((512, 1)) ** 4)
    x[0], x[1] = 0, 0.3
    return x


def make_binary_with_long_row(rng):
    x = np.hstack([make_one_hot(rng), np.zeros((512, 30))])
    x[300] = 1
    return x


def make_binary_with_similar_lengths(rng):
    return make_one_hot(rng) * (rng.random((512, 16)) < 0.95)


def make_real_with_equal_lengths(rng):
    return make_one_hot(rng) * rng.normal(size=(512, 16))


def make_dense(rng):
    return rng.normal(size=(512, 12)) * (rng.random((512, 12)) < 0.7)


def make_zeros(rng):
    return np.zeros((512, 5))


@pytest.mark.parametrize(
    ("make_rows", "factor_count", "is_row_wise"),
    [
        (make_one_hot, 3, False),
        (make_ragged, 10, False),
        (make_ragged, 16, True),
        (make_binary_with_long_row, 1, False),
        (make_binary_with_long_row, 8, True),
        (make_binary_with_similar_lengths, 4, False),
        (make_real_with_equal_lengths, 4, False),
        (make_dense, 5, False),
        (make_zeros, 4, False),
    ],
)
def test_run_matches_gradient_descent(make_rows, factor_count, is_row_wise, monkeypatch):
    monkeypatch.setattr(fm_graph, "WIDE_FEATURE_COUNT", 0 if is_row_wise else 1000)
    rng = np.random.default_rng(1)
    x, y = make_rows(rng).astype(np.float32), rng.integers(2, size=512)
    settings = Settings(x.shape[1], factor_count, train_optimizer="gd", decaylearning_rate=1)
    data = Dataset(SparseBatch.from_matrix(x[rows], y[rows]) for rows in np.s_[:200, 200:])
    layout = choose_layout(data, settings, 250)
    assert layout.is_dense == (make_rows is make_dense)
    assert bool(layout.feature_cross) == (make_rows is make_one_hot)
    assert bool(layout.feature_capacity) == is_row_wise
    [batches] = build_batches(data, layout, seed=None)
    with tf.Graph().as_default(), tf.Session(config=make_session_config()) as session:
        fm, initial_state, results = FM(**asdict(settings)), None, []
        for steps in CompiledSteps(fm), FedSteps(fm, train.run_article_loop):
            trainer = Trainer(steps, session, initial_state)
            initial_state, expected = initial_state or trainer.state, trainer.weights
            assert list(trainer.run(batches, 6, intervals=[4])) == [4, 6]
            results += trainer.weights
    for rows in np.s_[:250, 250:500] * 3:
        gradients = compute_gradients(x[rows], y[rows], *expected)
        expected = [old - 0.1 * gradient for old, gradient in zip(expected, gradients, strict=True)]
    for actual_array, expected_array in zip(results, expected * 2, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-5)
