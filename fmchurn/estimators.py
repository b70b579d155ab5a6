"""scikit-learn estimators for DataFrames, arrays and sparse matrices, on top of `fit_model`."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, check_scalar
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from fm_graph import FM
from fmchurn.data.labels import CONVENTIONAL_LABELS, LabelMapping, Labels, MulticlassLabels
from fmchurn.data.values import format_value, get_canonical_key, to_value
from fmchurn.exceptions import DataError, ExcludedColumnWarning, ParameterError, format_names
from fmchurn.io.readers import InMemoryTable
from fmchurn.io.table import DataFrameReader, format_column_name, is_data_frame
from fmchurn.model.model import to_data_frame
from fmchurn.model.saved_model import export_model
from fmchurn.model.shapley import MAX_EXPLAINED_FEATURES
from fmchurn.pipeline import FitConfig, FitInput, MatrixInput, TableInput, fit_model
from fmchurn.preprocessing.batches import encode_frame
from fmchurn.preprocessing.schema import ColumnOptions
from fmchurn.settings import Hyperparameters
from fmchurn.utils import tf_runtime
from fmchurn.utils.filesystem import expand_local_path

MATRIX_CHECKS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}
COLUMN_LIST_PARAMETERS = ("drop", "categorical", "numeric", "multi_valued")
ColumnNames = Sequence[str] | str | None
logger = logging.getLogger(__name__)


@dataclass(kw_only=True, eq=False, repr=False)
class FMEstimator(BaseEstimator):
    """The parameters and methods that `FMClassifier` and `FMRegressor` share."""

    solver: str = "auto"  # a pickle from before a parameter existed gets this class's default
    fm_v_size: int | None = None
    reg_param_w: float | None = None
    reg_param_v: float | None = None
    epoches: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    decaylearning_rate: float | None = None
    train_optimizer: str | None = None
    reg_type: str | None = None
    random_state: Any = FM.seed
    # For a DataFrame:
    drop: ColumnNames = None
    categorical: ColumnNames = None
    numeric: ColumnNames = None
    multi_valued: ColumnNames = None
    id_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    weight_column: str | None = None

    _importances = cast("np.ndarray | None", None)  # [field_count]; an annotation makes a field
    _sign = 1  # converts the model's score to scikit-learn's, which is for `classes_[1]`

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each input column's fraction of the mean absolute attribution; 0 if it is excluded."""
        check_is_fitted(self)
        if self._importances is None:
            limit = f"at most {MAX_EXPLAINED_FEATURES:,} columns"
            raise AttributeError(f"fit again for importances, on {limit}")
        if not self.model_.encoder:
            return self._importances
        by_name = dict(zip(self.model_.field_names, self._importances, strict=True))
        return np.array([by_name.get(name, 0.0) for name in self.feature_names_in_])

    def explain(self, X: Any) -> Any:
        """Return each field's Shapley value. A row's sum to its score minus the training mean.

        A DataFrame gives a DataFrame. An array gives [rows, columns], or [rows, columns, classes].
        """
        x = self._encode_input(X)
        attributions = self._sign * self.model_.explainer.compute_attributions(x)
        classes = self.classes_ if self.model_.classes else []
        if is_data_frame(X):
            names = self.model_.field_names if self.model_.encoder else X.columns
            return to_data_frame(attributions, X.index, names, classes)
        return attributions if len(classes) else attributions[:, :, 0]

    def export(self, export_dir: str | Path = "FM_churn.pb") -> Path:
        """Write the model as the next version in `export_dir`, and return its directory."""
        check_is_fitted(self)
        directory = Path(expand_local_path(export_dir))
        return tf_runtime.call_fork_safe(partial(export_model, self.model_, directory))

    def _validate_input(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray]:
        if not _is_table(X):
            return validate_data(self, X, y, **MATRIX_CHECKS, **checks)
        targets = validate_data(self, y=y, **checks)
        check_consistent_length(X, targets)
        self.feature_names_in_ = np.array(list(map(format_column_name, X.columns)), object)
        self.n_features_in_ = X.shape[1]
        return X, targets

    def _fit(
        self,
        x: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        labels: LabelMapping | None,
        targets: np.ndarray,
    ) -> None:
        """`targets` are `y` as numbers, or as class indices into `labels`."""
        weights = _check_sample_weight(sample_weight, targets, ensure_non_negative=True)
        check_consistent_length(targets, groups)
        hyperparameters = self._get_hyperparameters(labels)
        options = self._get_column_options(sample_weight, groups)
        data: FitInput = MatrixInput(x, targets, labels, weights, groups)
        if is_data_frame(x):
            sample_weight = weights if np.isscalar(sample_weight) else sample_weight
            table, options = _build_table(x, options, y, sample_weight, groups)
            data = TableInput(table, labels=labels, targets=targets)
        elif stated := [(name, value) for name, value in vars(options).items() if value]:
            message = "parameters that name columns need a DataFrame with those names"
            raise ParameterError(*stated[0], f"`{stated[0][0]}` is set, but {message}")
        if note := hyperparameters.describe_solver_selection():
            logger.info(note)  # a warning would repeat in every fit of a grid search

        config = FitConfig(hyperparameters, options, validates=is_data_frame(x))
        result = tf_runtime.call_fork_safe(partial(fit_model, data, config, _configure_tensorflow))
        model = self.model_ = result.model
        for name, description in result.summary.exclusions.items():
            warnings.warn(f"{name}: {description}", ExcludedColumnWarning, stacklevel=3)
        for message in [*result.summary.notes, *model.warnings]:
            warnings.warn(message, stacklevel=3)
        # The offset is already subtracted from the sample.
        explainer = model.means and replace(model, offset=None).explainer
        self._importances = explainer.compute_importances(result.sample) if explainer else None

    def _get_hyperparameters(self, labels: LabelMapping | None) -> Hyperparameters:
        for name in ("epoches", "batch_size"):
            if getattr(self, name) is not None:
                check_scalar(getattr(self, name), name, Integral, min_val=1)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**30)
        loss_fuc = "Cross_entropy" if labels else "Squared_error"
        values = self.get_params() | {"loss_fuc": loss_fuc, "seed": int(seed) % 2**30}
        return Hyperparameters.from_mapping(values)

    def _get_column_options(self, sample_weight: Any, groups: Any) -> ColumnOptions:
        conflicts = {"weight_column": ("sample_weight", sample_weight)}
        conflicts["group_column"] = ("groups", groups)
        for name, (argument, values) in conflicts.items():
            if getattr(self, name) is not None and values is not None:
                message = f"pass `{name}` or `{argument}`, but not both"
                raise ParameterError(name, getattr(self, name), message)
        options: dict[str, Any] = {}
        for name, value in self.get_params().items():
            if name in COLUMN_LIST_PARAMETERS and value is not None:
                names = [value] if np.isscalar(value) else value
                options[name] = tuple(map(format_column_name, names))
            elif name.endswith("_column") and value is not None:
                options[name] = format_column_name(value)
        return ColumnOptions(**options)

    def _encode_input(self, X: Any) -> Any:
        check_is_fitted(self)
        if not (encoder := self.model_.encoder):
            return validate_data(self, X, reset=False, **MATRIX_CHECKS)
        if not _is_table(X):  # it has the training columns, in order
            import pandas as pd

            values = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
            X = pd.DataFrame(values, columns=self.feature_names_in_)
        return encode_frame(encoder, X)

    def _compute_scores(self, X: Any) -> np.ndarray:
        x = self._encode_input(X)
        return self._sign * self.model_.scorer.compute_raw_scores(x)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class FMClassifier(ClassifierMixin, FMEstimator):
    """A factorization machine for two or more classes.

    The parameters mirror the flags of `fmchurn fit`, and none is required. `solver="auto"` uses
    MCMC, unless a penalty, an optimizer or a learning rate is set, or the data is too wide.
    """

    positive_label: Any = None  # of two classes, the one whose probability the export returns
    _needs_positive_label = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model. Rows with equal `groups` stay on one side of the validation split."""
        x, y_array = self._validate_input(X, y)
        check_classification_targets(y_array)
        self.classes_, targets = np.unique(y_array, return_inverse=True)
        values = list(map(to_value, self.classes_))
        if len(values) == 1:
            raise DataError("training needs rows of two classes or more, but y has one class")
        names = list(map(get_canonical_key, values))
        if not all(names) or len(set(names)) < len(names):  # such as `NA`, or `A` and `a`
            names = list(map(format_value, values))
        positive = self._find_positive_index(names)
        self._needs_positive_label = positive is None and len(values) == 2
        positive = 1 if positive is None else positive
        self._sign = 1 if positive else -1
        if len(values) == 2:
            labels: LabelMapping = Labels([names[positive]], [names[1 - positive]])
            targets = (targets == positive).astype(int)
        else:
            labels = MulticlassLabels(list(map(format_value, values)))
        self._fit(x, y, sample_weight, groups, labels, targets)
        return self

    def export(self, export_dir: str | Path = "FM_churn.pb") -> Path:
        """Write the model as the next version in `export_dir`, and return its directory."""
        if self._needs_positive_label:
            names = format_names(list(map(str, self.classes_)))
            hint = "set `positive_label` to the one that the export should score, and fit again"
            raise ParameterError("positive_label", None, f"the classes are {names}; {hint}")
        return super().export(export_dir)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return raw scores: shape [rows] for two classes, and otherwise [rows, classes]."""
        return self._compute_scores(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return probabilities in the order of `classes_`, shape [rows, classes]."""
        scores = self._compute_class_scores(X)
        return self.model_.task.apply_inverse_link(scores)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class, shape [rows]."""
        indices = self._compute_class_scores(X).argmax(axis=1)
        return self.classes_[indices]

    def _compute_class_scores(self, X: Any) -> np.ndarray:
        scores = self._compute_scores(X)
        return scores if scores.ndim == 2 else np.column_stack([-scores, scores])

    def _find_positive_index(self, names: list[str]) -> int | None:
        """Return the positive class's index in `classes_`, or None if it is undetermined."""
        classes = self.classes_.tolist()
        if self.positive_label is None:
            positives = (yes for no, yes in CONVENTIONAL_LABELS if {no, yes} == set(names))
            return next(map(names.index, positives), None)
        if len(classes) != 2 or self.positive_label not in classes:
            actual = format_names(list(map(str, classes)))
            message = f"`positive_label` must be one of two classes, and y has {actual}"
            raise ParameterError("positive_label", self.positive_label, message)
        return classes.index(self.positive_label)


class FMRegressor(RegressorMixin, FMEstimator):
    """A factorization machine for regression, with the parameters of `FMClassifier`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the model. Rows with equal `groups` stay on one side of the validation split."""
        x, targets = self._validate_input(X, y, y_numeric=True)
        self._fit(x, y, sample_weight, groups, None, targets)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions, shape [rows]."""
        return self._compute_scores(X)


@contextmanager
def _configure_tensorflow(_: object) -> Iterator[Callable[[float], None]]:
    """Act as `fit_model`'s monitor, without a progress display."""
    with tf_runtime.suppress_deprecation_warnings():
        tf_runtime.enable_compilation_cache()  # cross-validation and grid searches fit repeatedly
        yield lambda _: None


def _is_table(X: Any) -> bool:
    """Return False for a numeric DataFrame without names, which scikit-learn treats as an array."""
    if not is_data_frame(X):
        return False
    has_names = any(isinstance(name, str) for name in X.columns)
    return has_names or any(dtype.kind not in "biuf" for dtype in X.dtypes)


def _build_table(
    frame: Any, options: ColumnOptions, y: Any, weights: Any, groups: Any
) -> tuple[InMemoryTable, ColumnOptions]:
    """Return `frame` with the last three arguments as columns, and the options that name them."""
    import pandas as pd

    reader = DataFrameReader(frame)

    def add_column(values: Any, default_name: str, reuses_column: bool = True) -> str:
        name = getattr(values, "name", None)
        name = default_name if name is None else format_column_name(name)
        series = pd.Series(values if isinstance(values, pd.Series) else np.ravel(values))
        if reuses_column and name in reader.names:
            existing = reader.get_series(reader.names.index(name))
            if existing.reset_index(drop=True).equals(series.reset_index(drop=True)):
                return name
        return reader.add_column(name, series)

    options = replace(options, label=add_column(y, "label"))
    if groups is not None:
        options = replace(options, group_column=add_column(groups, "groups"))
    if weights is not None:  # a column that supplies the weights may also be a feature
        options = replace(options, weight_column=add_column(weights, "sample_weight", False))
    return InMemoryTable([reader]), options
