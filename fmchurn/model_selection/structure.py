"""How a table's rows relate: as copies, as groups and in time. This decides how to validate.

It is cautious, as a stricter split harms no model. roles.py decides which columns to exclude.
"""

from dataclasses import replace

import numpy as np

from fmchurn.data.column import Column
from fmchurn.exceptions import ParameterError, format_names
from fmchurn.model_selection import duplicates, keys
from fmchurn.model_selection.groups import GroupKey, KeyAnalyzer, merge_groups
from fmchurn.model_selection.time_order import find_time_candidates, find_time_order
from fmchurn.model_selection.training_data import Targets
from fmchurn.preprocessing.column_types import FEATURE_TYPES, infer_column_type, is_id_name
from fmchurn.preprocessing.schema import Groups, Schema

MIN_ROWS_PER_ID = 1.02  # on average; fewer repeats cannot bias a metric


def infer_structure(schema: Schema, targets: Targets) -> Schema:
    """Return `schema` with its copies, its groups, its time and the columns that are entities."""
    classes, all_rows = keys.factorize_values(targets.values), np.arange(len(targets.values))
    columns = [schema.columns[i] for i in schema.find_columns(*FEATURE_TYPES, "group", "time")]
    key, rows = duplicates.hash_columns(columns, all_rows), targets.rows
    if copies := duplicates.group_copies(key, classes, [len(c.counts) for c in columns]):
        rows = rows[keys.find_first_rows(copies.ids[rows])]  # or any column would look like an ID
    copied, times = duplicates.find_copied_columns(columns, rows), find_time_candidates(schema)
    attributes = duplicates.hash_columns(copied, all_rows) if copied else all_rows
    analyzer = KeyAnalyzer(rows, classes, times, attributes, bool(schema.get_column("weight")))
    # A dropped column is not a feature, but it may still identify groups.
    types = {i: schema.roles[i] for i in schema.find_columns(*FEATURE_TYPES, "id", "group")}
    types |= {i: infer_column_type(schema.columns[i]) for i in schema.find_stated_columns("drop")}
    analyses = {
        i: a for i in types if (a := _evaluate_column(schema.columns[i], types[i], analyzer))
    }

    entities = [i for i, a in analyses.items() if a.label_pattern or types[i] in ("id", "group")]
    entities = [i for i in entities if schema.stated_roles.get(i) not in FEATURE_TYPES]
    text_ids = [i for i in entities if types[i] in ("id", "group", "category")]
    ids = text_ids or entities  # beside a text ID, the numbers are attributes
    finest = sorted(ids, key=lambda i: analyses[i].key.max())[-1:]
    groups = _select_groups(schema, {i: analyses[i] for i in text_ids or finest}) if ids else None
    if copied and not text_ids:
        analysis = analyzer.evaluate_key(keys.mask_placeholders(attributes), is_named=False)
        description = f"rows that have the same {format_names([c.name for c in copied], 3)}"
        if analysis.label_pattern:
            groups = merge_groups(groups, analysis.to_groups(description))
        elif suspected := duplicates.group_copies(attributes, classes, [np.inf]):
            groups = merge_groups(groups, replace(suspected, description=description))
    schema = replace(schema, copies=copies, groups=merge_groups(groups, copies), entity_indices=ids)

    if schema.find_stated_columns("time"):
        return replace(schema, time=replace(times[0], is_snapshot=True))
    if not (panels := {i: a.time for i, a in analyses.items() if a.time and types[i] != "date"}):
        return replace(schema, time=find_time_order(schema, times))
    index = max(panels, key=lambda i: (i in ids, analyses[i].key.max()))
    reason = f"the table has a row for each {schema.columns[index].name!r} and period"
    time = replace(panels[index], reason=reason, is_snapshot=True, key_index=index)
    return replace(schema, time=time)


def _evaluate_column(column: Column, role: str, analyzer: KeyAnalyzer) -> GroupKey | None:
    """Return None unless the column's values repeat as those of an ID do, or the user named it."""
    if role == "group":
        if (key := keys.factorize_column(column, role))[analyzer.rows].max() < 0:
            message = f"`group_column` {column.name!r} is empty; name another column"
            raise ParameterError("group_column", column.name, message)
        return analyzer.evaluate_key(key, is_named=False)
    if not keys.MIN_KEY_CARDINALITY <= len(column.counts) < len(column.value_indices):
        return None
    key = keys.mask_placeholders(keys.factorize_column(column, role))
    counts = np.bincount(key[analyzer.rows] + 1)[1:]
    if counts.sum() <= max(len(analyzer.rows) / 2, MIN_ROWS_PER_ID * np.count_nonzero(counts)):
        return None
    return analyzer.evaluate_key(key, is_id_name(column.name), role in ("number", "date"))


def _select_groups(schema: Schema, ids: dict[int, GroupKey]) -> Groups:
    """Group by the user's column, or else by the coarsest ID: by household, not by member."""
    names = {i: schema.columns[i].name for i in ids}
    groups = {i: ids[i].to_groups(f"each {names[i]!r}", names[i]) for i in ids}
    for i in schema.find_columns("group"):
        # Groups with many rows per period, such as branches, are disjoint in every split.
        is_disjoint = groups[i].is_always_disjoint or not ids[i].time
        return replace(groups[i], reason="`group_column` says", is_always_disjoint=is_disjoint)
    return min(groups.values(), key=lambda option: option.ids.max())
