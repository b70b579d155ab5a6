"""The errors that users are meant to read, and helpers for their messages.

A message names a parameter in backticks, as `drop` or `num_classes=3`. The library knows no flags:
only `cli.parser.format_flags` turns those into `--drop` and `--num_classes=3`.
"""

from collections.abc import Sequence
from copy import copy
from typing import Self


class InputError(ValueError):
    """An error that the user can correct. Commands print it as one line, without a traceback."""

    def add_context(self, context: object) -> Self:
        """Return a copy, of the same type, whose message starts with `context`, such as a path."""
        error = copy(self)
        error.args = (f"{context}: {self}",)
        return error

    def __reduce__(self) -> tuple:
        return type(self).__new__, (type(self), *self.args), vars(self)


class ParameterError(InputError):
    """The value of `parameter` is invalid, or conflicts with another parameter or with the data."""

    def __init__(self, parameter: str, value: object, message: str) -> None:
        super().__init__(message)
        self.parameter, self.value = parameter, value


class DataError(InputError):
    """Input data is missing, unreadable, malformed or unusable for training."""


class SchemaError(DataError):
    """A table's columns, or most of a column's values, are not those expected."""


class RowError(DataError):
    """An invalid value in data row `row`, counted from 0. Its reader adds the file and the line."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


class LabelError(DataError):
    """`label` belongs to no class."""

    def __init__(self, label: str, message: str) -> None:
        super().__init__(message)
        self.label = label


class ModelError(InputError):
    """A stored model or checkpoint is missing, damaged or unsuitable for the operation."""


class ResourceError(InputError):
    """Memory, address space, an output path, a port or a peer is unavailable."""


class DivergenceError(InputError):
    """The training loss or the weights are not finite."""


class TraceError(InputError):
    """A run differs from the trace that it is checked against, or a file is not a trace."""


class DiskFullError(OSError):
    """A write failed for lack of space. The message names the path."""


class ExcludedColumnWarning(UserWarning):
    """An estimator does not use a column as a feature. The message says why, and how to keep it."""


def format_names(names: Sequence[str], max_count: int = 6) -> str:
    """Return the first `max_count` names, quoted and truncated, and the count of the rest."""
    text = ", ".join(repr(name[:60]) for name in names[:max_count])
    return text if len(names) <= max_count else f"{text} and {len(names) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as `1 row` or `1,200 rows`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
