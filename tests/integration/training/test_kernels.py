"""XLA's handling of an out-of-range index. It is undocumented, and padded batches rely on it."""

import numpy as np
import pytest

from fm_graph import tf
from fmchurn.utils.tf_runtime import compile_with_xla


@pytest.mark.parametrize("row_shape", [(), (8,), (9,)])
def test_xla_clamps_padding_in_gather_and_drops_it_in_scatter(row_shape):
    table = np.random.default_rng(0).normal(size=(5, *row_shape)).astype(np.float32)
    with tf.Graph().as_default(), tf.Session() as session:
        variable, ids = tf.Variable(table, use_resource=True), tf.placeholder(tf.int32, [2])
        ones = tf.ones([2, *row_shape])

        def gather_and_scatter():
            rows = tf.gather(variable.read_value(), ids)
            added = tf.tensor_scatter_add(tf.zeros(table.shape), ids[:, None], ones)
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=ids, updates=ones)
            tf.raw_ops.ResourceScatterAdd(resource=variable.handle, indices=ids, updates=ones)
            return rows, added, tf.unsorted_segment_sum(ones, ids, 5), variable.read_value()

        session.run(variable.initializer)
        rows, *scattered = session.run(compile_with_xla(gather_and_scatter)(), {ids: [1, 5]})
    np.testing.assert_array_equal(rows, table[[1, 4]])
    expected = np.zeros_like(table)
    expected[1], table[1] = 1, 2
    np.testing.assert_array_equal(scattered, [expected, expected, table])
