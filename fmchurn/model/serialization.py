"""The two files that hold a model, model.json and weights.npz, and their checksums."""

import hashlib
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fm_graph import Weights
from fmchurn.data.labels import LabelMapping, Labels, MulticlassLabels
from fmchurn.exceptions import ModelError
from fmchurn.model.metadata import FeatureMeans, SplitInfo, TrainingInfo, ValidationInfo
from fmchurn.model.migrations import MODEL_FORMAT, migrate_description
from fmchurn.model.probes import Probes
from fmchurn.model.shapley import TrainingMeans
from fmchurn.model.tasks import Task, get_task
from fmchurn.preprocessing.encoder import Encoder, Field
from fmchurn.settings import Settings

type Json = dict[str, Any]
type Arrays = dict[str, np.ndarray]

CORRUPTION_ERRORS = (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile)
WEIGHT_KEYS = ("b", "w", "v")
PROBE_KEYS = ("probe_ids", "probe_values", "probe_scores")
LATEST_KEYS = ("latest_means", "latest_row_count")
VARIABLE_PREFIX = "variables/"  # of the key of a variable that a subclass added
# Stored key -> attribute. The keys belong to the file format, and never change.
FIELD_KEYS = {
    "name": "name",
    "other": "oov_index",
    "levels": "vocabulary",
    "kind": "column_type",
    "knots": "knots",
    "unknown_share": "oov_fraction",
    "convention": "locale_format",
    "counts_ticks": "counts_ticks",
    "is_age": "is_age",
    "binned": "is_binned",
    "whole": "is_integer",
    "spellings": "display_names",
    "first_year": "first_year",
    "is_before_format_3": "is_before_format_3",
    "cycle": "cycle",
    "max_value": "max_value",
}
ENCODER_KEYS = {
    "id_columns": "id_columns",
    "label": "label",
    "by_position": "is_positional",
    "learnt": "is_fitted",
    "group_column": "group_column",
    "time_column": "time_column",
    "weight_column": "weight_column",
    "is_time_shared": "is_time_shared",
}
TRAINING_KEYS = {
    "source": "source",
    "demo": "is_demo",
    "rows": "row_count",
    "steps": "step_count",
    "batch_size": "batch_size",
}
# These keys of "trained_on" are written only when they are set.
OPTIONAL_KEYS = {"subclass": "subclass", "chosen_by_test_rows": "is_selected_on_test_data"}
SPLIT_KEYS = {
    "how": "description",
    "rows": "row_count",
    "customers": "group_count",
    "by_time": "is_by_time",
}


@dataclass(frozen=True)
class ModelState:
    """The stored attributes of a `Model` of n features."""

    weights: Weights
    settings: Settings
    training: TrainingInfo
    labels: LabelMapping | None = None  # None for regression
    encoder: Encoder | None = None  # None if the model takes only matrices and libsvm
    validation: ValidationInfo | None = None
    means: TrainingMeans | None = None
    offset: np.ndarray | None = None  # [n]: the weights are for x − offset, if x needs float64
    has_float64_output: bool = False
    libffm_fields: np.ndarray | None = None  # [n]: each feature's field number in a libffm file
    warnings: tuple[str, ...] = ()
    leak_columns: tuple[str, ...] = ()  # that a warning names as probable leaks
    latest_means: FeatureMeans | None = None  # of the latest training periods
    added_variables: Arrays = field(default_factory=dict)  # of a subclass, by name
    probes: Probes | None = None  # with the scores of train.py's graph


def serialize_model(model: ModelState) -> tuple[Json, Arrays]:
    """Return the content of model.json, without its checksums, and of weights.npz."""
    task, validation, split = get_task(model.settings), model.validation, {}
    if validation and validation.split:
        split = _serialize(validation.split, SPLIT_KEYS)
        split[f"{task.primary_metric}_margin"] = validation.split.ci_half_width
    description = {
        "format": MODEL_FORMAT,
        "settings": asdict(model.settings),  # deliberately: these are the arguments of `FM`
        "trained_on": _serialize_training(model.training),
        "warnings": list(model.warnings),
        "leak_columns": list(model.leak_columns),
        "held_out": split,
        "metrics": validation.get_named_metrics(task) if validation else {},
        "precise_output": model.has_float64_output,
        "labels": _serialize_labels(model.labels),
        "encoder": model.encoder and _serialize_encoder(model.encoder),
    }
    arrays = dict(zip(WEIGHT_KEYS, model.weights, strict=True))
    arrays |= zip(("slot_means", "field_means"), model.means or (), strict=False)
    arrays |= {"centre": model.offset, "fields": model.libffm_fields}
    arrays |= zip(LATEST_KEYS, map(np.asarray, model.latest_means or ()), strict=False)
    arrays |= zip(PROBE_KEYS, model.probes or (), strict=False)
    arrays |= {VARIABLE_PREFIX + name: array for name, array in model.added_variables.items()}
    return description, {key: array for key, array in arrays.items() if array is not None}


