"""Gather and scatter kernels, in the forms that XLA runs fastest.

Padding has the index one past the end, which XLA clamps in a gather and drops in a scatter. It
would treat an invalid index in the same way, so indices are validated when they are read.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fm_graph import Tensor, tf
from fmchurn.utils.tf_runtime import insert_optimization_barrier


def take_rows(table: Tensor, indices: Tensor, is_stored: bool = False) -> Tensor:
    """Return `tf.gather(table, indices)`, several times faster in a compiled step. If the table
    `is_stored` in a variable, it has no expression for the gather to fuse with."""

    @tf.custom_gradient
    def gather(table: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        rows = disable_fusion(tf.gather(table if is_stored else disable_fusion(table), indices))
        return rows, lambda upstream: add_rows(upstream, indices, table.shape.as_list()[0])

    return gather(table)


def add_rows(rows: Tensor, indices: Tensor, row_count: int) -> Tensor:
    """Return `tf.unsorted_segment_sum(rows, indices, row_count)`, faster in a compiled step."""

    @tf.custom_gradient
    def scatter(rows: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        zeros = tf.zeros([row_count, *rows.shape.as_list()[1:]])
        sums = tf.tensor_scatter_add(zeros, indices[:, None], disable_fusion(rows))
        return disable_fusion(sums), lambda upstream: take_rows(upstream, indices)

    return scatter(rows)


def disable_fusion(array: Tensor) -> Tensor:
    """Return `array` through a barrier, which has no gradient. XLA does not vectorize a gather or
    a scatter that fuses with a long expression."""
    return array if array.shape.rank == 1 else insert_optimization_barrier(array)


def build_cross_table(table: Tensor, members: np.ndarray) -> Tensor:
    """Return the sum of the member rows of each combination, shape [combinations, ...]."""
    combinations, positions = np.nonzero(members < table.shape.as_list()[0])
    order = np.argsort(positions, kind="stable")  # so that consecutive updates hit different rows
    rows = tf.gather(table, members[combinations, positions][order])
    return tf.unsorted_segment_sum(rows, combinations[order].astype(np.int32), len(members))


def sum_segments(by_power: dict[int, Tensor], ids: Tensor, values: Tensor | None) -> Tensor:
    """Return Σ xᵖ·by_power[p][id] for each segment, shape [M, ...]. `ids` has shape [L, M]."""
    segment_length, segment_count = ids.shape.as_list()

    def reduce_columns(add_column: Callable[[Any, Tensor, Tensor], Any], initial: Any) -> Any:
        """Fold over the L columns one at a time, so that the working set stays in the CPU cache."""

        def run_iteration(j: Tensor, total: Any) -> tuple[Tensor, Any]:
            x = None if values is None else tf.gather(values, j)
            return j + 1, add_column(total, tf.cast(tf.gather(ids, j), tf.int32), x)

        return tf.while_loop(lambda j, _: j < segment_length, run_iteration, (0, initial))[1]

    @tf.custom_gradient
    def lookup(*tables: Tensor) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        def compute_gradients(upstream: Tensor) -> list[Tensor]:
            def scatter(totals: list[Tensor], column: Tensor, x: Tensor) -> list[Tensor]:
                return [
                    tf.tensor_scatter_add(total, column[:, None], _scale_rows(upstream, x, power))
                    for power, total in zip(by_power, totals, strict=True)
                ]

            return reduce_columns(scatter, [tf.zeros_like(table) for table in tables])

        def gather(total: Tensor, column: Tensor, x: Tensor) -> Tensor:
            gathered = zip(by_power, [tf.gather(t, column) for t in tables], strict=True)
            return total + tf.add_n([_scale_rows(rows, x, power) for power, rows in gathered])

        zeros = tf.zeros([segment_count, *tables[0].shape.as_list()[1:]])
        return reduce_columns(gather, zeros), compute_gradients

    return lookup(*by_power.values())


def sum_scalar_segments(by_power: dict[int, Tensor], ids: Tensor, values: Tensor | None) -> Tensor:
    """Return `sum_segments` of one table of scalars, without a loop."""
    [(power, table)] = by_power.items()
    terms = tf.gather(table, tf.cast(ids, tf.int32))
    return tf.reduce_sum(terms if values is None else terms * values**power, 0)


def sum_field_pairs(vectors: Tensor, ids: Tensor, values: Tensor | None) -> Tensor:
    """Return Σ_f<g x_f·x_g·v[g, ids_f]·v[f, ids_g], shape [B, width]. `vectors` is v, flattened.

    `ids` has shape [F, B]. One pair of fields at a time needs no array of shape [B, F, F, width].
    """
    field_count, row_count = ids.shape.as_list()
    stride = vectors.shape.as_list()[0] // field_count
    pairs = np.array(np.triu_indices(field_count, 1), np.int32)

    def reduce_pairs(add_pair: Callable[..., Tensor], initial: Tensor) -> Tensor:
        def run_iteration(index: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            f, g = tf.unstack(tf.gather(pairs, index, axis=1))
            x = None if values is None else tf.gather(values, f) * tf.gather(values, g)
            left, right = tf.gather(ids, f) + g * stride, tf.gather(ids, g) + f * stride
            return index + 1, add_pair(total, left, right, x)

        if field_count == 1:
            return initial
        return tf.while_loop(lambda index, _: index < pairs.shape[1], run_iteration, (0, initial))[
            1
        ]

    @tf.custom_gradient
    def compute_products(vectors: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        def compute_gradient(upstream: Tensor) -> Tensor:
            def scatter(total: Tensor, left: Tensor, right: Tensor, x: Tensor) -> Tensor:
                for target, source in ((left, right), (right, left)):
                    terms = _scale_rows(upstream, x, 1) * tf.gather(vectors, source)
                    total = tf.tensor_scatter_add(total, target[:, None], terms)
                return total

            return reduce_pairs(scatter, tf.zeros_like(vectors))

        def gather(total: Tensor, left: Tensor, right: Tensor, x: Tensor) -> Tensor:
            return total + _scale_rows(tf.gather(vectors, left) * tf.gather(vectors, right), x, 1)

        return reduce_pairs(gather, tf.zeros([row_count, vectors.shape[1]])), compute_gradient

    return compute_products(vectors)


def _scale_rows(rows: Tensor, x: Tensor | None, power: int) -> Tensor:
    if x is None:
        return rows
    factors: Tensor = math.prod([x] * (power - 1), start=x)
    return rows * (factors if rows.shape.rank == 1 else factors[:, None])
