"""Initial weights: from an export or an .npz file, if they suit the run, or else random."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fm_graph import FM, Weights
from fmchurn.data.labels import Labels, MulticlassLabels
from fmchurn.exceptions import ParameterError
from fmchurn.model.model import Model, load_version
from fmchurn.model.serialization import read_npz_weights
from fmchurn.model.versions import list_versions
from fmchurn.preprocessing.encoder import Encoder
from fmchurn.training.inputs import Inputs


class WarmStart(NamedTuple):
    weights: Weights
    added_variables: dict[str, np.ndarray]  # of a subclass, by name
    libffm_fields: np.ndarray | None = None
    fm_v_size: int | None = None  # that it was trained with, if that is known


def initialize_weights(initial: Weights, is_used: np.ndarray, warm: Weights | None) -> Weights:
    """Return the `warm` weights for the features that they cover, and `initial` for the rest.

    `initial` is zeroed where `is_used` [feature_size] is false, as no gradient would correct it.
    """
    w, v = initial.w.copy(), initial.v.copy()
    w[~is_used], v[~is_used] = 0, 0
    if warm:
        w[: len(warm.w)], v[: len(warm.v)] = warm.w, warm.v
    return Weights((warm or initial).b, w, v)


def load_warm_start(path: str, inputs: Inputs) -> WarmStart:
    """Return the weights of an .npz of `b`, `w` and `v`, or of an export that suits `inputs`."""
    if not Path(path).is_dir():
        return WarmStart(*read_npz_weights(Path(path)))
    model = load_version(list_versions(Path(path))[-1])
    if conflict := _describe_warm_start_conflict(model, inputs):
        raise ParameterError("warm_start", path, f"{path} {conflict}, or omit `warm_start`")
    return WarmStart(
        model.weights, model.added_variables, model.libffm_fields, model.settings.fm_v_size
    )


def validate_warm_shapes(warm: WarmStart, fm: FM, path: str) -> None:
    """Raise unless `warm` has the shapes of the variables of `fm`. It may have fewer features."""

    def reject(name: str, actual: tuple, expected: tuple, hint: str) -> None:
        message = f"`warm_start={path}`: {name} has shape {actual}, expected {expected}"
        raise ParameterError("warm_start", path, f"{message}; {hint}")

    other_model = "use a model of the same `architecture` and fields"
    feature_count, *class_axis, factor_count = shape = warm.weights.v.shape
    expected = (fm.feature_size, *fm.class_axis, fm.factor_count)
    k = warm.fm_v_size or factor_count * fm.fm_v_size // fm.factor_count
    if factor_count * fm.fm_v_size != k * fm.factor_count:
        reject("V", shape, expected, other_model)
    if feature_count > expected[0] or shape[1:] != expected[1:]:
        hint = f"set `feature_size={max(feature_count, expected[0])}` `fm_v_size={k}`"
        if class_axis != fm.class_axis:
            hint += f" `num_classes={class_axis[0] if class_axis else 2}`"
        reject("V", shape, expected, hint)
    for variable in fm.added_variables:
        name, expected = variable.op.name, tuple(variable.shape.as_list())
        if name in warm.added_variables and (shape := warm.added_variables[name].shape) != expected:
            reject(name, shape, expected, other_model)


def _describe_warm_start_conflict(model: Model, inputs: Inputs) -> str | None:
    labels = inputs.train.labels
    if model.offset is not None:
        return "is for centered columns, which train.py does not support; use another model"
    if model.classes and isinstance(labels, MulticlassLabels) and labels != model.labels:
        return f"is for other classes ({', '.join(model.classes)}); use another model"
    if label := _find_flipped_label(model, inputs):
        return f"has the label {label!r} in the other class; use its `positive_label`"
    if model.encoder and inputs.encoder:
        stored, current = _list_features(model.encoder), _list_features(inputs.encoder)
        if stored != current[: len(stored)]:
            return "numbers its features unlike the feature index; add new values at its end"
    return None


def _find_flipped_label(model: Model, inputs: Inputs) -> str | None:
    """Return a label that is positive for only one of `model` and `inputs`, or None."""
    pairs = [(model.labels, inputs.train.labels)]
    if model.encoder and inputs.encoder:  # the transform may have mapped the table's labels first
        pairs.append((model.encoder.transform_labels, inputs.encoder.transform_labels))
    flipped = []
    for old, new in pairs:
        if isinstance(old, Labels) and isinstance(new, Labels):
            names = old.classes + new.classes
            before, after = (labels.encode_labels(names, strict=False) for labels in (old, new))
            flipped += [names[index] for index in np.flatnonzero(np.abs(before - after) == 1)[:1]]
    return flipped[0] if len(flipped) == 1 else None  # two flips cancel


def _list_features(encoder: Encoder) -> list[tuple[int, str | None]]:
    """Return each feature's field index and category. A knot's category is None."""
    categories: dict[int, str] = {}
    for field in encoder.fields:
        categories |= {index: category for category, index in field.vocabulary.items()}
        categories[field.oov_index] = "other"
    return [(field, categories.get(index)) for index, field in enumerate(encoder.feature_fields)]