def deserialize_model(stored: Json, arrays: Arrays) -> ModelState:
    """Return the state in the content of the two files, which may be of any released format."""
    if stored["format"] > MODEL_FORMAT:
        raise ModelError(f"the model has format {stored['format']}; upgrade fmchurn")
    migrate_description(stored)
    settings, weights = Settings(**stored["settings"]), _deserialize_weights(arrays)
    feature_means, sums = arrays.get("slot_means"), arrays.get(LATEST_KEYS[0])
    encoder = stored["encoder"] and _deserialize_encoder(stored["encoder"])
    training = _deserialize_training(stored["trained_on"])
    factor_count = weights.v.shape[-1] if training.subclass else settings.fm_v_size
    shape = (settings.feature_size, *settings.class_axis, factor_count)
    if weights.v.shape != shape or (encoder and encoder.feature_count > settings.feature_size):
        raise ValueError(f"v has shape {weights.v.shape}, which does not match model.json")
    return ModelState(
        weights,
        settings,
        training,
        _deserialize_labels(stored["labels"]),
        encoder,
        _deserialize_validation(stored, get_task(settings)),
        None if feature_means is None else TrainingMeans(feature_means, arrays.get("field_means")),
        offset=arrays.get("centre"),
        has_float64_output=stored["precise_output"],
        libffm_fields=arrays.get("fields"),
        warnings=tuple(stored["warnings"]),
        leak_columns=tuple(stored.get("leak_columns", ())),
        latest_means=None if sums is None else FeatureMeans(sums, int(arrays[LATEST_KEYS[1]])),
        added_variables=select_arrays(arrays, VARIABLE_PREFIX),
        probes=Probes(*(arrays[key] for key in PROBE_KEYS)) if PROBE_KEYS[0] in arrays else None,
    )


def write_model_files(directory: Path, model: ModelState) -> None:
    """Write the two files. model.json has a checksum of each other file, and of its own content."""
    description, arrays = serialize_model(model)
    np.savez(directory / "weights.npz", allow_pickle=False, **arrays)
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    description["checksums"] = {
        p.relative_to(directory).as_posix(): compute_file_checksum(p) for p in paths
    }
    description["checksum"] = _compute_description_checksum(description)
    (directory / "model.json").write_text(_format_json(description, indent=1) + "\n", "utf-8")


def read_model_files(directory: Path) -> ModelState:
    """Return the state in the two files, after verifying their checksums, if they have any."""
    stored = _read_description(directory)
    if stored["format"] > MODEL_FORMAT:  # whose checksums may be computed differently
        return deserialize_model(stored, {})
    arrays = _read_arrays(directory / "weights.npz")
    if "weights.npz" in stored["checksums"]:
        if stored.pop("checksum") != _compute_description_checksum(stored):
            raise ValueError("model.json does not match its checksum")
        if compute_file_checksum(directory / "weights.npz") != stored["checksums"]["weights.npz"]:
            raise ValueError("weights.npz does not match its checksum")
    return deserialize_model(stored, arrays)


def select_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Arrays:
    """Return the arrays whose keys start with `prefix`, under the rest of their keys."""
    return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def read_npz_weights(path: Path) -> tuple[Weights, Arrays]:
    """Return the arrays `b`, `w` and `v` of an .npz file, and any added variables."""
    try:
        arrays = _read_arrays(path)
        return _deserialize_weights(arrays), select_arrays(arrays, VARIABLE_PREFIX)
    except CORRUPTION_ERRORS as error:
        raise ModelError(f"{path} must hold finite b, w [n] and v [n, k] ({error})") from None


