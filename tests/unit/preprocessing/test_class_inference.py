"""Which labels are distinct classes, and which are misspellings of another."""

import pytest

from fmchurn.data.column import Column
from fmchurn.data.labels import LabelConfig
from fmchurn.exceptions import InputError, LabelError
from fmchurn.preprocessing import targets

INFERRED = LabelConfig((), None)
# Label counts, the invalid label, and a part of the error message.
INVALID_LABELS = [
    ({"yes": 500, "no": 400, "yse": 3}, "yse", "neither"),
    ({"yes": 500, "no": 400, "yse": 60}, "yse", "looks like .*'yes'"),
    ({"yes": 500, "no": 400, "no.": 60}, "no.", "looks like"),
    ({"yes": 500, "no": 400, "maybe": 90, "y": 9}, "y", "looks like"),
    ({"left": 500, "stayed": 900, "stayd": 100}, "stayd", "looks like"),
    ({"left": 500, "stayed": 900, "paused": 200, "lefft": 1}, "lefft", "looks like"),
    ({"0": 5000, "1": 4000, "99": 30}, "99", "neither"),
]
AMBIGUOUS_LABELS = [
    ({"left": 500, "stayed": 900, "gone": 4}, "positive_label"),
    ({"0.5": 50, "1": 50, "1.5": 50}, "Squared_error"),
    (dict.fromkeys(map(str, range(18, 80)), 30), "Squared_error"),
]


@pytest.mark.parametrize("values", [[1.0, 2.0, 3.0], ["1,0", "2,0", "3,0"], ["1.0", " 2", "3.00"]])
def test_numeric_class_names_do_not_depend_on_format(values):
    column = Column.from_converted_values("churn", values * 10)
    labels = targets.fit_column_labels(column, INFERRED, "t.csv")
    assert labels.classes == ["1", "2", "3"]
    assert targets.read_targets(column, labels).tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"yes": 500, "no": 400, "maybe": 100}, ["maybe", "no", "yes"]),
        ({"10": 50, "9": 50, "2": 50, "-1": 1}, ["-1", "2", "9", "10"]),
        ({"returning": 8000, "new": 1500, "other": 60}, ["new", "other", "returning"]),
        ({"<30": 100, ">30": 900, "no": 900}, ["<30", ">30", "no"]),
        ({"a": 900, "aa": 90, "b+": 900, "b": 20}, ["a", "aa", "b", "b+"]),
        ({"tier 1": 900, "tier 10": 20, "tier 2": 90}, ["tier 1", "tier 10", "tier 2"]),
        ({"yes": 500, "no": 400, "y": 100, "n": 90}, ["yes", "no"]),
    ],
)
def test_fit_label_mapping_infers_classes(counts, expected):
    assert targets.fit_label_mapping(counts, INFERRED).classes == expected


@pytest.mark.parametrize(("counts", "label", "message"), INVALID_LABELS)
def test_fit_label_mapping_rejects_invalid_label(counts, label, message):
    with pytest.raises(LabelError, match=message) as caught:
        targets.fit_label_mapping(counts, INFERRED)
    assert caught.value.label == label


@pytest.mark.parametrize(("counts", "message"), AMBIGUOUS_LABELS)
def test_fit_label_mapping_requires_parameter_for_ambiguous_labels(counts, message):
    with pytest.raises(InputError, match=message) as caught:
        targets.fit_label_mapping(counts, INFERRED)
    assert not isinstance(caught.value, LabelError)  # which would get a line number


@pytest.mark.parametrize("counts", [case[0] for case in INVALID_LABELS + AMBIGUOUS_LABELS])
def test_fit_label_mapping_accepts_any_labels_with_num_classes(counts):
    labels = targets.fit_label_mapping(counts, LabelConfig((), len(counts)))
    assert set(labels.classes) == set(counts)


def test_fit_binary_labels_rejects_frequent_variant_of_positive_label():
    with pytest.raises(LabelError) as caught:
        targets.fit_binary_labels({">50k": 70, ">50k.": 40, "<=50k": 300}, [">50K"])
    assert caught.value.label == ">50k."


@pytest.mark.parametrize(
    ("counts", "positive"),
    [
        ({"left": 300, "stayed": 600, "paused": 3, "stayd": 2}, ["left"]),
        ({"left": 300, "stayed": 600, "lfet": 3}, ["left", "lfet"]),
        ({"<30": 100, ">30": 9, "no": 500}, ["<30"]),
        ({"a": 300, "a+": 5, "b": 500}, ["a"]),
    ],
)
def test_fit_binary_labels_accepts_other_rare_labels(counts, positive):
    assert targets.fit_binary_labels(counts, positive).positive == positive
