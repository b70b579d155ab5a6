"""Each column's final role. One is excluded only if its values will be new, and no trend in them
predicts the label. Its name is a hint, and what the user has stated is obeyed."""

import re
from dataclasses import replace

import numpy as np

from fmchurn.model_selection import keys
from fmchurn.model_selection.training_data import Targets
from fmchurn.preprocessing.column_types import (
    are_years,
    infer_column_type,
    is_identifier,
    is_written_as_id,
)
from fmchurn.preprocessing.schema import Schema

MIN_CODE_COUNT = 8  # distinct integers; fewer get one bin each, which is as good as categories
MIN_ROWS_PER_CODE = 4  # for the median row; the effects of rarer codes cannot be estimated
MAX_SCALE_SIZE = 101  # distinct integers of a scale, such as a percentage
MIN_TREND = 0.1  # of the label's mean absolute deviation, from each third of the rows to the next


def infer_final_roles(schema: Schema, targets: Targets) -> Schema:
    """Return `schema` with the roles that its structure and the labels imply."""
    rows, y = targets.rows, targets.task.to_numeric_targets(targets.values)[targets.rows]
    indices = schema.find_columns("category", "number", "id")
    roles = {i: _infer_role(schema, i, rows, y) for i in indices}
    if time := schema.time:
        is_number = time.column_type == schema.roles[time.index] == "number"
        is_age = schema.groups and (time.periods == 0).sum() > 0.95 * schema.groups.ids.max()
        if is_number and is_age and roles[time.index] == "category":
            # The label jumps at some ages, as at renewals, which a split by age would hide.
            return replace(schema.replace_roles(roles | {time.index: "number"}), time=None)
        # Period numbers, such as a contract's months, may recur. A snapshot's date will not.
        is_new = schema.find_columns("time") or (time.is_snapshot and time.column_type == "date")
        role = "number" if time.month else time.column_type
        role = "time" if is_new and not _has_lasting_trend(time.periods[rows], y) else role
        roles |= zip(time.indices, [role, "time"], strict=False)
    return schema.replace_roles(roles)


def _infer_role(schema: Schema, index: int, rows: np.ndarray, y: np.ndarray) -> str:
    column, role, groups = schema.columns[index], schema.roles[index], schema.groups
    if schema.copies and is_identifier(column.name, len(column.counts), schema.copies.ids.max()):
        role = infer_column_type(column.take(keys.find_first_rows(schema.copies.ids)))
    is_entity, is_text = index in schema.entity_indices, re.search(r"[^\d\s.,]", column.text[:999])
    if role != "number" and (role != "id" or is_text or index in schema.categorical_indices):
        return "group" if is_entity else role
    numbers = column.parse_with_format("number", column.locale_format)
    if (np.nan_to_num(numbers) % 1).any() or are_years(numbers) or np.isnan(numbers).all():
        return role
    # One observation for each value in each group, as a group's rows are not independent.
    ids = groups.ids[rows] if groups and groups.ids.max() >= keys.MIN_KEY_CARDINALITY else rows
    pairs = keys.combine_keys(ids, column.value_indices[rows])
    rows, y = rows[keys.find_first_rows(pairs)], keys.average_by_key(pairs, y)
    numbers = numbers[column.value_indices[rows]]
    numbers, rows, y = (x[np.isfinite(numbers)] for x in (numbers, rows, y))
    if not (role == "id" or is_entity):
        return "category" if are_categorical_integers(numbers, y) else role
    # Numbers that were assigned in order of label or of time have a trend, but will be new.
    order, times = np.argsort(numbers), [schema.time.periods[rows]] if schema.time else []
    is_assigned = any(keys.is_sorted(values[order]) for values in [y[:, 0], *times])
    is_key = schema.time and schema.time.key_index == index
    is_serial = role == "id" or is_key or np.ptp(numbers) < 2 * len(y)
    is_kept = not is_serial or keys.has_trend(keys.factorize_values(numbers), y)
    if is_kept and not (is_assigned or is_written_as_id(column)):
        return "number"
    return "group" if is_entity else role


def are_categorical_integers(numbers: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `numbers` [row_count] are codes: their order matters neither to `y`
    [row_count, n] nor to their frequency, but either differs between them, or they are many."""
    values, key, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if not MIN_CODE_COUNT <= len(values) < len(numbers) / 1.5 or (values < 0).sum() > 2:
        return False
    is_dense, ranks = np.ptp(values) < 4 * len(values), np.arange(len(values))
    if is_dense and len(values) > MAX_SCALE_SIZE:
        statistics = counts[:, None], keys.average_by_key(key, y)
        if not any(keys.has_trend(ranks, statistic) for statistic in statistics):
            return True
    is_kept = key != counts.argmax()  # many quantities have one special value, such as a count's 0
    key, y = keys.factorize_values(key[is_kept]), y[is_kept]
    (within, error), (adjacent, lag_error) = (keys.estimate_covariance(key, y, n) for n in (0, 1))
    is_ordered = is_dense and len(values) <= 60 and adjacent > keys.MIN_Z_SCORE * lag_error
    is_amount = values[counts.argmax()] == 0 and not is_dense
    if is_ordered or is_amount or np.median(counts.repeat(counts)) < MIN_ROWS_PER_CODE:
        return False
    signs = np.sign(steps := np.diff(counts))[steps**2 > 4 * (counts[1:] + counts[:-1])]
    turn_count = np.count_nonzero(np.diff(signs))  # a quantity's histogram has only one peak
    if is_dense and len(values) <= 30 and len(signs) >= 3 and not 1 < turn_count < len(values) / 3:
        return bool(turn_count > 1)
    excess = within - max(adjacent, 0)
    return excess > max(adjacent, keys.MIN_Z_SCORE * np.hypot(error, lag_error))


def _has_lasting_trend(periods: np.ndarray, y: np.ndarray) -> bool:
    """Return whether `y` keeps rising or falling, so that its latest level predicts later rows."""
    thirds = np.digitize(periods, np.quantile(periods, [1 / 3, 2 / 3]), right=True)
    steps = np.diff(keys.average_by_key(keys.factorize_values(thirds), y), axis=0)
    signs = np.sign(steps) * (np.abs(steps) > MIN_TREND * np.abs(y - y.mean(axis=0)).mean(axis=0))
    return bool((np.abs(signs.sum(axis=0)) == 2).any()) and keys.has_trend(thirds, y)
