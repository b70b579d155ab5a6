"""Top-k recommendation: for each row, the values of one field that would score highest.

Adding feature i to a row adds wᵢ + ⟨vᵢ, Σ xⱼvⱼ⟩ to its raw score, so one matrix product scores
every row with every value.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fmchurn.data.categories import MULTI_VALUED_TYPES
from fmchurn.data.column import Column
from fmchurn.data.dataset import SparseBatch
from fmchurn.data.values import get_canonical_key
from fmchurn.exceptions import ModelError, SchemaError, format_count, format_names
from fmchurn.io.table import TableReader, find_column
from fmchurn.model.scoring import ArrayBatch, Scorer
from fmchurn.model.tasks import Task
from fmchurn.preprocessing.column_types import is_id_name
from fmchurn.preprocessing.encoder import BLANK, Encoder

MAX_BLOCK_SCORES = 1 << 19  # scores in one matrix product, so that they fit in the CPU cache
MAX_RESULT_SIZE = 1 << 19  # recommendations in one `TopKResult`, unless a single row has more


class CandidateScorer:
    """Scores rows with each of `features` added in turn."""

    def __init__(self, scorer: Scorer, features: Sequence[int] | np.ndarray) -> None:
        self._scorer, (_, w, v), count = scorer, scorer.weights, len(features)
        w, v = w[features].reshape(count, -1, 1), v[features].reshape(count, -1, v.shape[-1])
        table = np.concatenate([v, w, np.ones(w.shape)], axis=-1)
        self._table = np.ascontiguousarray(table.transpose(1, 2, 0))  # [outputs, k + 2, features]

    def iter_scores(self, x: Any) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield row slices of `x`, with raw scores of shape [rows, len(features), output_count]."""
        row_count, (output_count, _, candidate_count) = x.shape[0], self._table.shape
        batch, shape = ArrayBatch(x, self._scorer.feature_count), (row_count, output_count, -1)
        sums = batch.dot(batch.gather_rows(self._scorer.weights.v)).reshape(shape)
        scores = self._scorer.compute_raw_scores(x).reshape(shape)
        contexts = np.concatenate([sums, np.ones(scores.shape), scores], axis=-1).transpose(1, 0, 2)
        block_size = max(MAX_BLOCK_SCORES // (output_count * candidate_count), 1)
        for start in range(0, row_count, block_size):
            block = slice(start, start + block_size)
            yield block, (contexts[:, block] @ self._table).transpose(1, 2, 0)


class TopKResult(NamedTuple):
    """Recommendations, sorted by row and then by rank. All four arrays have the same length."""

    rows: np.ndarray  # row indices
    ranks: np.ndarray  # from 1
    values: np.ndarray  # indices into `Recommender.values`
    predictions: np.ndarray


class Recommender:
    """Ranks the values of `field`. A value replaces a row's category, or is added to its set."""

    def __init__(
        self, scorer: Scorer, task: Task, encoder: Encoder, field: str, output: int, lowest: bool
    ) -> None:
        self.field, self._feature_count = encoder.get_field(field), scorer.feature_count
        context_fields = [other for other in encoder.fields if other is not self.field]
        if encoder.is_positional or not context_fields:
            raise ModelError(f"to recommend, a model needs named columns besides {field!r}")
        self.context_encoder = replace(encoder, fields=context_fields)
        self.is_multi_valued = self.field.column_type in MULTI_VALUED_TYPES
        categories = self.field.require_categories()
        self.values, self.feature_indices = list(categories), np.array(list(categories.values()))
        self._candidates = CandidateScorer(scorer, self.feature_indices)
        self._task, self._output_index, self._lowest = task, output, lowest

    def get_current_values(self, column: Column) -> sparse.csr_array:
        """Return the features of a column of this field, as booleans [row_count, feature_count]."""
        if self.is_multi_valued:
            features, statuses = self.field.lookup_token_indices(column, self._feature_count)
            is_value = np.arange(self._feature_count) != self.field.vocabulary.get("", -1)
            features = features.multiply(is_value).multiply(statuses[:, None] != BLANK)
            return sparse.csr_array(features)[column.value_indices]
        indices = self.field.lookup_indices(column)[column.value_indices]
        known_rows = np.flatnonzero(indices >= 0)
        entries = np.ones(len(known_rows), bool), (known_rows, indices[known_rows])
        return sparse.csr_array(entries, (len(indices), self._feature_count))

    def select_top_k(
        self, rows: SparseBatch, sets: Column | None, mask: sparse.csr_array | None, top: int
    ) -> Iterator[TopKResult]:
        """Yield the `top` best values for each of `rows`, which `context_encoder` has encoded.

        Values in a row's current set, in `sets`, or in `mask` [row_count, value_count] are skipped.
        """
        x, top = rows.to_matrix(self._feature_count, np.float64), min(top, len(self.values))
        mask = sparse.csr_array((len(rows), len(self.values))) if mask is None else mask
        if sets:
            current = self.get_current_values(sets)
            x, mask = x + current, mask + current[:, self.feature_indices]
        block_size = max(MAX_RESULT_SIZE // top, 1)
        for start in range(0, len(rows), block_size):
            block = slice(start, start + block_size)
            result = self._rank_values(x[block], mask[block], top)
            yield result._replace(rows=result.rows + start)

    def _rank_values(self, x: sparse.csr_array, mask: sparse.csr_array, top: int) -> TopKResult:
        candidates, (masked_rows, masked_values) = [], mask.nonzero()
        for block, raw_scores in self._candidates.iter_scores(x):
            scores = self._task.compute_ranking_scores(raw_scores, self._output_index)
            if self._lowest:
                np.negative(scores, out=scores)
            entries = slice(*masked_rows.searchsorted([block.start, block.stop]))
            scores[masked_rows[entries] - block.start, masked_values[entries]] = -np.inf
            rows, values = _prefilter_top_k(scores, top)
            candidates.append((rows + block.start, values, scores[rows, values]))
        rows, values, scores = map(np.concatenate, zip(*candidates, strict=True))
        ranks = np.arange(len(rows)) - rows.searchsorted(rows) + 1
        selected = np.lexsort((-scores, rows))[ranks <= top]
        scores = -scores[selected] if self._lowest else scores[selected]
        predictions = self._task.convert_ranking_scores(scores)
        return TopKResult(rows[selected], ranks[ranks <= top], values[selected], predictions)


class Exclusions(NamedTuple):
    """The (key, value) pairs not to recommend, from a table of `key_columns` and the field."""

    source: str
    key_columns: list[str]
    keys: np.ndarray  # the sorted hashes of the table's keys
    mask: sparse.csr_array  # [len(keys) + 1, value_count]; the last row, for other keys, is empty

    def get_mask(self, key_columns: Sequence[Column], row_count: int) -> sparse.csr_array:
        """Return the excluded values of each row, as booleans of shape [row_count, value_count]."""
        keys = _hash_rows(key_columns, row_count)
        indices = self.keys.searchsorted(keys)
        is_match = np.append(self.keys, 0)[indices] == keys
        return self.mask[np.where(is_match, indices, len(self.keys))]

    def format_note(self, excluded_count: int) -> str:
        """Return a line with the number of excluded pairs, and the key columns."""
        note = f"excluded {format_count(excluded_count, 'pair')} listed in {self.source}"
        keys = format_names(self.key_columns)
        return f"{note}, matched by {keys}" if keys else f"{note}, for every row"


def read_exclusions(
    parts: Iterable[TableReader], recommender: Recommender, data_names: Sequence[str]
) -> Exclusions:
    """Return the pairs in `parts`. `data_names` are the columns of the table to recommend for."""
    first = next(parts := iter(parts))
    key_names = _find_key_columns(first, recommender, data_names)
    names = [recommender.field.name, *key_names]
    keys, values = [np.zeros(0, int)], [np.zeros(0, int)]
    for part in chain([first], parts):
        indices = [part.require_column(name, "`exclude` needs it") for name in names]
        part.require_values(indices)
        for columns in part.iter_blocks():
            value_column, *key_columns = (columns[i] for i in indices)
            features = recommender.get_current_values(value_column)
            rows, value_indices = features[:, recommender.feature_indices].nonzero()
            keys.append(_hash_rows(key_columns, len(value_column.value_indices))[rows])
            values.append(value_indices)
    unique_keys, key_indices = np.unique(np.concatenate(keys), return_inverse=True)
    entries = np.ones(len(key_indices), bool), (key_indices, np.concatenate(values))
    mask = sparse.csr_array(entries, (len(unique_keys) + 1, len(recommender.values)))
    return Exclusions(str(first.file), key_names, unique_keys, mask)


def find_user_field(encoder: Encoder) -> list[str]:
    """Return `[name]` of the largest high-cardinality category, presumably the user; or `[]`."""
    fields = [f for f in encoder.fields if f.column_type == "category" and f.is_high_cardinality]
    return [max(fields, key=lambda field: len(field.vocabulary)).name] if fields else []


def _prefilter_top_k(scores: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and column indices of a small superset of each row's top `k` finite scores.

    Each row is split into buckets. At least `k` scores reach the k-th highest bucket maximum, which
    is much faster to find than the k-th highest score.
    """
    row_count, value_count = scores.shape
    bucket_count = min(max(8 * k, 256), value_count)
    buckets = scores[:, : value_count - value_count % bucket_count]
    maxima = buckets.reshape(row_count, -1, bucket_count).max(axis=1)
    thresholds = np.maximum(np.partition(maxima, -k)[:, -k], np.finfo(float).min)
    return np.divmod(np.flatnonzero(scores >= thresholds[:, None]), value_count)


def _find_key_columns(
    table: TableReader, recommender: Recommender, data_names: Sequence[str]
) -> list[str]:
    """Return an ID column that both tables have, or else all the other columns of `table`."""
    encoder, field = recommender.context_encoder, recommender.field.name
    field_index = table.require_column(field, "`exclude` needs it")
    row_numbers = [i for i in table.index_columns if not is_id_name(table.names[i])]
    ignored = {field_index, *row_numbers, find_column(table.names, encoder.label or "")}
    names = [name for i, name in enumerate(table.names) if i not in ignored]
    for name in encoder.entity_columns + find_user_field(encoder):
        if find_column(names, name) is not None and find_column(data_names, name) is not None:
            return [name]
    if unmatched := [name for name in names if find_column(data_names, name) is None]:
        raise SchemaError(
            f"{table.file} has {format_names(unmatched)}, which the input table lacks; "
            f"`exclude` needs {field!r} and a key column that both tables have"
        )
    return names


def _hash_rows(columns: Sequence[Column], row_count: int) -> np.ndarray:
    """Return a 64-bit hash of the canonical values of each row, shape [row_count]."""
    keys = np.zeros(row_count, int)
    for column in columns:
        hashes = np.array([hash(get_canonical_key(value)) for value in column.unique_values])
        keys = keys * 1_000_003 + hashes[column.value_indices]
    return keys
