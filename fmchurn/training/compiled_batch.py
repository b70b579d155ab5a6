"""The implementations of `Batch` for the compiled loop, on the arrays of a `Chunk`."""

import math
from collections.abc import Callable

import numpy as np

from fm_graph import FM, Batch, MatrixBatch, Tensor, tf
from fmchurn.training.kernels import (
    add_rows,
    build_cross_table,
    disable_fusion,
    sum_field_pairs,
    sum_scalar_segments,
    sum_segments,
    take_rows,
)

UPDATE_BLOCK_ROWS, MIN_BLOCKED_ROW_SIZE = 512, 32  # of a row-wise update


class PackedBatch(Batch):
    """One step of a `Chunk`. The optional arrays are those of `Layout`."""

    def __init__(
        self,
        fm: FM,
        arrays: dict[str, Tensor],
        cross_members: np.ndarray | None = None,
        field_columns: np.ndarray | None = None,
    ) -> None:
        self.fm, self.feature_indices, self._arrays = fm, arrays.get("features"), arrays
        self._cross_members, self._field_columns = cross_members, field_columns
        self._row_count = arrays["labels"].shape.as_list()[0]
        self._products: dict[tuple[str, int], Tensor] = {}  # l2_activation repeats a product
        self._operands: dict[str, tuple[Tensor, int]] = {}  # by the name of their product
        # Tracing a loop takes 50 ms, which is wasted on products that `merge_products` replaces.
        self._sum_scalars = sum_scalar_segments

    def dot(self, table: Tensor, power: int = 1) -> Tensor:
        if (key := (table.name, power)) not in self._products:
            rows = self.gather_rows(table)
            sum_rows = sum_segments if table.shape.rank > 1 else self._sum_scalars
            self._products[key] = product = self._sum_powers({power: rows}, sum_rows)
            self._operands[product.name] = table, power
        return self._products[key]

    def merge_products(self, scores: Tensor) -> Tensor:
        """Return the same scores, with one pass over the batch for all the results of `dot` that
        are terms of their sum. XLA then drops the separate passes, which take a fifth of a step."""
        tables: dict[int, Tensor] = {}
        other_terms, self._sum_scalars = [], sum_segments
        for coefficient, term in _list_terms(scores):
            if term.name in self._operands and term.shape == scores.shape:
                table, power = self._operands[term.name]
                self._products.pop((table.name, power), None)
                tables[power] = tables.get(power, 0) + coefficient * self.gather_rows(table)
            else:
                other_terms.append(coefficient * term)
        return sum(other_terms, self._sum_powers(tables, sum_segments)) if tables else scores

    def dot_fields(self, table: Tensor) -> Tensor:
        field_count, row_shape = self.fm.field_count, table.shape.as_list()[1:]
        ids, values = self._get_entries()
        ids, table = tf.reshape(tf.transpose(ids), [-1]), self.gather_rows(table)
        matrix = tf.reshape(self._append_padding(table), [-1, math.prod(row_shape)])
        terms = take_rows(matrix, ids)  # [M·L, width]
        if values is not None:
            terms *= tf.reshape(tf.transpose(values), [-1, 1])
        if not self.has_field_columns:
            rows = self._arrays.get("rows", tf.range(self._row_count))
            fields = tf.reshape(tf.gather(self.get_fields(), ids), [rows.shape[0], -1])
            segments = tf.reshape(rows[:, None] * field_count + fields, [-1])
            terms = add_rows(terms, segments, self._row_count * field_count)
        return tf.reshape(terms, [self._row_count, field_count, *row_shape])

    @property
    def has_field_columns(self) -> bool:
        """Whether every row has one entry of each field, in the same order."""
        return self._field_columns is not None

    def sum_field_pairs(self, table: Tensor) -> Tensor:
        """Return Σᵢ<ⱼ xᵢxⱼ⟨table[i, c, f(j)], table[j, c, f(i)]⟩, shape [B, C].

        `table` has shape [features, C, F, k], and `has_field_columns` must be true.
        """
        _, output_count, _, k = table.shape.as_list()
        # By field, so that the vectors for one pair of fields are adjacent in memory.
        vectors = tf.reshape(tf.transpose(table, [2, 0, 1, 3]), [-1, output_count * k])
        products = sum_field_pairs(vectors, *self._get_entries())
        return self.sum_factors(tf.reshape(products, [-1, output_count, k]))

    def sum_factors(self: Batch, array: Tensor) -> Tensor:
        *shape, k = array.shape.as_list()  # a product is faster than XLA's reduction of short rows
        return tf.reshape(tf.matmul(tf.reshape(array, [-1, k]), tf.ones([k, 1])), shape)

    def gather_rows(self, table: Tensor) -> Tensor:
        if not self.needs_gather(table):
            return table
        (n, *row_shape), indices = table.shape.as_list(), self._arrays["features"]
        mask = tf.cast(indices < n, tf.float32)  # padding must not add to a penalty
        rows = take_rows(tf.convert_to_tensor(table), indices, is_stored=True)
        return rows * tf.reshape(mask, [-1] + [1] * len(row_shape))

    def update_blocks(self, update: Callable[[Batch, Tensor], Tensor], gradient: Tensor) -> Tensor:
        """As `RowWiseBatch.update_blocks`. For long rows, blocks keep the arrays in cache."""
        (count, *row_shape), size = gradient.shape.as_list(), UPDATE_BLOCK_ROWS
        if count <= size or math.prod(row_shape) < MIN_BLOCKED_ROW_SIZE:
            return update(self, gradient)

        def update_block(start: Tensor) -> Tensor:
            first = tf.minimum(start, count - size)  # the last block overlaps the previous one
            indices = tf.slice(self.feature_indices, [first], [size])
            indices = tf.where_v2(first + tf.range(size) < start, self.fm.feature_size, indices)
            block = PackedBatch(self.fm, self._arrays | {"features": indices})
            rows = tf.slice(gradient, [first] + [0] * len(row_shape), [size, *row_shape])
            with tf.control_dependencies([update(block, rows)]):
                return start + size

        return tf.while_loop(lambda start: start < count, update_block, [0])

    def _get_entries(self) -> tuple[Tensor, Tensor | None]:
        """Return the ids and any values, shape [L, M]; by field if `has_field_columns`."""
        ids, values = tf.cast(self._arrays["ids"], tf.int32), self._arrays.get("values")
        if self._cross_members is not None:
            members = tf.gather(self._cross_members, ids)  # [groups, B, largest group]
            ids = tf.reshape(tf.transpose(members, [0, 2, 1]), [-1, self._row_count])
        if self.has_field_columns:
            ids = tf.gather(ids, self._field_columns)
            values = None if values is None else tf.gather(values, self._field_columns)
        return disable_fusion(ids), values

    def _append_padding(self, table: Tensor) -> Tensor:
        """Return `table` with a zero row for id n. Row-wise, `gather_rows` has provided one."""
        if self.feature_indices is not None:
            return table
        return tf.pad(table, [[0, 1]] + [[0, 0]] * (table.shape.rank - 1))

    def _sum_powers(self, tables: dict[int, Tensor], sum_rows: Callable[..., Tensor]) -> Tensor:
        """Return Σᵢ Σₚ xᵢᵖ·tables[p]ᵢ, shape [B, ...]."""
        if not (row_shape := next(iter(tables.values())).shape.as_list()[1:]):
            return self._sum_entries(tables, sum_rows)
        width = math.prod(row_shape)
        padding = [[0, 0], [0, -width % (8 if width > 4 else 4)]]  # to widths XLA vectorizes
        padded = {p: tf.pad(tf.reshape(t, [-1, width]), padding) for p, t in tables.items()}
        return tf.reshape(self._sum_entries(padded, sum_rows)[:, :width], [-1, *row_shape])

    def _sum_entries(self, tables: dict[int, Tensor], sum_rows: Callable[..., Tensor]) -> Tensor:
        ids, values, rows = map(self._arrays.get, ("ids", "values", "rows"))
        if values is None:
            tables = {1: tf.add_n(list(tables.values()))}  # every power of x is 1
        if self._cross_members is not None:
            tables = {1: build_cross_table(tables[1], self._cross_members)}
        elif rows is not None:
            tables = {power: self._append_padding(table) for power, table in tables.items()}
        sums = sum_rows(tables, ids, values)
        return sums if rows is None else add_rows(sums, rows, self._row_count)


