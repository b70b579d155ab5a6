"""Changes to the rows' weights that a table's structure implies."""

from dataclasses import replace

import numpy as np

from fmchurn.model_selection.keys import ObservedExpected, factorize_values
from fmchurn.model_selection.training_data import Targets
from fmchurn.preprocessing.schema import Groups, TimeColumn

MIN_OVERSAMPLING_RATIO = 1.2  # between two classes' numbers of rows per distinct row


def undo_oversampling(targets: Targets, copies: Groups | None) -> Targets:
    """If one class was copied more than another, make a row's copies share its weight."""
    if not (copies and copies.is_certain and targets.labels):
        return targets
    fractions, classes = 1 / np.bincount(copies.ids)[copies.ids], factorize_values(targets.values)
    ratios = np.bincount(classes) / np.bincount(classes, fractions)
    if ratios.max() < MIN_OVERSAMPLING_RATIO * ratios.min():
        return targets
    note = "a class was oversampled, so scores and metrics follow the rate among distinct rows"
    return replace(targets, weights=targets.weights * fractions, notes=[*targets.notes, note])


def exclude_unrecorded_periods(targets: Targets, time: TimeColumn | None) -> Targets:
    """Exclude the trailing periods that hold only the most frequent label, if neither chance nor
    the earlier periods explain that, as they do if contracts end only in every twelfth month."""
    if not time:
        return targets
    times, labels = time.times[targets.rows], targets.values[targets.rows]
    values, counts = np.unique(labels, return_counts=True)
    is_event = labels != values[counts.argmax()]
    event_times = np.unique(times[is_event])
    # The rows between each two periods that have an event. The last count is of the trailing rows.
    gaps = event_times.searchsorted(times[~np.isin(times, event_times)])
    *earlier_counts, count = np.bincount(gaps, minlength=len(event_times) + 1)
    is_significant = ObservedExpected(0, count * is_event.mean()).is_below(1)
    if not (is_significant and 2 * max(earlier_counts) < count <= len(times) / 2):
        return targets
    return exclude_periods(targets, time, time.times > event_times[-1])


def exclude_periods(targets: Targets, time: TimeColumn, is_excluded: np.ndarray) -> Targets:
    """Return `targets` with a weight of 0 for the trailing rows `is_excluded`, and a note."""
    start, weights = time.format_time(time.times[is_excluded].min()), targets.weights * ~is_excluded
    note = f"excluded the {is_excluded.sum():,} rows from {time.name} {start} on, "
    note += "as no outcome is recorded for them"
    return replace(targets, weights=weights, notes=[*targets.notes, note])
