"""The mapping from labels to class indices."""

import numpy as np
import pytest

from fmchurn.data.labels import Labels, MulticlassLabels
from fmchurn.exceptions import LabelError, ParameterError

MAPPINGS = pytest.mark.parametrize(
    "labels", [Labels(["b"], ["a"]), MulticlassLabels(["a", "b", "c"])]
)


def test_encode_labels_accepts_boolean_synonyms():
    targets = Labels(["1"], ["0"]).encode_labels(["yes", "true", "1", "no", "f"])
    assert targets.tolist() == [1, 1, 1, 0, 0]


@MAPPINGS
def test_encode_labels_rejects_unknown_label(labels):
    with pytest.raises(LabelError) as error:
        labels.encode_labels(["b", "z"])
    assert error.value.label == "z"


@MAPPINGS
def test_encode_labels_returns_nan_unless_strict(labels):
    np.testing.assert_array_equal(labels.encode_labels(["b", "z"], strict=False), [1, np.nan])


@pytest.mark.parametrize("positive_label", [[], ["lfet"], ["left", "stayed"]])
def test_from_counts_requires_proper_subset_as_positive_label(positive_label):
    with pytest.raises(ParameterError) as error:
        Labels.from_counts({"left": 5, "stayed": 9}, positive_label)
    assert (error.value.parameter, error.value.value) == ("positive_label", positive_label)
