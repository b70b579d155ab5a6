"""A trained model: what it holds, and how it scores, explains and recommends."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from fm_graph import Weights
from fmchurn.data.categories import CategoryLookup
from fmchurn.data.column import Column
from fmchurn.data.dataset import NO_FIELD, SparseBatch
from fmchurn.data.labels import MulticlassLabels
from fmchurn.exceptions import InputError, ModelError, ParameterError, format_names
from fmchurn.io.table import DataFrameReader, find_column
from fmchurn.model import migrations, probes, serialization, shapley
from fmchurn.model.graph_scorer import GraphScorer, load_saved_model
from fmchurn.model.metadata import TrainingInfo
from fmchurn.model.metrics import Metrics
from fmchurn.model.recommender import Recommender, TopKResult, find_user_field, read_exclusions
from fmchurn.model.scoring import Scorer
from fmchurn.model.shapley import MAX_EXPLAINED_FEATURES, Explainer, TrainingMeans
from fmchurn.model.tasks import Task, get_task
from fmchurn.preprocessing.batches import InputSpec, encode_frame, resolve_name_collision
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.settings import Settings

type DataFrame = Any  # pandas is optional, and is imported only to build a result


@dataclass(frozen=True)
class Model(serialization.ModelState):
    """A trained FM with everything that scoring needs. `build_model` and `load` return one.

    `encoder` maps a table's columns to n features, `scorer` applies `weights` to those, and `task`
    and `labels` interpret the result. `ModelState` lists all the stored attributes.
    """

    directory: Path | None = None  # that it was loaded from

    def predict(self, frame: DataFrame) -> np.ndarray:
        """Return the predictions, shape [rows] or [rows, classes]. Warn of unknown values."""
        return self.scorer.predict(encode_frame(self._require_encoder(), frame))

    def explain(self, frame: DataFrame) -> DataFrame:
        """Return the Shapley values, [rows, fields]. A row's sum is its raw score less the mean.

        For a multiclass model, `explain(frame)[name]` has those of that class.
        """
        values = self.explainer.compute_attributions(encode_frame(self._require_encoder(), frame))
        return to_data_frame(values, frame.index, self.field_names, self.classes)

    def recommend(
        self,
        frame: DataFrame,
        field: str,
        top: int = 3,
        *,
        lowest: bool = False,
        exclude: DataFrame | None = None,
        rank_by: str | None = None,
    ) -> DataFrame:
        """Return the `top` values of `field` that score highest for each row, under its index."""
        recommender = self.build_recommender(field, lowest, rank_by)
        batch = encode_frame(recommender.context_encoder, frame)
        return _build_recommendation_frame(recommender, frame, batch, top, exclude)

    def embeddings(self, field: str) -> DataFrame:
        """Return the factors of each category of `field`, shape [categories, factors]."""
        source, k = self._require_encoder().get_field(field), self.weights.v.shape[-1]
        categories = source.require_categories()
        factors = self.weights.v[list(categories.values())].reshape(len(categories), -1, k)
        index = _convert_integers(list(categories))
        return to_data_frame(factors.mT, index, range(k), self.classes).rename_axis(source.name)

    @cached_property
    def scorer(self) -> Scorer | GraphScorer:
        """The scorer of encoded rows: NumPy's if it has the trained equation, else the graph's."""
        if self.has_article_equation:
            return Scorer(self.weights, self.settings.formulas, self.offset)
        if self.directory is None:
            raise ModelError("this model's equation is only in its export; load that directory")
        if not np.array_equal(load_version(self.directory).weights.v, self.weights.v):
            raise ModelError(f"{self.directory} now holds another model; load it again")
        serialization.verify_checksums(self.directory)
        return load_saved_model(self.directory, self.weights.v.shape)

    @cached_property
    def has_article_equation(self) -> bool:
        """Whether the model was trained with the article's equation, and `FM.forward` still is."""
        if self.training.subclass:
            return False
        known = self.probes or probes.make_probes(self.weights)
        scorer = Scorer(self.weights, self.settings.formulas)
        return probes.can_reproduce_scores(scorer, known.rows, known.raw_scores)

    @cached_property
    def explainer(self) -> Explainer:
        """The source of Shapley values for encoded rows."""
        self._require_article_equation("reasons")
        if not (self.has_attributions and self.means):
            limit = f"at most {MAX_EXPLAINED_FEATURES:,} features or fields"
            raise ModelError(f"reasons need named columns, or {limit}")
        shared = self.encoder.time_names if self.encoder and self.encoder.is_time_shared else []
        excluded = [i for i, name in enumerate(self.field_names) if name in shared]
        arguments = self.weights, self.task, self.feature_fields, self.means, self.offset
        return Explainer(*arguments, shared_fields=excluded)

    def build_recommender(self, field: str, lowest: bool, rank_by: str | None) -> Recommender:
        """Return a recommender that ranks the values of `field` for encoded rows."""
        self._require_article_equation("recommendations")
        assert isinstance(self.scorer, Scorer)
        encoder, output_index = self._require_encoder(), self.get_output_index(rank_by)
        return Recommender(self.scorer, self.task, encoder, field, output_index, lowest)

    def get_output_index(self, rank_by: str | None) -> int:
        """Return the index of the class `rank_by` in a prediction, or 0 if it has one output."""
        if not self.classes and rank_by is None:
            return 0
        if rank_by is None or (name := CategoryLookup(self.classes).find(rank_by)) is None:
            message = "`rank_by` requires a model of several classes; omit it"
            if self.classes:
                message = f"set `rank_by` to the class to rank by: {format_names(self.classes)}"
            raise ParameterError("rank_by", rank_by, message)
        return self.classes.index(name)

    @property
    def task(self) -> Task:
        return get_task(self.settings)

    @property
    def classes(self) -> list[str]:
        """The class of each column of a multiclass prediction. It is empty for other tasks."""
        return self.labels.names if isinstance(self.labels, MulticlassLabels) else []

    @property
    def input_spec(self) -> InputSpec:
        """The input that `iter_encoded_batches` must produce for this model."""
        dtype = self.weights.v.dtype.type
        return InputSpec(self.encoder, not self.labels, self.settings.feature_size, dtype)

    @property
    def input_dtype(self) -> type:
        return np.float32 if self.offset is None else np.float64

    @property
    def output_dtype(self) -> type:
        return np.float64 if self.has_float64_output else np.float32

    @property
    def has_attributions(self) -> bool:
        return self.encoder is not None or len(self._numbered_fields[0]) <= MAX_EXPLAINED_FEATURES

    @property
    def feature_fields(self) -> np.ndarray:
        """Each feature's index into `field_names`, shape [n]."""
        return self.encoder.feature_columns if self.encoder else self._numbered_fields[1]

    @property
    def field_names(self) -> list[str]:
        """The column names, or else names such as `slot 3`, which programs parse in the output."""
        if self.encoder:
            return self.encoder.field_names
        noun = "slot" if self.libffm_fields is None else "field"
        return [f"{noun} {i}" if i != NO_FIELD else "other slots" for i in self._numbered_fields[0]]

    @property
    def metrics(self) -> dict[str, Metrics]:
        """The validation metrics of the model and of its baselines, by name."""
        return self.validation.get_named_metrics(self.task) if self.validation else {}

    @property
    def base_rate_deficit(self) -> str | None:
        """A phrase with its validation loss and the base rate's, if its own is the higher."""
        return self.validation.describe_base_rate_deficit(self.task) if self.validation else None

    def describe(self) -> str:
        """Return a line with the model's directory and its training data."""
        training = self.training
        return f"{self.directory}, trained on {training.row_count:,} rows of {training.source}"

    def write(self, directory: Path) -> None:
        """Add model.json and weights.npz to a directory that holds the graphs."""
        serialization.write_model_files(directory, self)

    # A pickle holds the content of those two files, so the same migrations apply to it.
    def __getstate__(self) -> Any:
        description, arrays = serialization.serialize_model(self)
        if self.directory and not self.has_article_equation:  # it scores through the SavedModel
            description["directory"] = str(self.directory.absolute())
        return description, arrays

    def __setstate__(self, state: Any) -> None:
        description, arrays = migrations.migrate_pickle_state(state)
        vars(self).update(vars(serialization.deserialize_model(description, arrays)))
        if directory := description.get("directory"):
            vars(self)["directory"] = Path(directory)

    @cached_property
    def _numbered_fields(self) -> tuple[np.ndarray, np.ndarray]:
        """The field numbers, and each feature's index into them. By default, one per feature."""
        w = self.weights.w
        if self.libffm_fields is None:
            return np.arange(len(w)), np.arange(len(w))
        has_weight = w.reshape(len(w), -1).any(axis=1)  # a feature that no row had needs no field
        numbers = np.unique(self.libffm_fields[(self.libffm_fields != NO_FIELD) | has_weight])
        return numbers, numbers.searchsorted(self.libffm_fields)

    def _require_article_equation(self, result_name: str) -> None:
        if not self.has_article_equation:
            name = self.training.subclass
            cause = "FM.forward in fm_graph.py has been edited; restore it"
            if name:
                trainer = "an edited fm_graph.py" if name == "FM" else name
                cause = f"this model has that of {trainer}; it can only be scored"
            raise ModelError(f"{result_name} need the article's equation, but {cause}")

    def _require_encoder(self) -> Encoder:
        if self.encoder is None:
            raise ModelError("this model has no named columns; score a matrix with .scorer.predict")
        return self.encoder


