"""Scoring with TensorFlow, for a model whose equation is only in its graph."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from fm_graph import tf
from fmchurn.data.dataset import concatenate_ranges
from fmchurn.model.scoring import Features, to_score_matrix
from fmchurn.utils import tf_runtime

MAX_BLOCK_ROWS = 256
MAX_BLOCK_ELEMENTS = 1 << 19  # of V's rows for the entries of a block, so that they stay in cache
# The inputs and the outputs of the SavedModel's signature `sparse`.
SAVED_NAMES = ("ids:0", "values:0", "sparse/fm_layers/output:0", "sparse/predict/logit:0")


@dataclass(frozen=True)
class GraphScorer:
    """The interface of `Scorer`, on a session that holds the weights."""

    session: tf_runtime.Session
    tensor_names: Sequence[str]  # ids [B, L], values [B, L], raw scores and predictions
    v_shape: tuple[int, ...]

    def compute_outputs(self, x: Features) -> tuple[np.ndarray, np.ndarray]:
        """Return the raw scores and the predictions, each of shape [rows] or [rows, classes]."""
        matrix = sparse.csr_array(to_score_matrix(x, self.v_shape[0]))
        outputs = np.empty((2, matrix.shape[0], *self.v_shape[1:-1]))
        inputs, fetches = tuple(self.tensor_names[:2]), list(self.tensor_names[2:])
        for rows, *block in _iter_padded_blocks(matrix, math.prod(self.v_shape[1:])):
            outputs[:, rows] = self.session.run(fetches, dict(zip(inputs, block, strict=True)))
        return outputs[0], outputs[1]

    def compute_raw_scores(self, x: Features) -> np.ndarray:
        return self.compute_outputs(x)[0]

    def predict(self, x: Features) -> np.ndarray:
        return self.compute_outputs(x)[1]


@tf_runtime.suppress_deprecation_warnings()
def load_saved_model(directory: Path, v_shape: tuple[int, ...]) -> GraphScorer:
    """Return the scorer of the SavedModel in a version directory."""
    # Ops run in the calling thread, so callers may use threads of their own, or fork.
    threads = {"inter_op_parallelism_threads": -1, "intra_op_parallelism_threads": 1}
    with tf.Graph().as_default():
        session = tf.Session(config=tf_runtime.make_session_config(**threads))
        tf.saved_model.load(session, ["serve"], str(directory))
    return GraphScorer(session, SAVED_NAMES, v_shape)


def _iter_padded_blocks(matrix: sparse.csr_array, entry_size: int) -> Iterator[tuple]:
    """Yield (row indices, ids, values). Rows are grouped by length, to minimize the padding."""
    lengths = np.diff(matrix.indptr)
    order, start = np.argsort(-lengths, stable=True), 0
    while start < len(order):
        length = max(lengths[order[start]], 1)
        count = np.clip(MAX_BLOCK_ELEMENTS // (length * entry_size), 1, MAX_BLOCK_ROWS)
        rows, start = order[start : start + count], start + count
        entries = concatenate_ranges(matrix.indptr[rows], lengths[rows])
        is_entry = np.arange(length) < lengths[rows, None]
        ids, values = np.zeros(is_entry.shape, np.int64), np.zeros(is_entry.shape)
        ids[is_entry], values[is_entry] = matrix.indices[entries], matrix.data[entries]
        yield rows, ids, values