class DenseBatch(MatrixBatch):
    sum_dtype, sum_factors = "float32", PackedBatch.sum_factors

    def dot_fields(self, table: Tensor) -> Tensor:
        row_shape, field_count = table.shape.as_list()[1:], self.fm.field_count
        terms = tf.transpose(self.x)[:, :, None] * tf.reshape(table, [table.shape[0], 1, -1])
        sums = tf.unsorted_segment_sum(terms, self.get_fields(), field_count)  # [F, B, width]
        return tf.reshape(tf.transpose(sums, [1, 0, 2]), [-1, field_count, *row_shape])


def _list_terms(tensor: Tensor, coefficient: float = 1.0) -> list[tuple[float, Tensor]]:
    """Return the (coefficient, term) pairs whose weighted sum is `coefficient` times `tensor`."""
    op_type, inputs = tensor.op.type, tensor.op.inputs
    if op_type in ("AddV2", "Sub"):
        sign = -1 if op_type == "Sub" else 1
        return _list_terms(inputs[0], coefficient) + _list_terms(inputs[1], sign * coefficient)
    if op_type == "Mul" and inputs[0].op.type == "Const" and inputs[0].shape.rank == 0:
        return _list_terms(inputs[1], coefficient * float(tf.get_static_value(inputs[0])))
    return [(coefficient, tensor)]