def build_model(
    weights: Weights,
    settings: Settings,
    training: TrainingInfo,
    training_rows: Iterable[SparseBatch] | TrainingMeans | None,
    **attributes: Any,
) -> Model:
    """Return a complete model. `attributes` are the optional fields of `Model`.

    `training_rows` are read only if the model has attributions. Pass their means if already known.
    """
    model = Model(weights, settings, training, **attributes)
    if training_rows is None or isinstance(training_rows, TrainingMeans):
        return replace(model, means=training_rows)
    if not model.has_attributions:
        return model
    means = shapley.compute_training_means(training_rows, weights, model.feature_fields)
    return replace(model, means=means)


def load_version(directory: Path) -> Model:
    """Return the model in one version directory. Its graphs are neither read nor verified."""
    if not (directory / "model.json").exists():
        raise ModelError(f"{directory} holds no fmchurn model; train one, or check `model`")
    try:
        return Model(**vars(serialization.read_model_files(directory)), directory=directory)
    except InputError as error:
        raise error.add_context(directory) from None
    except serialization.CORRUPTION_ERRORS as error:
        raise ModelError(f"{directory} is damaged ({error}); select another version") from None


def to_data_frame(values: np.ndarray, index: Any, columns: Sequence, classes: Sequence) -> Any:
    """Return `values` [rows, columns, outputs] as a DataFrame, with any `classes` as level 0."""
    import pandas as pd

    names = pd.MultiIndex.from_product([classes, columns]) if len(classes) else columns
    return pd.DataFrame(values.mT.reshape(len(values), len(names)), index, names)