def verify_checksums(directory: Path) -> None:
    """Raise unless every file, including the graphs, matches its checksum in model.json."""
    for name, expected in _read_description(directory)["checksums"].items():
        if not (directory / name).is_file() or compute_file_checksum(directory / name) != expected:
            raise ModelError(f"{directory / name} is missing or damaged; copy the version again")


def compute_file_checksum(path: Path) -> str:
    """Return the SHA-256 digest of a file, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _serialize(instance: object, keys: dict[str, str]) -> Json:
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def _deserialize(stored: Json, keys: dict[str, str]) -> dict[str, Any]:
    """Return constructor arguments. An attribute whose key is absent keeps its default."""
    return {attribute: stored[key] for key, attribute in keys.items() if key in stored}


def _serialize_training(training: TrainingInfo) -> Json:
    stored = _serialize(training, TRAINING_KEYS) | training.legacy_entries
    stored |= {key: value for key, value in _serialize(training, OPTIONAL_KEYS).items() if value}
    return stored | {"sampled": training.solver == "mcmc"} if training.solver else stored


def _deserialize_training(stored: Json) -> TrainingInfo:
    keys = TRAINING_KEYS | OPTIONAL_KEYS
    entries = {key: value for key, value in stored.items() if key not in keys}
    solver = {True: "mcmc", False: "sgd"}.get(entries.pop("sampled", None))
    return TrainingInfo(**_deserialize(stored, keys), solver=solver, legacy_entries=entries)


def _deserialize_validation(stored: Json, task: Task) -> ValidationInfo | None:
    if not (metrics := stored["metrics"]):
        return None
    if split := stored["held_out"] or None:
        half_width = split.get(f"{task.primary_metric}_margin")
        split = SplitInfo(**_deserialize(split, SPLIT_KEYS), ci_half_width=half_width)
    baselines = metrics["base rate"], metrics.get(task.linear_model_name)
    return ValidationInfo(metrics.get("FM") or metrics["test"], *baselines, split)


def _serialize_labels(labels: LabelMapping | None) -> Json | None:
    if isinstance(labels, Labels):
        return {"positive": labels.positive, "negative": labels.negative}
    return {"names": labels.classes} if labels else None


def _deserialize_labels(stored: Json | None) -> Any:
    if stored and "names" in stored:
        return MulticlassLabels(stored["names"])
    return stored and Labels(stored["positive"], stored["negative"])


def _serialize_encoder(encoder: Encoder) -> Json:
    return _serialize(encoder, ENCODER_KEYS) | {
        "fields": [_serialize(item, FIELD_KEYS) for item in encoder.fields],
        "written_labels": _serialize_labels(encoder.transform_labels),
        "snapshot": encoder.reference_time and _serialize(encoder.reference_time, FIELD_KEYS),
        "month": encoder.reference_month and _serialize(encoder.reference_month, FIELD_KEYS),
    }


def _deserialize_encoder(stored: Json) -> Encoder:
    return Encoder(
        list(map(_deserialize_field, stored["fields"])),
        transform_labels=_deserialize_labels(stored["written_labels"]),
        reference_time=_deserialize_field(stored["snapshot"]),
        reference_month=_deserialize_field(stored.get("month")),
        **_deserialize(stored, ENCODER_KEYS),
    )


def _deserialize_field(stored: Json | None) -> Any:
    return stored and Field(**_deserialize(stored, FIELD_KEYS))


def _deserialize_weights(arrays: Arrays) -> Weights:
    dtype = np.float64 if arrays["v"].dtype == np.float64 else np.float32
    b, w, v = (np.asarray(arrays[key], dtype) for key in WEIGHT_KEYS)
    weights = Weights(b.reshape(v.shape[1:-1]), w.reshape(v.shape[:-1]), v)
    if v.ndim not in (2, 3) or not all(np.isfinite(array).all() for array in weights):
        raise ValueError("the weights have the wrong shape, or are not finite")
    return weights


def _read_description(directory: Path) -> Json:
    return json.loads((directory / "model.json").read_text("utf-8"))


def _read_arrays(path: Path) -> Arrays:
    with np.load(path) as file:
        return dict(file)


def _compute_description_checksum(description: Json) -> str:
    """Return a digest of the content, which line endings and indentation do not affect."""
    return hashlib.sha256(_format_json(description).encode()).hexdigest()


def _format_json(description: Json, indent: int | None = None) -> str:
    return json.dumps(description, indent=indent, ensure_ascii=False, default=lambda x: x.item())
