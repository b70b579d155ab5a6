"""Integers as codes or as quantities."""

import numpy as np
import pytest

from fmchurn.model_selection.roles import are_categorical_integers


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_are_categorical_integers_requires_uninformative_order(is_shuffled):
    rng = np.random.default_rng(0)
    numbers, effects = rng.integers(0, 100, 4000), np.linspace(-2, 2, 100)
    effects = rng.permutation(effects) if is_shuffled else effects
    targets = (effects[numbers] + rng.normal(size=4000))[:, None]
    assert are_categorical_integers(numbers.astype(float), targets) == is_shuffled
