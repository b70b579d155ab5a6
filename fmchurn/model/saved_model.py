"""Exporting a version directory, and the SavedModel's signatures, which the server also follows.

Other runtimes load these graphs, so they hold standard ops only: no XLA and no training ops.
"""

import keyword
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fm_graph import MatrixBatch, Tensor, Weights, tf
from fmchurn.model.encoder_graph import build_encoder_graph
from fmchurn.model.equation import BIAS_NAME, EntryBatch, Equation
from fmchurn.model.model import Model
from fmchurn.utils import tf_runtime
from fmchurn.utils.filesystem import create_numbered_directory, translate_disk_full_error

RECORDS_SIGNATURE = "records"
VARIABLE_NAMES = (BIAS_NAME, "fm_beta1", "fm_beta2")  # of b, w and V
MAX_FROZEN_BYTES = 2_000_000_000  # bounds a frozen graph's weights: a protobuf holds at most 2 GiB


class TensorSpec(NamedTuple):
    dtype: type
    shape: tuple[int | None, ...]  # None is any size
    name: str  # of the op


class Signature(NamedTuple):
    inputs: dict[str, TensorSpec]
    output: TensorSpec
    scope: str = ""  # the prefix of `fm_layers/output` and `predict/logit`


@tf_runtime.suppress_deprecation_warnings()
def export_model(
    model: Model,
    export_dir: Path,
    pages: Mapping[str, str] | None = None,
    equation: Equation | None = None,
) -> Path:
    """Write `model` and `pages` (file name -> text) as the next version, atomically; return it.

    The graphs compute `equation`, or by default the article's.
    """

    def write_files(directory: Path) -> None:
        _write_saved_model(model, equation, directory)
        if can_freeze(model):
            _write_frozen_graph(model, equation, directory / "frozen_graph.pb")
        model.write(directory)
        for name, text in (pages or {}).items():
            (directory / name).write_text(text, "utf-8")

    with translate_disk_full_error(export_dir):
        return create_numbered_directory(export_dir, write_files)


def can_freeze(model: Model) -> bool:
    """Return whether the weights fit in a frozen graph."""
    arrays = [*model.weights, *model.added_variables.values()]
    return sum(array.nbytes for array in arrays) < MAX_FROZEN_BYTES


def build_signatures(model: Model) -> dict[str, Signature]:
    """Return the signatures of the model's SavedModel, by name. This needs no TensorFlow."""

    def make_signature(inputs: dict[str, TensorSpec], scope: str = "") -> Signature:
        shape, name = (None, *model.settings.class_axis), f"{scope}predict/logit"
        return Signature(inputs, TensorSpec(model.output_dtype, shape, name), scope)

    input_x = TensorSpec(model.input_dtype, (None, model.settings.feature_size), "input_x")
    ids = TensorSpec(np.int64, (None, None), "ids")
    values = TensorSpec(model.input_dtype, (None, None), "values")
    dense = make_signature({"input_x": input_x})
    signatures = {"serving_default": dense, "my_signature": dense}
    signatures["sparse"] = make_signature({"ids": ids, "values": values}, "sparse/")
    if model.encoder:
        keys, columns = get_input_keys(model.encoder.input_names), {}
        for index, field in enumerate(model.encoder.inputs):
            dtype = np.float64 if field.is_purely_numeric else np.str_
            columns[keys[field.name]] = TensorSpec(dtype, (None,), f"records/input_{index}")
        signatures[RECORDS_SIGNATURE] = make_signature(columns, "records/")
    return signatures


def get_input_keys(names: Sequence[str]) -> dict[str, str]:
    """Return each column's key in the `records` signature, which is its name wherever possible.

    `tf.saved_model.load` makes a Python parameter of each key. It rejects the entire model if one
    is `class` or `m²`, or if two differ only in punctuation.
    """
    keys: dict[str, str] = {}
    reserved = {"self", *keyword.kwlist}
    for name in names:
        key = "".join(c if _to_parameter_name(c).isidentifier() else "_" for c in name) or "_"
        while _to_parameter_name(key) in reserved or (key != name and key in names):
            key += "_"
        keys.setdefault(name, key)
        reserved.add(_to_parameter_name(key))
    return keys


def _to_parameter_name(key: str) -> str:
    name = "".join(c if c.isalnum() else "_" for c in key)
    return name if name[0].isalpha() else f"arg_{name}"