def _build_recommendation_frame(
    recommender: Recommender, frame: DataFrame, batch: SparseBatch, top: int, exclude: DataFrame
) -> DataFrame:
    """Return the IDs, rank, value and score of each recommendation. `batch` encodes `frame`."""
    if not isinstance(top, Integral) or top < 1:
        raise ParameterError("top", top, f"`top` must be an integer of at least 1, not {top!r}")
    table, field, encoder = DataFrameReader(frame), recommender.field, recommender.context_encoder

    def read_column(name: str) -> Column:
        return table.read_column(table.require_column(name, "add it"))

    def find_indices(names: list[str]) -> list[int]:
        return [index for name in names if (index := find_column(table.names, name)) is not None]

    blocks, mask = [TopKResult(*[np.zeros(0, int)] * 4)], None
    if len(batch):
        if exclude is not None:
            parts = [DataFrameReader(exclude, "exclude")]
            exclusions = read_exclusions(parts, recommender, table.names)
            mask = exclusions.get_mask(list(map(read_column, exclusions.key_columns)), len(batch))
        current_values = read_column(field.name) if recommender.is_multi_valued else None
        blocks += recommender.select_top_k(batch, current_values, mask, top)
    rows, ranks, value_indices, predictions = map(np.concatenate, zip(*blocks, strict=True))
    user_columns = [] if find_indices(encoder.entity_columns) else find_user_field(encoder)
    rename = partial(resolve_name_collision, ("rank", "score"))
    ids = frame.iloc[rows, find_indices(encoder.id_columns + user_columns)].rename(columns=rename)
    values = {rename(field.name): _convert_integers(recommender.values)[value_indices]}
    return ids.assign(rank=ranks, **values, score=predictions.astype(np.float64))


def _convert_integers(values: list[str]) -> np.ndarray:
    """Return integers if all `values` are, so that they join with their source column."""
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) for value in values)
    return np.array(list(map(int, values))) if are_integers else np.array(values, object)
