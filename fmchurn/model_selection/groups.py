"""Whether a key identifies entities, such as customers, from how labels vary within its values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmchurn.model_selection import keys
from fmchurn.preprocessing.schema import Groups, TimeColumn

MIN_ENTITY_COUNT = 250  # distinct values, which few categories reach
MAX_CLASS_COUNT = 6  # with more, the label is a number, and no class is an event
# The patterns of one group's labels, as clauses of the split's description.
CONSTANT_LABEL = "each keeps one label"
SINGLE_EVENT = "each has the rarer label at most once"
ABSORBING_LABEL = "a label that has changed stays changed"


class GroupKey(NamedTuple):
    key: np.ndarray  # [row_count]; -1 for a row that is in no group
    label_pattern: str | None  # None if the labels vary freely
    time: TimeColumn | None  # that makes each group's rows unique

    def to_groups(self, description: str, column_name: str | None = None) -> Groups:
        """Return the groups. They are disjoint even by time if a label reveals later ones."""
        reason = self.label_pattern or "it is an ID that repeats"
        is_disjoint = self.label_pattern in (CONSTANT_LABEL, ABSORBING_LABEL)
        return Groups(keys.to_group_ids(self.key), description, reason, is_disjoint, column_name)


class KeyAnalyzer(NamedTuple):
    """Tests keys on `rows`, which exclude duplicates and rows of weight 0."""

    rows: np.ndarray
    classes: np.ndarray
    time_columns: Sequence[TimeColumn]  # in order of preference
    attributes: np.ndarray  # the key of the columns whose values recur together
    is_weighted: bool

    def evaluate_key(self, key: np.ndarray, is_named: bool, is_ordered: bool = False) -> GroupKey:
        """Return the key's label pattern and time. A name or a panel waives significance."""
        if not len(rows := self.rows[key[self.rows] >= 0]):
            return GroupKey(key, None, None)
        ids, classes = keys.factorize_values(key[rows]), keys.factorize_values(self.classes[rows])
        time = next((t for t in self.time_columns if _is_panel_time(t, ids, rows)), None)
        is_hinted, counts = is_named or bool(time), np.bincount(classes)
        mixed_labels = keys.count_mixed_labels(ids, classes, is_ordered)
        if mixed_labels.is_below(keys.MAX_MIXED_LABEL_RATIO, is_hinted):
            # A strong category has such labels too, so an entity needs two further signs.
            shared_pairs = keys.count_pairs(keys.combine_keys(ids, self.attributes[rows]))
            signs = is_hinted, shared_pairs > keys.count_pairs(ids) / 2, mixed_labels.observed < 0.1
            is_entity = sum(signs) + (ids.max() >= MIN_ENTITY_COUNT) >= 2
            return GroupKey(key, CONSTANT_LABEL if is_entity else None, time)
        # An aggregated table has one row for each value and label.
        may_be_counts = self.is_weighted and not time and np.bincount(ids).max() <= 2
        has_events = len(counts) <= MAX_CLASS_COUNT and not may_be_counts
        for is_event in (classes == event for event in np.argsort(-counts)[1:] if has_events):
            repeats = keys.count_repeated_events(ids, is_event)
            is_single = repeats.observed <= 0.05 * is_event.sum()
            if time and keys.count_label_reversals(ids, time.times[rows], is_event).is_below(0.1):
                return GroupKey(key, SINGLE_EVENT if is_single else ABSORBING_LABEL, time)
            if is_single and repeats.is_below(0.5, is_hinted and len(counts) == 2):
                # Events seem to reverse if period numbers wrap around, as months do in January.
                wraps = time and time.column_type == "number" and repeats.is_below(0.5)
                return GroupKey(key, SINGLE_EVENT, None if wraps else time)
        return GroupKey(key, None, time)


def _is_panel_time(time: TimeColumn, ids: np.ndarray, rows: np.ndarray) -> bool:
    """Return whether a group has one row per period. A year that never changes is an attribute."""
    varies = (
        not time.month or keys.combine_keys(ids, time.column.value_indices[rows]).max() > ids.max()
    )
    return varies and keys.are_unique(ids, time.periods[rows])


def merge_groups(groups: Groups | None, copies: Groups | None) -> Groups | None:
    """Return `groups`, merged wherever they share copies of a row."""
    if groups and copies:
        return replace(groups, ids=keys.merge_connected_keys(groups.ids, copies.ids))
    return groups or copies