def _write_frozen_graph(model: Model, equation: Equation | None, path: Path) -> None:
    signature = build_signatures(model)["serving_default"]
    with tf.Graph().as_default() as graph:
        if equation:  # it reads variables, so they are converted afterwards
            with tf.Session(config=tf_runtime.make_session_config()) as session:
                _build_signature_def(signature, model, _create_variables(model, session), equation)
                freeze = tf.graph_util.convert_variables_to_constants
                graph_def = freeze(
                    session, graph.as_graph_def(), ["fm_layers/output", "predict/logit"]
                )
        else:
            named_arrays = zip(VARIABLE_NAMES, model.weights, strict=True)
            constants = {name: tf.constant(array, name=name) for name, array in named_arrays}
            _build_signature_def(signature, model, constants, None)
            graph_def = graph.as_graph_def()
    path.write_bytes(graph_def.SerializeToString())


def _write_saved_model(model: Model, equation: Equation | None, directory: Path) -> None:
    signatures, config = build_signatures(model), tf_runtime.make_session_config()
    with tf.Graph().as_default() as graph, tf.Session(config=config) as session:
        variables = _create_variables(model, session)
        by_scope = {signature.scope: signature for signature in signatures.values()}
        built = {s: _build_signature_def(by_scope[s], model, variables, equation) for s in by_scope}
        definitions = {name: built[signature.scope] for name, signature in signatures.items()}
        main_op = tf.tables_initializer() if model.encoder else None
        # Otherwise a converter of one signature looks for the lookup tables of the others.
        graph.clear_collection(tf.GraphKeys.TABLE_INITIALIZERS)
        builder = tf.saved_model.Builder(str(directory))
        options = {"main_op": main_op, "strip_default_attrs": True, "saver": tf.train.Saver()}
        builder.add_meta_graph_and_variables(session, ["serve"], definitions, **options)
        builder.save()


def _create_variables(model: Model, session: tf_runtime.Session) -> dict[str, Tensor]:
    arrays = dict(zip(VARIABLE_NAMES, model.weights, strict=True)) | model.added_variables
    variables = {  # of zeros, as an initial value would be stored in the graph
        name: tf.Variable(tf.zeros(array.shape, array.dtype), name=name, use_resource=True)
        for name, array in arrays.items()
    }
    tf_runtime.assign_variables(session, variables.values(), arrays.values())
    return variables


def _build_signature_def(
    signature: Signature, model: Model, variables: dict[str, Tensor], equation: Equation | None
) -> Tensor:
    fm, predictions = model.settings.formulas, None
    inputs = {key: tf.placeholder(*spec) for key, spec in signature.inputs.items()}
    with tf.name_scope(f"{signature.scope}fm_layers/"):
        entries = _build_entries(signature, inputs, model)
        if equation:
            ids, values = entries or _find_entries(inputs["input_x"])
            scores, predictions = equation.import_ops(ids, values, variables)
        else:
            x = EntryBatch(fm, *entries, model.offset) if entries else _build_matrix(inputs, model)
            b, w, v = map(variables.get, VARIABLE_NAMES)
            # The pair term is a small difference of large sums, so it takes float64.
            weights = (tf.cast(t, tf.float64) for t in (b, x.gather_rows(w), x.gather_rows(v)))
            scores = fm.forward(x, Weights(*weights))
        scores = tf.identity(tf.cast(scores, signature.output.dtype), name="output")
    with tf.name_scope(f"{signature.scope}predict/"):
        predictions = fm.compute_predictions(scores) if predictions is None else predictions
    output = tf.identity(predictions, name=signature.output.name)
    output.set_shape(signature.output.shape)
    return tf.saved_model.predict_signature_def(inputs, {"output": output})


def _build_entries(
    signature: Signature, inputs: dict[str, Tensor], model: Model
) -> tuple[Tensor, Tensor] | None:
    """Return the ids and the values, each of shape [B, L]; None for a dense signature."""
    if model.encoder and signature.scope == "records/":
        keys = get_input_keys(model.encoder.input_names)
        return build_encoder_graph(model.encoder, {name: inputs[key] for name, key in keys.items()})
    return (inputs["ids"], inputs["values"]) if signature.scope == "sparse/" else None


def _build_matrix(inputs: dict[str, Tensor], model: Model) -> MatrixBatch:
    x = inputs["input_x"] if model.offset is None else inputs["input_x"] - model.offset
    return MatrixBatch(model.settings.formulas, x)


def _find_entries(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids and the values of the entries of `x` [B, n] that are not 0, padded with 0s."""
    is_entry = tf.cast(tf.not_equal(x, 0), tf.int32)
    length = tf.maximum(tf.reduce_max(tf.reduce_sum(is_entry, 1)), 1)
    ids = tf.cast(tf.math.top_k(is_entry, length).indices, tf.int64)
    return ids, tf.gather(x, ids, batch_dims=1)
