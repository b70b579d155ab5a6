"""The conversion of weights for centered rows to weights for raw rows."""

import numpy as np
from support.references import score_by_pairs

from fm_graph import Weights
from fmchurn.model.scoring import uncenter_weights
from fmchurn.settings import Settings


def test_uncenter_weights_preserves_scores():
    rng = np.random.default_rng(0)
    x, means = rng.normal(size=(9, 6)), rng.normal(size=6)
    centered = Weights(0.3, rng.normal(size=6), rng.normal(size=(6, 4)))
    uncentered = uncenter_weights(Settings(6, 4).formulas, centered, means)
    np.testing.assert_allclose(score_by_pairs(x, *uncentered), score_by_pairs(x - means, *centered))
