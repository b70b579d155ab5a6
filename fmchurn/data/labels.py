"""The mapping from labels to class indices, which every command uses."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmchurn.exceptions import LabelError, ParameterError, format_names

# Interchangeable (false, true) pairs. As labels, they need no `positive_label`.
BOOLEAN_WORD_PAIRS = [("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1")]
CONVENTIONAL_LABELS = [*BOOLEAN_WORD_PAIRS, ("-1", "1")]
MAX_CLASS_COUNT = 1000  # exclusive bound on the distinct labels that are counted and stored


class LabelConfig(NamedTuple):
    """The user's options for class labels."""

    positive_label: Sequence[str] = ()
    num_classes: int | None = 2  # None: inferred from the labels


class LabelMapping(ABC):
    """Maps label names to class indices."""

    @property
    @abstractmethod
    def classes(self) -> list[str]:
        """The known labels."""

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @abstractmethod
    def describe(self) -> str:
        """Return a one-line summary of the classes."""

    @abstractmethod
    def _lookup_classes(self, names: Sequence[str]) -> list[float]:
        """Return the class index of each label, or NaN."""

    @abstractmethod
    def _format_error(self, name: str) -> str:
        """Return the error message for an unknown label."""

    def encode_labels(self, names: Sequence[str], strict: bool = True) -> np.ndarray:
        """Return each label's class index. An unknown one raises if `strict`, and else is NaN."""
        targets = np.array(self._lookup_classes(names), np.float32)
        if strict and np.isnan(targets).any():
            name = names[int(np.isnan(targets).argmax())]
            raise LabelError(name, self._format_error(name))
        return targets

    def encode_numeric_labels(self, labels: np.ndarray, strict: bool = True) -> np.ndarray:
        """Return `encode_labels` of numeric labels, shape [row_count]."""
        unique = np.unique(labels)
        names = list(map(format_number, unique))
        return self.encode_labels(names, strict)[unique.searchsorted(labels)]


@dataclass(frozen=True)
class Labels(LabelMapping):
    """Two classes: 1 for a positive label, and 0 for a negative one. Pickles store this class."""

    positive: list[str]
    negative: list[str] | None  # None: every other label

    @classmethod
    def from_counts(cls, counts: Mapping[str, int], positive_label: Sequence[str]) -> Labels:
        """Return the mapping for training data that has `counts` rows of each label."""
        classes = sorted(counts, key=lambda name: -counts[name])
        if positive_label:
            if not set(positive_label) < set(classes):
                message = f"`positive_label={','.join(positive_label)}` must name some of the "
                message += f"labels, but not all; they are {format_names(classes)}"
                raise ParameterError("positive_label", positive_label, message)
            negative = [name for name in classes if name not in positive_label]
            return cls(list(positive_label), negative if len(classes) < MAX_CLASS_COUNT else None)
        for false_word, true_word in CONVENTIONAL_LABELS:
            if {false_word, true_word} == set(classes[:2]):
                labels = cls([true_word], [false_word])
                labels.encode_labels(classes)  # raises for any other label
                return labels
        hint = "set `num_classes` for multiclass, " if len(classes) > 2 else ""
        message = f"the labels are {format_names(classes)}; name the positive one with "
        message += f"`positive_label`, {hint}or set `loss_fuc=Squared_error` for regression"
        raise ParameterError("positive_label", positive_label, message)

    @property
    def classes(self) -> list[str]:
        return [*self.positive, *(self.negative or [])]

    @property
    def num_classes(self) -> int:
        return 2

    def describe(self) -> str:
        negative = self.negative or ["all others"]
        return f"positive: {', '.join(self.positive)}; negative: {', '.join(negative[:10])}"

    def _lookup_classes(self, names: Sequence[str]) -> list[float]:
        indices = {name: float(name in self.positive) for name in self.classes}
        indices |= {word: indices[name] for word, name in get_boolean_synonyms(indices).items()}
        default = 0.0 if self.negative is None else np.nan
        return [indices.get(name, default) if name else np.nan for name in names]

    def _format_error(self, name: str) -> str:
        expected = f"neither {format_names(self.negative or [])} nor {format_names(self.positive)}"
        hint = "correct or remove the row, or train with `positive_label` or `num_classes`"
        return f"the label {name!r} is {expected}; {hint}"


@dataclass(frozen=True)
class MulticlassLabels(LabelMapping):
    """More than two classes, indexed in the order of `names`, as written in the training data."""

    names: list[str]

    @property
    def classes(self) -> list[str]:
        return self.names

    def describe(self) -> str:
        return f"{len(self.names)} classes: {', '.join(self.names)}"

    def _lookup_classes(self, names: Sequence[str]) -> list[float]:
        indices = {name: float(index) for index, name in enumerate(self.names)}
        return [indices.get(name, np.nan) for name in names]

    def _format_error(self, name: str) -> str:
        expected = format_names(self.names)
        return f"the label {name!r} is none of {expected}; correct or remove the row"


def format_number(number: float | np.floating) -> str:
    """Return the shortest text that round-trips in the number's own type, with `7` for 7.0."""
    return repr(float(str(number)) + 0.0).removesuffix(".0")  # adding 0.0 turns -0.0 into 0.0


def get_boolean_synonyms(names: Collection[str]) -> dict[str, str]:
    """Return a map from the other boolean words to `names`, or {} if those are not boolean."""
    for pair in BOOLEAN_WORD_PAIRS:
        # Beside other names, single characters such as 0 and 1 may be arbitrary codes.
        if set(names) <= set(pair) or (len(pair[0]) > 1 and all(word in names for word in pair)):
            synonyms = {words[i]: pair[i] for words in BOOLEAN_WORD_PAIRS for i in (0, 1)}
            return {w: name for w, name in synonyms.items() if name in names and w not in names}
    return {}
