"""The hat basis of the prior."""

import numpy as np
import pytest

from fmchurn.data.dataset import SparseBatch
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.preprocessing.vocabulary import append_cycle_field
from fmchurn.solvers.prior import build_prior


@pytest.mark.parametrize("cycle", ["month", "weekday", "hour"])
def test_cycle_ends_correlate_as_neighbors_do(cycle):
    encoder = Encoder(append_cycle_field([], "t", cycle))
    prior = build_prior(SparseBatch.from_matrix(np.eye(encoder.feature_count)[1:]), encoder)
    basis = np.eye(encoder.feature_count)
    basis[prior.hats.bins, prior.hats.peaks] = prior.hats.heights
    covariances = (basis @ basis.T)[1, 1:]  # of the first position with each
    assert covariances[-1] >= covariances[1] > 0.6 and covariances[len(covariances) // 2] == 0
